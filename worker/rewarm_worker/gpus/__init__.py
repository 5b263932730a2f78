"""GPUs: one interface, over physical ones and over Thunder's virtual ones."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from rewarm_worker.driver import BindMount
from rewarm_worker.system.sandbox_dir import SandboxDir


class GpuAttachment(NamedTuple):
    env: Mapping[str, str]
    """It overrules the image's and the request's."""
    binds: Sequence[BindMount] = ()


class GpuProvider(Protocol):
    async def attach(self, folder: SandboxDir, env: Mapping[str, str]) -> GpuAttachment:
        """Before the sandbox is created. `env` is what it would have otherwise."""

    async def release(self, folder: SandboxDir) -> None:
        """However far `attach` came. It raises if it must be tried again."""
