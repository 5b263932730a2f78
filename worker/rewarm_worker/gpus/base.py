"""What a sandbox's life needs of a kind of GPU."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from rewarm_worker.drivers.base import Bind
from rewarm_worker.sandboxes.folder import Folder


class Attachment(NamedTuple):
    env: Mapping[str, str]
    """It overrules the image's and the request's."""
    binds: Sequence[Bind] = ()


class Gpus(Protocol):
    async def attach(self, folder: Folder, env: Mapping[str, str]) -> Attachment:
        """Before the sandbox is created. `env` is what it would have otherwise."""

    async def release(self, folder: Folder) -> None:
        """However far `attach` came. It raises if it must be tried again."""
