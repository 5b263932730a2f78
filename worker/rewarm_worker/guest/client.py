"""The API's calls on processes and files, carried out by a sandbox's init."""

import asyncio
import contextlib
import secrets
import signal
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping
from typing import Self

from rewarm import v1 as pb
from rewarm._values.text import quote
from rewarm.errors import InvalidArgument, RewarmError
from rewarm_worker.guest import messages, protocol
from rewarm_worker.guest.connection import Call, Connection, abort, read_frame
from rewarm_worker.guest.errors import CallContext, ConnectionLost, ProtocolError
from rewarm_worker.guest.protocol import Operation, Output
from rewarm_worker.guest.tunnel import Tunnel

HANDSHAKE_SECONDS = 10.0
# A read joins this many frames, up to 1 MiB, into each message. That saves a fifth of its CPU.
_FRAMES_PER_CHUNK = 4


class GuestClient:
    """A connection to one sandbox's init, which a newer connection to it ends.

    Methods raise `rewarm.errors`, and ConnectionLost once the connection has ended. Cancelling a
    call, or closing its generator, cancels it in the sandbox. No call has a deadline of its own.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @classmethod
    async def connect(
        cls,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        handshake_seconds: float = HANDSHAKE_SECONDS,
    ) -> Self:
        """Wait for init's greeting, which follows the main command's start, unless that waits."""
        try:
            async with asyncio.timeout(handshake_seconds):
                protocol.check_hello(*await read_frame(reader))
        except BaseException as error:
            abort(writer)
            if isinstance(error, TimeoutError):
                raise ConnectionLost(f"init did not answer in {handshake_seconds:g} s") from None
            raise
        return cls(Connection(reader, writer))

    @property
    def is_closed(self) -> bool:
        return self._connection.error is not None

    def close(self, detail: str = "the worker closed it") -> None:
        """End the connection. Init then kills its execs, and discards its half-written files."""
        self._connection.close(ConnectionLost(detail))

    async def wait_closed(self) -> None:
        await self._connection.wait_closed()

    async def ping(self) -> None:
        """Return once init has answered."""
        context = CallContext("ping init")
        async with self._connection.call(Operation.PING, context, is_auxiliary=True) as call:
            with contextlib.suppress(RewarmError):
                await call.result()

    async def evict_proc_cache(self) -> None:
        """Have gVisor free the exited processes that its cache of /proc keeps."""
        context, operation = CallContext("evict the cache of /proc"), Operation.EVICT_PROC_CACHE
        async with self._connection.call(operation, context, is_auxiliary=True) as call:
            await call.result()

    async def start_command(self) -> None:
        """Start the main command, if init is holding it back. Init exits if it cannot."""
        context = CallContext("start the main command")
        async with self._connection.call(Operation.START_COMMAND, context) as call:
            await call.result()

    async def set_identity(self, sandbox_id: str, env: Mapping[str, str]) -> None:
        """Give a restored sandbox its id and host name, and add to the env of new processes."""
        context = CallContext("write /run/rewarm/sandbox_id")
        fields = sandbox_id, messages.env_entries(env)
        async with self._connection.call(Operation.SET_IDENTITY, context, *fields) as call:
            await call.result()

    async def exec(
        self, request: pb.ExecSandboxRequest
    ) -> AsyncGenerator[pb.ExecSandboxResponse, None]:
        process_id = _new_process_id()
        is_interactive = request.keep_stdin_open or request.HasField("tty")
        keep_stdin = is_interactive or bool(request.stdin)
        fields = messages.start_fields(request, process_id, "", keep_stdin)
        async with contextlib.AsyncExitStack() as stack:
            call = await stack.enter_async_context(
                self._connection.call(Operation.EXEC, _start_context(request), *fields)
            )
            await call.started()
            if request.stdin:
                # This opens before the caller learns the id, so its own writes queue behind it.
                write = await stack.enter_async_context(
                    self._open_write(
                        process_id, close=not request.keep_stdin_open, is_auxiliary=True
                    )
                )
                stack.callback(asyncio.create_task(_offer_input(write, request.stdin)).cancel)
            if is_interactive:
                yield pb.ExecSandboxResponse(process_id=process_id)
            while output := await call.next_output():
                stdout, stderr = _split_streams(output)
                yield pb.ExecSandboxResponse(stdout=stdout, stderr=stderr)
            process = messages.parse_ended_process(await call.result())
        yield pb.ExecSandboxResponse(exit_code=process.exit_code, timed_out=process.timed_out)

    async def start_process(self, request: pb.StartProcessRequest) -> pb.StartProcessResponse:
        keep_stdin = request.HasField("tty") or not request.close_stdin
        fields = messages.start_fields(request, _new_process_id(), request.request_id, keep_stdin)
        context = _start_context(request)
        async with self._connection.call(Operation.START_PROCESS, context, *fields) as call:
            return pb.StartProcessResponse(process=messages.parse_process(await call.result()))

    async def attach_process(
        self, request: pb.AttachProcessRequest
    ) -> AsyncGenerator[pb.AttachProcessResponse, None]:
        context = CallContext(f"attach to process {quote(request.process_id)}")
        offset = request.offset
        fields = request.process_id, offset
        async with self._connection.call(Operation.ATTACH_PROCESS, context, *fields) as call:
            while output := await call.next_output():
                if output.offset < offset:
                    raise ProtocolError("a process's output goes backwards")
                stdout, stderr = _split_streams(output)
                lost_bytes, offset = output.offset - offset, output.offset + len(output.data)
                yield pb.AttachProcessResponse(
                    stdout=stdout, stderr=stderr, next_offset=offset, lost_bytes=lost_bytes
                )
            result = await call.result()
            process = messages.parse_ended_process(result)
            end = result.take_number(minimum=offset)
        yield pb.AttachProcessResponse(
            exit_code=process.exit_code,
            timed_out=process.timed_out,
            next_offset=end,
            lost_bytes=end - offset,
        )

    async def write_process(self, request: pb.WriteProcessRequest) -> pb.WriteProcessResponse:
        async with self._open_write(request.process_id, close=request.close_stdin) as call:
            await call.send(request.stdin)
            await call.end_input()
            await call.result()
        return pb.WriteProcessResponse()

    async def resize_process(self, request: pb.ResizeProcessRequest) -> pb.ResizeProcessResponse:
        context = CallContext(f"resize process {quote(request.process_id)}")
        fields = request.process_id, *messages.terminal_size(request.tty)
        async with self._connection.call(Operation.RESIZE_PROCESS, context, *fields) as call:
            await call.result()
        return pb.ResizeProcessResponse()

    async def signal_process(self, request: pb.SignalProcessRequest) -> pb.SignalProcessResponse:
        context = CallContext(f"signal process {quote(request.process_id)}")
        fields = request.process_id, request.signal or signal.SIGTERM
        async with self._connection.call(Operation.SIGNAL_PROCESS, context, *fields) as call:
            await call.result()
        return pb.SignalProcessResponse()

    async def list_processes(self, request: pb.ListProcessesRequest) -> pb.ListProcessesResponse:
        context = CallContext("list processes")
        async with self._connection.call(Operation.LIST_PROCESSES, context) as call:
            return messages.parse_processes(await call.result())

    async def write_file(
        self, requests: AsyncIterable[pb.WriteFileRequest]
    ) -> pb.WriteFileResponse:
        """Write a file once `requests` ends. If it raises instead, nothing is written."""
        remaining = aiter(requests)
        first = await anext(remaining, pb.WriteFileRequest())
        fields = messages.write_fields(first)
        context = CallContext(f"write {quote(first.path)}", user=first.user)
        # Init creates a link at once, so the stream must be known to be complete and valid.
        if first.symlink_target and (first.data or await _has_data(remaining)):
            raise InvalidArgument.of([("data", "must be empty if symlink_target is set")])
        async with self._connection.call(Operation.WRITE_FILE, context, *fields) as call:
            if not first.symlink_target:
                await call.send(first.data)
                async for request in remaining:
                    await call.send(request.data)
                await call.end_input()
            return pb.WriteFileResponse(file=messages.parse_file(await call.result()))

    async def read_file(
        self, request: pb.ReadFileRequest
    ) -> AsyncGenerator[pb.ReadFileResponse, None]:
        context = CallContext(f"read {quote(request.path)}")
        fields = request.path, request.offset
        async with self._connection.call(Operation.READ_FILE, context, *fields) as call:
            file: pb.FileInfo | None = messages.parse_file(await call.started())
            while data := await _read_chunk(call):
                yield pb.ReadFileResponse(data=data, file=file)
                file = None
            await call.result()
        if file is not None:
            yield pb.ReadFileResponse(file=file)

    async def list_files(self, request: pb.ListFilesRequest) -> pb.ListFilesResponse:
        """Return a page. Its token is a plain cursor of at most 340 ASCII characters."""
        context = CallContext(f"list {quote(request.path)}")
        after = messages.decode_cursor(request.page_token)
        size = min(request.page_size or messages.DEFAULT_PAGE_SIZE, messages.MAX_PAGE_SIZE)
        fields = request.path, after, size
        async with self._connection.call(Operation.LIST_FILES, context, *fields) as call:
            return messages.parse_page(await call.result(), after, size)

    async def stat_file(self, request: pb.StatFileRequest) -> pb.StatFileResponse:
        context = CallContext(f"stat {quote(request.path)}")
        fields = request.path, request.follow_symlink
        async with self._connection.call(Operation.STAT_FILE, context, *fields) as call:
            return pb.StatFileResponse(file=messages.parse_file(await call.result()))

    async def make_directory(self, request: pb.MakeDirectoryRequest) -> pb.MakeDirectoryResponse:
        context = CallContext(f"create the directory {quote(request.path)}", user=request.user)
        fields = request.path, messages.mode_field(request), request.user
        async with self._connection.call(Operation.MAKE_DIRECTORY, context, *fields) as call:
            result = await call.result()
            file = messages.parse_file(result)
            return pb.MakeDirectoryResponse(file=file, created=result.take_flag())

    async def move_file(self, request: pb.MoveFileRequest) -> pb.MoveFileResponse:
        context = CallContext(f"move {quote(request.path)} to {quote(request.new_path)}")
        fields = request.path, request.new_path
        async with self._connection.call(Operation.MOVE_FILE, context, *fields) as call:
            return pb.MoveFileResponse(file=messages.parse_file(await call.result()))

    async def remove_file(self, request: pb.RemoveFileRequest) -> pb.RemoveFileResponse:
        context = CallContext(f"remove {quote(request.path)}")
        fields = request.path, request.recursive
        async with self._connection.call(Operation.REMOVE_FILE, context, *fields) as call:
            return pb.RemoveFileResponse(removed=(await call.result()).take_flag())

    @contextlib.asynccontextmanager
    async def open_tunnel(self, port: int) -> AsyncIterator[Tunnel]:
        """Connect to a port on the sandbox's loopback, and disconnect when the block ends."""
        context = CallContext(f"reach port {port}")
        async with self._connection.call(Operation.CONNECT, context, port) as call:
            await call.started()
            yield Tunnel(call)

    def _open_write(
        self, process_id: str, *, close: bool, is_auxiliary: bool = False
    ) -> contextlib.AbstractAsyncContextManager[Call]:
        context = CallContext(f"write to process {quote(process_id)}")
        return self._connection.call(
            Operation.WRITE_PROCESS, context, process_id, close, is_auxiliary=is_auxiliary
        )


def _new_process_id() -> str:
    return f"p-{secrets.token_hex(6)}"


def _start_context(request: pb.ExecSandboxRequest | pb.StartProcessRequest) -> CallContext:
    return CallContext(f"start {quote(request.command[0])}", request.working_dir, request.user)


def _split_streams(output: Output) -> tuple[bytes, bytes]:
    return (b"", output.data) if output.is_stderr else (output.data, b"")


async def _read_chunk(call: Call) -> bytes:
    """Return the next part of a file, or nothing at its end."""
    pieces: list[bytes] = []
    while len(pieces) < _FRAMES_PER_CHUNK and (output := await call.next_output()):
        pieces.append(output.data)
    return b"".join(pieces)


async def _offer_input(call: Call, data: bytes) -> None:
    """Send an exec's input. A command is free to exit without reading it."""
    with contextlib.suppress(RewarmError):
        await call.send(data)
        await call.end_input()


async def _has_data(requests: AsyncIterable[pb.WriteFileRequest]) -> bool:
    async for request in requests:
        if request.data:
            return True
    return False
