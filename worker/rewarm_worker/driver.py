"""The interface between the worker and a driver, which runs one class of sandbox.

A driver keeps what it knows of a sandbox in the sandbox's folder, whose name is the launch id. It
logs the sandbox's output there too, in the shim's format. Sandboxes outlive the worker's process.
A claim renames a standby's folder, so a driver that can freeze names things by `original_id`.
Drivers raise RewarmError, with a message that is fit for the sandbox's owner.
"""

import asyncio
import signal
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from rewarm import v1 as pb

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MAX_RESTORABLE_RUNTIMES = 32


class Capabilities(NamedTuple):
    """What a driver can do on this host."""

    can_checkpoint: bool
    """Whether handles have a checkpointer, and `create` accepts `restore_from`."""
    has_host_locks: bool
    """File locks on a mount are the host's, so that other sandboxes see them."""
    why_no_limits: str = ""
    """Why it cannot enforce CPU and memory limits on this host, if it cannot."""
    why_no_gpus: str = ""
    """Why it cannot pass the host's GPUs to a sandbox, if it cannot."""
    nvidia_drivers: tuple[str, ...] = ()
    """The only versions of NVIDIA's driver that it works with. Empty if it names none."""
    can_freeze: bool = False
    """Whether a sandbox of the default runtime is in its `Cgroup`, and can be frozen there."""
    can_mount: bool = True
    """Whether it can mount the host's files. If not, `binds` may hold only /etc/resolv.conf."""
    can_reboot: bool = True
    """Whether init can tell a sandbox's changed files from its image's."""


class RuntimeOffer(NamedTuple):
    """A runtime that the worker registers, and how to start a sandbox under it."""

    runtime: pb.SandboxRuntime
    cpu_mask: str = ""
    has_init: bool = True
    """False only for a runtime of release 0.1."""


class EarlierRuntimes(Protocol):
    """Runtimes that no setting names any more, and that the driver keeps for old snapshots."""

    offers: Sequence[RuntimeOffer]

    def retain(self, needed: Iterable[pb.SandboxRuntime]) -> list[RuntimeOffer]:
        """Return the offers that these runtimes need, and drop long-unused builds."""


class Fingerprint(NamedTuple):
    """The runtimes that a driver has found on this host, and the result of their self-test."""

    offers: Sequence[RuntimeOffer]
    """The runtime for cold starts, and then the restorable ones."""
    earlier: EarlierRuntimes | None = None
    why_cannot_run: str = ""
    why_cannot_restore: str = ""
    takes_snapshots: bool = False
    """Whether a sandbox that starts cold can be checkpointed."""

    @property
    def all_offers(self) -> list[RuntimeOffer]:
        return [*self.offers, *(self.earlier.offers if self.earlier else ())]


class BindMount(NamedTuple):
    source: Path
    target: str
    read_only: bool = True


@dataclass(frozen=True)
class RootFs:
    """A root file system, and what its image says about running it."""

    path: Path | None
    """The folder that holds the files, or None if the driver stores images in its own way."""
    digest: str = ""
    pinned_image: str = ""
    command: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    working_dir: str = "/"
    user: Mapping[str, Any] = field(default_factory=lambda: {"uid": 0, "gid": 0})
    """The image's user as ids, for a runtime without init."""
    tree_digest: str = ""
    """The digest of its files, if that is already known."""
    user_name: str = ""
    """The image's USER, which init resolves."""
    stop_signal: int = signal.SIGTERM
    volumes: Sequence[str] = ()
    fifos: Sequence[str] = ()
    """The image's named pipes, if init must create them again before they can be opened."""
    warning: str = ""
    """What the sandbox's owner should know about how the image was found."""

    @property
    def init_user(self) -> str:
        """The image's user, as init takes it. Without a group, init adds the user's own groups."""
        uid, gid = self.user["uid"], self.user["gid"]
        return self.user_name or (str(uid) if self.user.get("additionalGids") else f"{uid}:{gid}")

    def main_command(self, spec: pb.SandboxSpec) -> Sequence[str]:
        """Return the command that a sandbox of this spec runs, which may be none."""
        return () if spec.no_command else spec.command or self.command


@dataclass(frozen=True)
class SandboxConfig:
    """Everything that a driver needs to start one sandbox."""

    folder: Path
    spec: pb.SandboxSpec
    root: RootFs
    env: Mapping[str, str]
    binds: Sequence[BindMount] = ()
    network_namespace: Path | None = None
    sandbox_id: str = ""
    init_command: Sequence[str] = ()
    """Init and its options, which go before the command. Empty if the runtime has no init."""
    runtime: pb.SandboxRuntime = field(default_factory=pb.SandboxRuntime)
    cpu_mask: str = ""
    gpu_ids: Sequence[str] = ()
    claim_label: str = ""
    """Stored with the sandbox, so that the driver's inventory can report what it claims."""
    held_descriptors: Sequence[int] = ()
    """Kept open for as long as the sandbox runs. They hold its capacity and its ports."""


