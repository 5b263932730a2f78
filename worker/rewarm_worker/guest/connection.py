"""Concurrent calls over one byte stream to init, each with its own flow control.

The peer is untrusted. Whatever it sends costs at most one window of memory for each open call, and
a frame that breaks a rule ends the connection.
"""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator

from rewarm.errors import ResourceExhausted
from rewarm_worker.guest import protocol
from rewarm_worker.guest.errors import CallContext, ConnectionLost, ProtocolError, to_api_error
from rewarm_worker.guest.protocol import Field, FrameType, Header, Operation, Output, Payload

# Tunnels have a limit of their own, so that a busy web server leaves room for other calls.
MAX_CALLS, MAX_TUNNELS = 512, 1024
_MAX_ERRNO = 4095
# Reading from a full buffer never suspends, so the reader yields after this many frames.
_FRAMES_PER_TURN = 32
# The frames that may be on their way when a call is cancelled fit in this many bytes.
_MAX_LATE_BYTES = 2 * protocol.OUTPUT_WINDOW + protocol.MAX_RESPONSE_BYTES


class Call:
    """One call: a request, input, an optional STARTED frame, output, and a result."""

    def __init__(
        self, connection: "Connection", call_id: int, context: CallContext, window: int
    ) -> None:
        self.id = call_id
        self.is_over = False
        self._connection = connection
        self._context = context
        self._changed = asyncio.Event()
        self._started: Payload | None = None
        self._outputs: collections.deque[Output] = collections.deque()
        self._result: Payload | None = None
        self._error: Exception | None = None
        self._input_window = protocol.INPUT_WINDOW
        self._output_window = window
        self._credit_batch = window // 4
        self._consumed = 0

    def deliver(self, frame_type: FrameType, payload: Payload) -> None:
        """Record a frame from init. Raise ProtocolError if it is not allowed."""
        if frame_type == FrameType.DATA:
            output = protocol.parse_output(payload)
            self._output_window -= len(output.data) + protocol.FRAME_COST
            if self._output_window < 0:
                raise ProtocolError("it sent more output than its window allows")
            self._outputs.append(output)
        elif frame_type == FrameType.CREDIT:
            most = protocol.MAX_INPUT_WINDOW - self._input_window
            self._input_window += payload.take_number(most, minimum=1)
        elif frame_type == FrameType.STARTED and self._started is None:
            self._started = payload
        elif frame_type == FrameType.DONE:
            self._result, self.is_over = payload, True
        elif frame_type == FrameType.ERROR:
            cause, number = payload.take_number(), payload.take_number(_MAX_ERRNO)
            self.fail(to_api_error(cause, number, self._context))
        else:
            raise ProtocolError(f"it sent an unexpected {frame_type.name} frame")
        self._changed.set()

    def fail(self, error: Exception) -> None:
        if not self.is_over:
            self._error, self.is_over = error, True
            self._changed.set()

    async def send(self, data: bytes) -> None:
        """Send input, and wait while init has no space for it."""
        rest = memoryview(data)
        while rest:
            while not self._input_window and not self.is_over:
                await self._wait()
            if self.is_over:
                raise self._error or ProtocolError("a call ended before its input")
            size = min(len(rest), self._input_window, protocol.MAX_DATA_BYTES)
            self._input_window -= size
            await self._connection.send(self.id, FrameType.DATA, rest[:size])
            rest = rest[size:]

    async def end_input(self) -> None:
        await self._connection.send(self.id, FrameType.END)

    async def started(self) -> Payload:
        while self._started is None:
            if self.is_over:
                raise self._error or ProtocolError("a call ended before it had started")
            await self._wait()
        return self._started

    async def next_output(self) -> Output | None:
        """Return the next output, or None once the call is over."""
        # Credit goes out in batches, and only for output that the caller has finished with.
        if self._consumed >= self._credit_batch and not self.is_over:
            credit, self._consumed = self._consumed, 0
            self._output_window += credit
            await self._connection.send(self.id, FrameType.CREDIT, protocol.encode_fields(credit))
        while not self._outputs:
            if self.is_over:
                return None
            await self._wait()
        output = self._outputs.popleft()
        self._consumed += len(output.data) + protocol.FRAME_COST
        return output

    async def result(self) -> Payload:
        while not self.is_over:
            await self._wait()
        if self._result is None:
            raise self._error or ProtocolError("a call ended without a result")
        return self._result

    async def _wait(self) -> None:
        self._changed.clear()
        await self._changed.wait()


