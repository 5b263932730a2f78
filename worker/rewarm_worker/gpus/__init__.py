"""One interface for physical GPUs and Thunder's virtual GPUs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from rewarm_worker.driver import BindMount
from rewarm_worker.system.sandbox_dir import SandboxDir


class GpuAttachment(NamedTuple):
    env: Mapping[str, str]
    """Variables that override those of the image and the request."""
    binds: Sequence[BindMount] = ()


class GpuProvider(Protocol):
    async def attach(self, folder: SandboxDir, env: Mapping[str, str]) -> GpuAttachment:
        """Set up GPUs before the sandbox is created. `env` is its environment so far."""

    async def release(self, folder: SandboxDir) -> None:
        """Undo `attach`, even a partial one. If this raises, the caller must retry."""
