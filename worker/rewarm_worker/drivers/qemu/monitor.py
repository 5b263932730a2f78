"""Commands to one QEMU, over its machine protocol (QMP)."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from qemu.qmp import ExecuteError, QMPClient, QMPError

from rewarm_worker.drivers.qemu import ports

_SOCKET = "monitor.sock"
ARGUMENTS = "-qmp", f"unix:{_SOCKET},server=on,wait=off"
# The state of the devices and the firmware takes about half a megabyte.
MAX_STATE_BYTES = 16 * 2**20
_POLL_SECONDS = 0.002


class MonitorError(Exception):
    """QEMU has refused a command, or has exited."""


class Monitor:
    def __init__(self, client: QMPClient, connection: socket.socket) -> None:
        self._client = client
        self._connection = connection

    async def execute(self, command: str, **arguments: object) -> Any:
        return await self._client.execute(command, arguments)

    async def status(self) -> str:
        return str((await self.execute("query-status"))["status"])

    async def save_state(self) -> bytes:
        """Return the state of a stopped guest, except its memory."""
        state = bytearray()

        async def receive(channel: socket.socket) -> None:
            while piece := await asyncio.get_running_loop().sock_recv(channel, 2**20):
                state.extend(piece)
                if len(state) > MAX_STATE_BYTES:
                    raise MonitorError("the state of the guest's devices is too large")

        await self._migrate("migrate", receive)
        return bytes(state)

    async def load_state(self, state: bytes) -> None:
        loop = asyncio.get_running_loop()
        await self._migrate("migrate-incoming", lambda channel: loop.sock_sendall(channel, state))

    async def wait_for_migration(self) -> dict[str, str]:
        """Wait until no migration is under way, and return how the last one went."""
        while True:
            result: dict[str, str] = await self.execute("query-migrate")
            if result.get("status") in (None, "none", "completed", "failed", "cancelled"):
                return result
            await asyncio.sleep(_POLL_SECONDS)

    async def _migrate(
        self, command: str, transfer: Callable[[socket.socket], Awaitable[None]]
    ) -> None:
        """Migrate through a socket, since a confined QEMU can open no file."""
        without_memory = {"capability": "x-ignore-shared", "state": True}
        await self.execute("migrate-set-capabilities", capabilities=[without_memory])
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                socket.send_fds(self._connection, [b" "], [theirs.fileno()])
                await self.execute("getfd", fdname="state")
            await self.execute(command, uri="fd:state")
            ours.setblocking(False)
            await transfer(ours)
            result = await self.wait_for_migration()
        if result.get("status") != "completed":
            raise MonitorError(result.get("error-desc", "its migration has failed"))


@contextlib.asynccontextmanager
async def attach(connection: socket.socket) -> AsyncIterator[Monitor]:
    client = QMPClient()
    try:
        await client.connect(connection)
        yield Monitor(client, connection)
    except ExecuteError as error:
        raise MonitorError(str(error)) from None
    except (QMPError, ConnectionError):
        raise MonitorError("QEMU has exited") from None
    finally:
        with contextlib.suppress(EOFError, OSError, QMPError):
            await client.disconnect()
        connection.close()


async def connect(folder: Path) -> socket.socket:
    try:
        return await ports.connect(folder / _SOCKET)
    except (FileNotFoundError, ConnectionRefusedError):
        raise MonitorError("QEMU is not running") from None
