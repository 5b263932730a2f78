"""Accepts connections, and limits the memory and time that one can use without a token."""

import asyncio
import contextlib
import logging
import socket
import ssl
import struct

from aiohttp import web
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader

from rewarm._values.addresses import Address
from rewarm_server.gateway.limits import CHUNK_BYTES, MAX_HEAD_BYTES, STALL_SECONDS, Pacer
from rewarm_server.jobs import cancel_all

# A connection without a request is closed after this. Load balancers commonly keep theirs for 60 s.
_KEEPALIVE_SECONDS = 75
_HANDSHAKE_SECONDS, _ACCEPT_RETRY_SECONDS = 10, 0.1
_BACKLOG = 4096
# aiohttp would log requests, including their tokens.
_SILENT = logging.Logger(__name__, logging.CRITICAL)


class _Connection(web.RequestHandler):
    """aiohttp's protocol, with a limit on a request's whole head. aiohttp limits only each line."""

    def __init__(self, server: web.Server) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            auto_decompress=False,
            keepalive_timeout=_KEEPALIVE_SECONDS,
            max_line_size=MAX_HEAD_BYTES // 2,
            max_field_size=MAX_HEAD_BYTES // 2,
            read_bufsize=CHUNK_BYTES,
            access_log=None,  # type: ignore[arg-type]
            logger=_SILENT,
        )
        self.closed = asyncio.Event()
        self._body: StreamReader = EMPTY_PAYLOAD
        self._head_bytes = 0

    def data_received(self, data: bytes) -> None:
        is_head, queued = self._body.is_eof() and not self._upgraded, len(self._messages)
        super().data_received(data)
        if len(self._messages) > queued:
            self._body = self._messages[-1][1]
        # The heads of pipelined requests count together, for as long as they queue.
        if (queued, len(self._messages)) == (0, 1):
            self._head_bytes = 0
        elif is_head:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and self.transport:
                self.transport.abort()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.closed.set()


def listen(address: Address) -> socket.socket:
    family, _, _, _, socket_address = socket.getaddrinfo(address.host, address.port)[0]
    listener = socket.create_server(socket_address, family=family, backlog=_BACKLOG)
    listener.setblocking(False)
    # Linux then drops a connection whose caller has stopped reading.
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):
        listener.setsockopt(socket.IPPROTO_TCP, option, STALL_SECONDS * 1000)
    return listener


async def accept(
    listener: socket.socket, server: web.Server, tls: ssl.SSLContext | None, limit: int
) -> None:
    """Serve up to `limit` connections, counting those in a handshake. The others wait."""
    loop, pacer, slots = asyncio.get_running_loop(), Pacer(), asyncio.Semaphore(limit)
    tasks = set[asyncio.Task[None]]()

    async def serve(accepted: socket.socket) -> None:
        with contextlib.suppress(OSError):
            _, connection = await loop.connect_accepted_socket(
                lambda: _Connection(server),
                accepted,
                ssl=tls,
                ssl_handshake_timeout=_HANDSHAKE_SECONDS if tls else None,
            )
            await connection.closed.wait()

    try:
        while await slots.acquire():
            await pacer.take_turn()
            tasks.add(task := asyncio.create_task(serve(await _accept_one(listener))))
            task.add_done_callback(tasks.discard)
            task.add_done_callback(lambda _: slots.release())
    finally:
        await cancel_all(tasks)


async def _accept_one(listener: socket.socket) -> socket.socket:
    while True:
        try:
            return (await asyncio.get_running_loop().sock_accept(listener))[0]
        except OSError:
            # The caller has left already, or the process is out of descriptors for now.
            await asyncio.sleep(_ACCEPT_RETRY_SECONDS)


def reset(request: web.Request) -> None:
    """End the connection with a TCP reset, so that the caller knows that the body is cut short."""
    if request.transport and (connected := request.transport.get_extra_info("socket")):
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        request.transport.abort()
