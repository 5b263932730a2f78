"""A TCP connection to one of a sandbox's ports, which init makes and relays."""

import contextlib

from rewarm.errors import RewarmError
from rewarm_worker.guest.connection import Call


class Tunnel:
    def __init__(self, call: Call) -> None:
        self._call = call
        self.is_reset = False

    async def write(self, data: bytes) -> None:
        """Send bytes, and wait while the server is behind. After the end they are dropped."""
        # `read` reports the end, once it has returned what the server sent before that.
        with contextlib.suppress(RewarmError):
            await self._call.send(data)

    async def read(self) -> bytes:
        """Return the next bytes, or none once the server has closed the connection."""
        if output := await self._call.next_output():
            return output.data
        self.is_reset = (await self._call.result()).take_flag()
        return b""
