"""The work of `rewarm sandbox exec`. It is imported only then, since the SDK is slow to load."""

import contextlib
import os
import sys
from collections.abc import Iterator
from functools import partial

from rewarm import v1 as pb
from rewarm.cli import output, terminal
from rewarm.client.clients import Client
from rewarm.errors import FailedPrecondition, RewarmError, SetupError
from rewarm.sdk import processes
from rewarm.sdk.backends import BlockingBackend, iterate_inline

# These are the statuses of `timeout` and of a shell.
_TIMED_OUT = 124
_START_FAILURES = {"COMMAND_NOT_EXECUTABLE": 126, "COMMAND_NOT_FOUND": 127}
_NO_INIT = "the sandbox was started by release 0.1, and takes no input"


def run(
    client: Client,
    request: pb.ExecSandboxRequest,
    *,
    interactive: bool,
    tty: bool,
    no_stdin: bool,
    json: bool,
) -> int:
    """Run the exec, and return the status to exit with."""
    if tty:
        rows, columns = terminal.get_size()
        request.tty.CopyFrom(pb.Terminal(rows=rows, columns=columns))
        request.env.setdefault("TERM", os.environ.get("TERM") or "xterm")
    is_piped = not no_stdin and terminal.is_piped() and not terminal.is_shell_script()
    try:
        return _run(
            client, request, terminal.read_input() if interactive or is_piped else None, json
        )
    except FailedPrecondition as error:
        if error.reason in _START_FAILURES:
            output.warn(f"rewarm: {error}")
            return _START_FAILURES[error.reason]
        if error.reason != "SANDBOX_HAS_NO_INIT" or interactive or not is_piped:
            raise
    # A sandbox of release 0.1 takes no input. Scripts often inherit a pipe that they never meant
    # as input, so run the command without it, unless data is already waiting.
    if terminal.has_pending_input():
        raise SetupError(f"{_NO_INIT}; pass --no-stdin to run the command without it")
    status = _run(client, request, None, json)
    if terminal.has_pending_input():
        output.warn(f"Warning: {_NO_INIT}, so the command got none.")
    return status


def _run(
    client: Client, request: pb.ExecSandboxRequest, stdin: Iterator[bytes] | None, json: bool
) -> int:
    responses = iterate_inline(processes.execute(BlockingBackend(client), request, stdin))
    with contextlib.closing(responses), contextlib.ExitStack() as stack:
        for response in responses:
            if not response.process_id:
                output.print_chunk(response, json=json)
            elif request.HasField("tty"):
                resize = partial(_resize, client, request.sandbox_id, response.process_id)
                size = request.tty.rows, request.tty.columns
                stack.enter_context(terminal.following_size(size, resize))
                if stdin is not None and sys.stdin.isatty():
                    stack.enter_context(terminal.raw_mode())
    if response.timed_out:
        output.warn("rewarm: the command was killed at its --timeout")
        return _TIMED_OUT
    return response.exit_code


def _resize(client: Client, sandbox_id: str, process_id: str, rows: int, columns: int) -> None:
    # If the exec has failed, its own stream says why.
    with contextlib.suppress(RewarmError):
        size = pb.Terminal(rows=rows, columns=columns)
        client.resize_process(sandbox_id=sandbox_id, process_id=process_id, tty=size)