@dataclass(frozen=True)
class RecoveryState:
    """What a driver needs to recover a sandbox. The defaults apply if its record was lost."""

    runtime: pb.SandboxRuntime = field(default_factory=pb.SandboxRuntime)
    image_digest: str = ""
    cpu_millis: int = 0
    memory_bytes: int = 0
    has_network: bool = False
    has_gpus: bool = False
    is_restore: bool = False
    is_from_this_boot: bool = True


class ExitResult(NamedTuple):
    code: int | None = None
    """None if the sandbox never ran, or its exit code was lost."""
    was_oom_killed: bool = False


class SandboxGone(Exception):
    """The sandbox ended during a legacy exec."""


LegacyExec = Callable[[Sequence[str]], AsyncGenerator[pb.ExecSandboxResponse]]
"""Runs a command without init, and yields its output and exit code, or raises SandboxGone."""


class InitStream(Protocol):
    """A byte stream to a sandbox's init."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def close(self) -> bool:
        """Close the stream within seconds, and return whether the sandbox has closed its end."""


class Checkpointer(Protocol):
    """Saves one sandbox. A checkpoint is `pause` and `save`, and then `resume` or a kill."""

    def check(self) -> None:
        """Raise if a checkpoint would fail, or could not be restored."""

    @property
    def can_resume(self) -> bool:
        """Whether `resume` can bring the saved sandbox back. After the host's reboot it cannot."""

    def estimate_size(self) -> int:
        """Return the bytes of disk that a checkpoint may need."""

    def add_headroom(self) -> None:
        """Raise the memory limit until `resume`, so that an export cannot kill the sandbox."""

    async def pause(self) -> None:
        """Pause the sandbox, so that it does nothing more that a restore would repeat."""

    async def save(self, held_descriptors: Sequence[int]) -> Path:
        """Write the checkpoint files, and return their folder.

        If saving ends the sandbox, the write must outlive the worker.
        """

    async def resume(self, held_descriptors: Sequence[int], progress: pb.Progress) -> None:
        """Run the sandbox again, however far the checkpoint got, and delete the files."""

    async def cancel(self) -> None:
        """Abort a checkpoint before a stop, so that the sandbox can receive SIGTERM."""


class Handle(Protocol):
    """One sandbox of a driver."""

    checkpointer: Checkpointer | None
    legacy_exec: LegacyExec | None
    """Set only for a sandbox from release 0.1, which has no init."""

    @property
    def is_alive(self) -> bool:
        """Whether the sandbox is starting or running. This is cheap."""

    @property
    def cpu_seconds(self) -> float | None:
        """The CPU time that the sandbox has used, or None if that is unknown. This is cheap."""

    async def wait_ready(self) -> None:
        """Wait until the sandbox's first process runs, or has run. Raise if it never will.

        A start that takes too long is killed.
        """

    async def wait(self) -> None:
        """Wait until the sandbox has ended."""

    async def exit_result(self) -> ExitResult:
        """Return how the sandbox ended. Call this before `destroy`."""

    async def signal(self, number: signal.Signals) -> None:
        """Send a signal to the sandbox, if it still exists."""

    async def abort(self) -> None:
        """Kill a start in progress, which could otherwise create the sandbox after a SIGKILL."""

    async def open_init_stream(self) -> InitStream:
        """Open a stream to init, which ends at once if init cannot be reached.

        It replaces any earlier stream, and must be closed before a checkpoint.
        """


class Driver(Protocol):
    capabilities: Capabilities

    async def fingerprint(self) -> Fingerprint:
        """Find out which runtimes work on this host."""

    async def fetch_root(
        self, folder: Path, spec: pb.SandboxSpec, rootfs: Path | None, progress: pb.Progress
    ) -> RootFs:
        """Prepare `rootfs`, or else the spec's image, and keep it until `destroy`."""

    async def create(self, config: SandboxConfig, restore_from: Path | None) -> Handle:
        """Start a sandbox, from a folder of checkpoint files if one is given."""

    def recover(self, folder: Path, state: RecoveryState) -> Handle:
        """Return a handle on a sandbox, however far `create` got, in this process or another."""

    async def destroy(self, folder: Path) -> None:
        """Remove what an ended sandbox has left outside its folder. Safe to repeat."""
