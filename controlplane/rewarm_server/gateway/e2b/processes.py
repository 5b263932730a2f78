"""The service process.Process: commands and terminals."""

import base64
import contextlib
import shlex
from collections.abc import AsyncGenerator
from signal import SIGKILL, SIGTERM

from aiohttp import web

from rewarm import v1 as pb
from rewarm._values.times import duration
from rewarm.errors import Aborted, FailedPrecondition, InvalidArgument
from rewarm_server.gateway.e2b import accounts, connect, output
from rewarm_server.gateway.e2b.access import Guest
from rewarm_server.gateway.e2b.fields import Fields
from rewarm_server.gateway.e2b.views import Json

KEEPALIVE: Json = {"event": {"keepalive": {}}}
_SIGNALS = {"SIGNAL_SIGTERM": SIGTERM, "SIGNAL_SIGKILL": SIGKILL}
_START_REFUSALS = "COMMAND_NOT_FOUND", "COMMAND_NOT_EXECUTABLE", "INVALID_WORKING_DIR"


def _read_pid(body: Fields) -> int:
    return body.child("process").number("pid")


def _read_terminal(body: Fields) -> pb.Terminal:
    size = body.child("pty").child("size")
    return pb.Terminal(rows=size.number("rows"), columns=size.number("cols"))


async def start(request: web.Request, guest: Guest, body: Fields) -> AsyncGenerator[Json]:
    with body:
        config = body.child("process")
        command, env = [config.text("cmd"), *config.texts("args")], config.text_map("envs")
        working_dir, has_stdin = config.text("cwd"), body.flag("stdin", default=True)
        terminal = _read_terminal(body) if "pty" in body else None
    user, timeout = await accounts.find_caller(request, guest), connect.read_timeout(request)
    launch = pb.StartProcessRequest(
        **guest.ref,
        command=command,
        env=({"USER": user.name, "LOGNAME": user.name} if user.name else {}) | env,
        working_dir=user.resolve(working_dir) if working_dir or user.home else "",
        user=user.name,
        tty=terminal,
        close_stdin=not has_stdin,
        timeout=duration(timeout) if timeout else None,
    )
    try:
        process = (await guest.rpcs.run(launch, pb.StartProcessResponse)).process
    except FailedPrecondition as error:
        if error.reason not in _START_REFUSALS:
            raise
        raise InvalidArgument(error.reason, error.message) from None
    async with contextlib.aclosing(_events(guest, process, forbids_loss=True)) as events:
        async for event in events:
            yield event


async def attach(_: web.Request, guest: Guest, body: Fields) -> AsyncGenerator[Json]:
    with body:
        pid = _read_pid(body)
    process = await output.find(guest, pid)
    async with contextlib.aclosing(_events(guest, process, forbids_loss=False)) as events:
        async for event in events:
            yield event


async def _events(guest: Guest, process: pb.Process, *, forbids_loss: bool) -> AsyncGenerator[Json]:
    """Yield a process's events. Raise if output is lost; at the start, only if `forbids_loss`."""
    yield {"event": {"start": {"pid": process.pid}}}
    stdout_name = "pty" if process.has_tty else "stdout"
    async with contextlib.aclosing(output.follow(guest, process.process_id)) as responses:
        async for response in responses:
            if response.lost_bytes and forbids_loss:
                message = f"{response.lost_bytes:,} bytes of output were lost; the command runs on"
                raise Aborted("OUTPUT_LOST", message)
            forbids_loss = True
            for name, data in ((stdout_name, response.stdout), ("stderr", response.stderr)):
                if data:
                    yield {"event": {"data": {name: base64.b64encode(data).decode()}}}
            if response.timed_out:
                raise connect.timed_out_error()
            if response.HasField("exit_code"):
                yield {"event": {"end": _describe_end(response.exit_code)}}


def _describe_end(exit_code: int) -> Json:
    status = f"exit status {exit_code}"
    end: Json = {"exitCode": exit_code, "exited": True, "status": status}
    return end | {"error": status} if exit_code else end


async def list_processes(_: web.Request, guest: Guest, body: Fields) -> Json:
    with body:
        pass
    return {"processes": [_describe(process) for process in await output.list_running(guest)]}


def _describe(process: pb.Process) -> Json:
    words = [""]
    # A command line that was cut short can end inside quotes.
    for ending in ("", "'", '"'):
        with contextlib.suppress(ValueError):
            words = shlex.split(process.command_line + ending) or words
            break
    return {"pid": process.pid, "config": {"cmd": words[0], "args": words[1:]}}


async def send_input(_: web.Request, guest: Guest, body: Fields) -> Json:
    with body:
        pid, given = _read_pid(body), body.child("input")
        data = given.data("stdin") + given.data("pty")
    await output.write(guest, (await output.find(guest, pid)).process_id, data)
    return {}


async def close_stdin(_: web.Request, guest: Guest, body: Fields) -> Json:
    with body:
        pid = _read_pid(body)
    await output.write(guest, (await output.find(guest, pid)).process_id, b"", close=True)
    return {}


async def send_signal(_: web.Request, guest: Guest, body: Fields) -> Json:
    with body:
        pid = _read_pid(body)
        if (number := _SIGNALS.get(body.text("signal"))) is None:
            raise body.invalid("signal", f"must be {' or '.join(_SIGNALS)}")
    await output.signal(guest, (await output.find(guest, pid)).process_id, number)
    return {}


async def resize(_: web.Request, guest: Guest, body: Fields) -> Json:
    with body:
        pid, terminal = _read_pid(body), _read_terminal(body)
    process = await output.find(guest, pid)
    request = pb.ResizeProcessRequest(
        sandbox_id=guest.sandbox.sandbox_id, process_id=process.process_id, tty=terminal
    )
    await guest.rpcs.run(request, pb.ResizeProcessResponse)
    return {}