class Connection:
    """Owns a stream whose greeting has been read, and routes its frames to calls."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.error: ConnectionLost | None = None
        self._writer = writer
        self._write_lock = asyncio.Lock()
        self._calls: dict[int, Call] = {}
        self._tunnel_count = 0
        self._last_call_id = 0
        self._late_bytes_allowed = 0
        self._closed = asyncio.Event()
        self._receiver = asyncio.create_task(self._receive(reader))

    def close(self, error: ConnectionLost) -> None:
        """End the connection, and fail its calls with this error."""
        if self.error:
            return
        self.error = error
        self._receiver.cancel()
        abort(self._writer)
        for call in self._calls.values():
            call.fail(type(error)(error.detail))
        self._closed.set()

    async def wait_closed(self) -> None:
        await self._closed.wait()

    @contextlib.asynccontextmanager
    async def call(
        self, operation: Operation, context: CallContext, *fields: Field, is_auxiliary: bool = False
    ) -> AsyncIterator[Call]:
        """Open a call, and cancel it if the block ends first.

        An auxiliary call is part of one that is already open, so the limit does not apply to it.
        """
        request = protocol.encode_fields(operation, *fields)
        is_tunnel = operation == Operation.CONNECT
        if not is_auxiliary:
            self._check_limit(context, is_tunnel=is_tunnel)
        self._last_call_id += 1
        self._tunnel_count += is_tunnel
        window = protocol.TUNNEL_WINDOW if is_tunnel else protocol.OUTPUT_WINDOW
        call = self._calls[self._last_call_id] = Call(self, self._last_call_id, context, window)
        is_sent = False
        try:
            await self.send(call.id, FrameType.OPEN, request)
            is_sent = True
            yield call
        except ProtocolError as error:
            self.close(error)
            raise
        finally:
            del self._calls[call.id]
            self._tunnel_count -= is_tunnel
            if is_sent and not call.is_over and not self._writer.is_closing():
                self._late_bytes_allowed += _MAX_LATE_BYTES
                self._writer.write(protocol.encode_frame(call.id, FrameType.CANCEL))

    async def send(
        self, call_id: int, frame_type: FrameType, payload: bytes | memoryview = b""
    ) -> None:
        """Write a frame once the stream has space. A cancelled send has written nothing."""
        async with self._write_lock:
            with contextlib.suppress(OSError):
                if not self._writer.is_closing():
                    await self._writer.drain()
            if self._writer.is_closing():
                self.close(ConnectionLost("the bridge has closed"))
            if self.error:
                raise type(self.error)(self.error.detail)
            self._writer.write(protocol.encode_frame(call_id, frame_type, payload))

    def _check_limit(self, context: CallContext, *, is_tunnel: bool) -> None:
        problem = f"cannot {context.action}: the sandbox already has"
        if is_tunnel and self._tunnel_count >= MAX_TUNNELS:
            raise ResourceExhausted("TOO_MANY_CONNECTIONS", f"{problem} {MAX_TUNNELS} connections")
        if not is_tunnel and len(self._calls) - self._tunnel_count >= MAX_CALLS:
            raise ResourceExhausted("TOO_MANY_CALLS", f"{problem} {MAX_CALLS} calls in progress")

    async def _receive(self, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                for _ in range(_FRAMES_PER_TURN):
                    self._route(*await read_frame(reader))
                await asyncio.sleep(0)
        except ConnectionLost as error:
            self.close(error)

    def _route(self, header: Header, payload: Payload) -> None:
        call = self._calls.get(header.call_id)
        if call and not call.is_over:
            call.deliver(header.type, payload)
            return
        self._late_bytes_allowed -= header.length + protocol.FRAME_COST
        if self._late_bytes_allowed < 0 or header.call_id > self._last_call_id:
            raise ProtocolError("it sent a frame for a call that is not open")


async def read_frame(reader: asyncio.StreamReader) -> tuple[Header, Payload]:
    try:
        header = protocol.parse_header(await reader.readexactly(protocol.HEADER.size))
        return header, Payload(await reader.readexactly(header.length))
    except (asyncio.IncompleteReadError, OSError):
        raise ConnectionLost("the bridge has closed") from None


def abort(writer: asyncio.StreamWriter) -> None:
    """Close a stream without flushing it, since the peer may never read."""
    if not writer.is_closing():
        writer.transport.abort()
