"""Running a driver's exec command, and passing on its output as it comes."""

import asyncio
import contextlib
import os
import secrets
import subprocess
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path

from rewarm import v1 as pb
from rewarm._system import commands, tasks

# An exec's stdio is named, so that a process that it leaves behind can be told by its descriptors.
STDIO_PREFIX = "exec-stdio-"
_PIECE_BYTES = 2**20


async def run(command: Sequence[str], folder: Path) -> AsyncGenerator[pb.ExecSandboxResponse]:
    with contextlib.ExitStack() as ours:
        with contextlib.ExitStack() as theirs:
            stdin, _ = _fifo(folder, theirs, theirs)
            (out, stdout), (err, stderr) = _fifo(folder, ours, theirs), _fifo(folder, ours, theirs)
            process = subprocess.Popen(  # noqa: ASYNC220
                command,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env=commands.child_env(),
                start_new_session=True,
            )
        ending = asyncio.ensure_future(commands.wait_for_exit(process))
        ours.callback(process.kill)
        pipes = {out: "stdout", err: "stderr"}
        while True:
            # What it left in the background may hold the pipes for ever, so its end is the end.
            has_ended = ending.done()
            for pipe, field in list(pipes.items()):
                with contextlib.suppress(BlockingIOError):
                    if piece := os.read(pipe, _PIECE_BYTES):
                        yield pb.ExecSandboxResponse(**{field: piece})  # type: ignore[arg-type]
                    else:
                        del pipes[pipe]
            if has_ended:
                code = ending.result()
                yield pb.ExecSandboxResponse(exit_code=code if code >= 0 else 128 - code)
                return
            await tasks.race(asyncio.shield(ending), *map(commands.wait_readable, pipes))


def _fifo(
    folder: Path, reader: contextlib.ExitStack, writer: contextlib.ExitStack
) -> tuple[int, int]:
    """Its two ends, each closed with its stack."""
    path = folder / f"{STDIO_PREFIX}{secrets.token_hex(8)}"
    os.mkfifo(path)
    reader.callback(os.close, read := os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    writer.callback(os.close, write := os.open(path, os.O_WRONLY))
    path.unlink()
    return read, write
