"""What a sandbox's life needs of the program that runs it."""

import contextlib
import enum
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from rewarm import v1 as pb
from rewarm_worker import v1 as records
from rewarm_worker.sandboxes.folder import Folder

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Bind(NamedTuple):
    source: Path
    target: str
    read_only: bool = True


@dataclass(frozen=True)
class Root:
    """A root filesystem, and what its image says about running it."""

    path: Path | None
    """None for an image that an engine keeps."""
    digest: str = ""
    pinned_image: str = ""
    command: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    working_dir: str = "/"
    user: Mapping[str, Any] = field(default_factory=lambda: {"uid": 0, "gid": 0})
    tree_digest: str = ""
    """The digest of its files, where that is known already."""

    @classmethod
    def from_recipe(cls, path: Path, recipe: records.Recipe) -> "Root":
        root = recipe.root
        user: dict[str, Any] = {"uid": root.uid, "gid": root.gid}
        if root.additional_gids:
            user["additionalGids"] = list(root.additional_gids)
        return cls(
            path=path,
            digest=recipe.rootfs_digest,
            command=list(root.command),
            env=dict(root.env),
            working_dir=root.working_dir,
            user=user,
            tree_digest=root.tree_digest,
        )

    def to_record(self, tree_digest: str) -> records.Root:
        return records.Root(
            tree_digest=tree_digest,
            command=self.command,
            env=self.env,
            working_dir=self.working_dir,
            uid=self.user["uid"],
            gid=self.user["gid"],
            additional_gids=self.user.get("additionalGids"),
        )


@dataclass(frozen=True)
class Plan:
    """What is settled for a launch, beyond its record."""

    root: Root
    env: Mapping[str, str]
    binds: Sequence[Bind] = ()
    network_namespace: Path | None = None


class Phase(enum.Enum):
    GONE = enum.auto()
    STARTING = enum.auto()
    RUNNING = enum.auto()


class Ending(NamedTuple):
    start_error: str
    """Why its command never ran. It counts only for a sandbox that was never seen running."""
    out_of_memory: bool


class Driver(Protocol):
    """Failures are a RewarmError that is fit for the sandbox's owner."""

    unenforceable: str
    """Why it cannot enforce CPU and memory limits here, or nothing."""
    has_host_locks: bool
    """File locks on a mount are the host's, so that other sandboxes see them."""
    start_interval: float
    """The seconds between looks at a sandbox that is starting, given what `phase` costs."""

    async def fetch(self, folder: Folder, rootfs: Path | None, progress: pb.Progress) -> Root:
        """The folder `rootfs`, or else the recipe's image. Either stays until `remove`."""

    async def create(self, folder: Folder, plan: Plan) -> list[str]:
        """Gives the command that runs the sandbox in the foreground, and ends as it does."""

    def adopt(self, folder: Folder) -> None:
        """An earlier process has created this sandbox."""

    async def phase(self, folder: Folder) -> Phase: ...

    def exec_command(
        self, folder: Folder, command: Sequence[str]
    ) -> contextlib.AbstractAsyncContextManager[list[str]]:
        """What to run on the host. Leaving the block early ends the command, where that can be."""

    def lost_sandbox_at(self, stderr: bytes) -> int | None:
        """Find where in an exec's stderr the driver complains that the sandbox is gone."""

    async def send(self, folder: Folder, number: signal.Signals) -> None:
        """Signal it, if it still exists."""

    async def ending(self, folder: Folder) -> Ending: ...

    async def remove(self, folder: Folder) -> None:
        """Whatever `fetch` and `create` have made, however far they came. Safe to repeat."""
