"""The host's ends of a guest's serial ports. worker/init/vm_supervisor.c has the other ends.

stdout, stderr   the sandbox's output, which goes to the shim
status           a file that gets the exit code, and whether memory ran out
control          a socket for one order at a time
stream           a socket for the stream to init
"""

import asyncio
import contextlib
import enum
import os
import re
import secrets
import socket
from pathlib import Path
from typing import Self

from rewarm_worker.driver import ExitResult
from rewarm_worker.drivers.qemu import launcher
from rewarm_worker.guest.protocol import Field, encode_fields

_STATUS, _CONTROL, _STREAM = "status", "control.sock", "stream.sock"
_ORDER_BYTES, _BUFFER_BYTES = 1024, 2**20
_CONNECT_ATTEMPTS, _RETRY_SECONDS = 200, 0.025


class Order(enum.IntEnum):
    """A command to the guest's supervisor, on the control port."""

    PING = 1
    RUN = 2
    """Starts or thaws the sandbox. Takes Unix nanoseconds, a seed, the mark and a resolv.conf."""
    FREEZE = 3
    SIGNAL = 4
    """Takes the signal's number."""


def arguments() -> list[str]:
    # QEMU finishes a write to a log before the guest goes on, so no output is lost at an exit.
    output = "file,path=/dev/null,logappend=on,logfile=/dev/fd/{}".format
    backends = [output(launcher.STDOUT_FD), output(launcher.STDERR_FD), f"file,path={_STATUS}"]
    backends += [f"socket,path={name},server=on,wait=off" for name in (_CONTROL, _STREAM)]
    words = ["-device", f"virtio-serial-pci,max_ports={len(backends) + 1},ioeventfd=off"]
    for number, backend in enumerate(backends, 1):
        words += ["-chardev", f"{backend},id=port{number}"]
        words += ["-device", f"virtserialport,nr={number},chardev=port{number}"]
    return words


def read_status(folder: Path) -> ExitResult | None:
    """Return how the sandbox ended, if the guest has said so."""
    with contextlib.suppress(FileNotFoundError):
        if found := re.fullmatch(rb"(\d{1,3}) ([01])\n", (folder / _STATUS).read_bytes()):
            return ExitResult(int(found[1]), found[2] == b"1")
    return None


async def connect(path: Path) -> socket.socket:
    """Connect to a socket of QEMU's. Raise OSError if QEMU does not listen."""
    with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as always:
        connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        connection.setblocking(False)
        # A socket's path may have only 107 bytes.
        always.callback(os.close, folder := os.open(path.parent, os.O_PATH))
        for _ in range(_CONNECT_ATTEMPTS):
            with contextlib.suppress(BlockingIOError):
                connection.connect(f"/proc/self/fd/{folder}/{path.name}")
                on_failure.pop_all()
                return connection
            await asyncio.sleep(_RETRY_SECONDS)
    raise ConnectionRefusedError("QEMU accepts no connection")


async def give_order(folder: Path, order: Order, *fields: Field) -> None:
    """Wait until the guest has carried out an order. Raise OSError if QEMU has exited."""
    order_id, loop = secrets.randbits(63), asyncio.get_running_loop()
    with await connect(folder / _CONTROL) as connection:
        message = encode_fields(order_id, order, *fields).ljust(_ORDER_BYTES, b"\0")
        await loop.sock_sendall(connection, message)
        # Skip any answer to an earlier order, whose caller stopped waiting.
        answer, received = encode_fields(order_id), b""
        while not received.endswith(answer):
            if not (piece := await loop.sock_recv(connection, _ORDER_BYTES)):
                raise ConnectionResetError("QEMU has closed the control port")
            received = received[-len(answer) :] + piece
            await asyncio.sleep(0)


class Stream:
    """A stream to init. QEMU serves one at a time."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader = reader
        self.writer = writer

    @classmethod
    async def open(cls, folder: Path, mark: str) -> Self:
        try:
            connection = await connect(folder / _STREAM)
        except (FileNotFoundError, ConnectionRefusedError):
            connection, peer = socket.socketpair()
            peer.close()
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(_BUFFER_BYTES)
        greeting = (mark + secrets.token_hex(8)).encode()
        protocol = _AfterGreeting(reader, greeting)
        transport, _ = await loop.create_unix_connection(lambda: protocol, sock=connection)
        transport.write(greeting)
        return cls(reader, asyncio.StreamWriter(transport, protocol, reader, loop))

    async def close(self) -> bool:
        self.writer.transport.abort()
        return True


class _AfterGreeting(asyncio.StreamReaderProtocol):
    """Drops what comes before the greeting's echo, since that was meant for an earlier stream."""

    def __init__(self, reader: asyncio.StreamReader, greeting: bytes) -> None:
        super().__init__(reader)
        self._awaited, self._skipped = greeting, b""

    def data_received(self, data: bytes) -> None:
        if self._awaited:
            recent = self._skipped[-len(self._awaited) :] + data
            self._skipped, echo, data = recent.partition(self._awaited)
            self._awaited = b"" if echo else self._awaited
        super().data_received(data)
