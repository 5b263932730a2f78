"""rewarm-worker's settings."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from rewarm._app.flags import Bytes, CpuMillis, Integer, LogLevel, Pairs, SandboxClass, Words
from rewarm._app.settings import PATH_OR_URL, PROGRAM
from rewarm._setup_errors import SetupError
from rewarm._values import units
from rewarm._values.addresses import Address
from rewarm._values.ids import ID_RULE, is_id
from rewarm.client.connection import Connection

_CLASS_FLAGS = {
    **dict.fromkeys(("restorable-runsc", "platform", "cpu-mask"), "gvisor"),
    **dict.fromkeys(("qemu", "accel", "cpu-model", "machine-type"), "microvm"),
}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Settings(Connection):
    sandbox_class: SandboxClass
    """The kind of sandbox that this worker is for."""
    worker_id: str | None = None
    """The worker's id. Default: the host's name."""
    pool: str = "default"
    """The pool that the worker joins."""
    machine_id: str | None = None
    """The id of the machine that the worker runs on. Default: the host's name."""
    label: Pairs = ()
    """A label that schedulers can select the worker by. Repeatable."""
    attribute: Pairs = ()
    """An attribute for its runtimes. Its snapshots restore only where that matches. Repeatable."""
    max_sandboxes: Integer = 0
    """The maximum number of sandboxes at once; 0 for no limit."""
    on_terminate: Literal["detach", "evacuate"] = "detach"
    """What SIGTERM does to sandboxes: detach leaves them running, evacuate moves or suspends."""
    data_dir: Path | None = None
    """The folder for sandboxes, snapshots and caches. Default: in your state folder."""
    host_dir: Path | None = None
    """The folder where a host's workers record claimed capacity. Default: /run/rewarm, for root."""
    allocatable_cpu: CpuMillis | None = None
    """The CPUs that sandboxes on this host may use. Default: all. Needs --allocatable-memory."""
    allocatable_memory: Bytes | None = None
    """The memory that sandboxes may use. Default: about 90%. Needs --allocatable-cpu."""
    listen: str = "127.0.0.1:0"
    """The address for the control plane's calls, over TLS. Port 0 picks a free port."""
    advertise: str | None = None
    """The HOST or HOST:PORT at which others reach the worker and its published ports."""
    allow_path: tuple[Path, ...] = ()
    """A folder under which sandboxes may have their rootfs and mounts. Repeatable."""
    snapshot_store: str | None = None
    """Where snapshots go: file:///FOLDER, or s3://, gs:// or az://BUCKET/PREFIX. Default: here."""
    snapshot_cache_size: Bytes = 20 * 2**30
    """The size limit for cached snapshots. Those in use are never evicted."""
    image_cache_size: Bytes = 50 * 2**30
    """gvisor, microvm: the size limit for cached root file systems. Those in use are kept."""
    sandbox_subnet: str = "10.211.0.0/16"
    """The addresses for sandboxes with a network, four each. It must be unused on this host."""
    dns: Words = ()
    """A name server for sandboxes with a network. Repeatable. Default: the host's."""
    allow_egress: Words = ()
    """A private range, such as 10.1.0.0/16, that sandboxes with --network may reach. Repeatable."""
    runsc: Annotated[Path | None, PROGRAM] = None
    """gvisor: the runsc for cold starts. Default: the one on PATH."""
    restorable_runsc: Annotated[tuple[Path, ...], PROGRAM] = ()
    """gvisor: another runsc whose snapshots it can restore. Repeatable."""
    allow_lossy_checkpoints: bool = False
    """gvisor: allow checkpoints under an old runsc, where a failed one ends the sandbox."""
    platform: Literal["systrap", "kvm", "ptrace"] | None = None
    """gvisor: runsc's platform. Default: each build's own."""
    cpu_mask: str | None = None
    """gvisor: the only CPU features that new sandboxes see, as `rewarm baseline` gives them."""
    engine: Annotated[str | None, PROGRAM] = None
    """container: podman or docker, or the path of one. Default: the last used, or one on PATH."""
    thunder_installer: str | None = None
    """The URL of Thunder's install.sh, which names the library for virtual GPUs."""
    thunder_library: Annotated[str | None, PATH_OR_URL] = None
    """The path or URL of Thunder's library, in place of --thunder-installer."""
    thunder_library_sha256: str | None = None
    """The SHA-256 of --thunder-library."""
    nvidia_root: Path = Path("/")
    """The root under which to find nvidia-smi and NVIDIA's libraries, for virtual GPUs."""
    qemu: Annotated[Path | None, PROGRAM] = None
    """microvm: the path of QEMU. Default: the qemu-system-x86_64 on PATH."""
    kernel: Path | None = None
    """microvm: the guest's kernel. Its modules must be in ../lib/modules, seen from its folder."""
    accel: Literal["kvm", "tcg"] | None = None
    """microvm: kvm, the default; or tcg, which emulates the CPU, for tests and trials."""
    cpu_model: str | None = None
    """microvm: the CPU that new sandboxes see. Default: host under kvm, Haswell-v4 under tcg."""
    machine_type: str | None = None
    """microvm: a version of QEMU's q35. Default: pc-q35-7.2, which every supported QEMU has."""
    vmm: Path | None = None
    """microvm: a VMM that you drive yourself. The worker only registers it, and runs nothing."""
    rootfs: Path | None = None
    """microvm: with --vmm, the guest's root filesystem image."""
    log_level: LogLevel = "info"
    """The lowest level that is logged."""

    @property
    def accelerator(self) -> Literal["kvm", "tcg"]:
        """--accel or its default. The flag itself is None if unset, so `check` can refuse it."""
        return self.accel or "kvm"

    def check(self) -> None:
        if not 0 <= self.max_sandboxes < 2**31:
            raise SetupError("--max-sandboxes must be 0, for no limit, or a positive number")
        for flag, owner in _CLASS_FLAGS.items():
            if not getattr(self, flag.replace("-", "_")):
                continue
            if self.sandbox_class != owner:
                raise SetupError(f"--{flag} is for the class {owner}, not {self.sandbox_class}")
            if self.vmm and owner == "microvm":
                raise SetupError(f"--{flag} is for the QEMU that Rewarm drives, so not for --vmm")
        if self.sandbox_class == "microvm" and self.rootfs and not self.vmm:
            raise SetupError("--rootfs needs --vmm; under QEMU, each sandbox names its own root")
        if self.worker_id is not None and not is_id(self.worker_id):
            raise SetupError(f"worker_id: {ID_RULE}")

    def allocatable(self, cpu_millis: int, memory_bytes: int) -> tuple[int, int]:
        """Return the CPU and memory that sandboxes may use on a host of this size."""
        if self.allocatable_cpu is None and self.allocatable_memory is None:
            return cpu_millis, memory_bytes - _system_reserved(memory_bytes)
        if self.allocatable_cpu is None or self.allocatable_memory is None:
            raise SetupError("give both --allocatable-cpu and --allocatable-memory, or neither")
        cpu, memory = self.allocatable_cpu, self.allocatable_memory
        if not (0 < cpu <= cpu_millis and 0 < memory <= memory_bytes):
            raise SetupError(
                "--allocatable-cpu and --allocatable-memory must be above 0, and within the host's "
                f"{units.format_cpus(cpu_millis)} CPUs and {units.format_bytes(memory_bytes)}"
            )
        return cpu, memory

    def advertised(self, listening: Address) -> Address:
        if given := (self.advertise or "").strip():
            is_ipv6 = re.fullmatch(r"\w*:\w*:[\w:.%-]*", given)
            return Address.parse(f"[{given}]" if is_ipv6 else given, listening.port)
        if listening.host in ("0.0.0.0", "::"):
            raise SetupError(f"--listen {self.listen} needs --advertise, to say which address")
        return listening


def _system_reserved(memory_bytes: int) -> int:
    """Return the memory to reserve for the kernel, the worker and the shims."""
    return min(max(memory_bytes // 10, 256 * 2**20), 16 * 2**30, memory_bytes // 2)
