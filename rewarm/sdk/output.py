"""What a command prints, and the errors that carry it."""

import codecs
from collections.abc import AsyncGenerator, AsyncIterable
from dataclasses import dataclass, field

from rewarm import v1 as pb
from rewarm._values.text import printable, quote
from rewarm.errors import FailedPrecondition, ResourceExhausted
from rewarm.sdk.backends import closing

Response = pb.ExecSandboxResponse | pb.AttachProcessResponse | pb.StreamLogsResponse
_QUOTED_STDERR = 300


@dataclass(frozen=True)
class Output:
    """One chunk of a stream. In the text, bytes that are not UTF-8 appear as U+FFFD."""

    stdout: str
    stderr: str
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)
    lost_bytes: int = 0
    """The number of bytes missing before this chunk, because they were no longer kept."""
    exit_code: int | None = None
    """The command's exit code, in the last chunk. Logs have none."""
    timed_out: bool = False
    """Whether the command was killed because its timeout had passed, in the last chunk."""


@dataclass(frozen=True)
class Result:
    """A command's whole output. In the text, bytes that are not UTF-8 appear as U+FFFD."""

    exit_code: int
    """The exit code. If a signal killed the command, 128 plus the signal's number."""
    stdout_bytes: bytes
    stderr_bytes: bytes

    @property
    def stdout(self) -> str:
        """The standard output, as text."""
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        """The standard error, as text."""
        return self.stderr_bytes.decode(errors="replace")


class CommandFailed(FailedPrecondition):
    """A command that was run with `check=True` exited with a code other than 0."""

    result: Result
    """The command's exit code and output."""


class CommandTimedOut(CommandFailed):
    """A command was killed at its timeout. `result` has what it had printed."""


class Decoder:
    """Turns responses into `Output`, and keeps a character whole that is split between two."""

    def __init__(self) -> None:
        self._stdout = codecs.getincrementaldecoder("utf-8")("replace")
        self._stderr = codecs.getincrementaldecoder("utf-8")("replace")

    def decode(self, response: Response) -> Output:
        is_last = not isinstance(response, pb.StreamLogsResponse) and response.HasField("exit_code")
        return Output(
            self._stdout.decode(response.stdout, is_last),
            self._stderr.decode(response.stderr, is_last),
            response.stdout,
            response.stderr,
            getattr(response, "lost_bytes", 0),
            getattr(response, "exit_code", None) if is_last else None,
            getattr(response, "timed_out", False),
        )


async def decode(responses: AsyncIterable[Response]) -> AsyncGenerator[Output, None]:
    decoder = Decoder()
    async with closing(responses) as stream:
        async for response in stream:
            if not getattr(response, "process_id", ""):
                yield decoder.decode(response)


async def collect(
    responses: AsyncIterable[pb.ExecSandboxResponse], program: str, max_bytes: int, check: bool
) -> Result:
    """Read an exec to its end. Raise if it prints too much, times out, or fails a `check`."""
    stdout, stderr, last = bytearray(), bytearray(), pb.ExecSandboxResponse()
    async with closing(responses) as stream:
        async for last in stream:
            stdout += last.stdout
            stderr += last.stderr
            if len(stdout) + len(stderr) > max_bytes:
                raise ResourceExhausted(
                    "OUTPUT_TOO_LARGE",
                    f"{quote(program)} printed more than {max_bytes:,} bytes, and was killed; "
                    "raise max_output_bytes, or use stream() instead of run()",
                )
    result = Result(last.exit_code, bytes(stdout), bytes(stderr))
    error: CommandFailed
    if last.timed_out:
        error = CommandTimedOut("COMMAND_TIMED_OUT", f"{quote(program)} was killed at its timeout")
    elif check and result.exit_code:
        message = f"{quote(program)} exited with {result.exit_code}"
        tail = printable(stderr[-_QUOTED_STDERR:].decode(errors="replace").strip())
        error = CommandFailed("COMMAND_FAILED", f"{message}: {tail}" if tail else message)
    else:
        return result
    error.result = result
    raise error
