"""Runs a driver's exec command, and streams its output."""

import asyncio
import contextlib
import os
import secrets
import subprocess
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path

from rewarm import v1 as pb
from rewarm._system import commands, tasks

# An exec's stdio uses named FIFOs, so that its leftover processes can be found by descriptor.
STDIO_PREFIX = "exec-stdio-"
_PIECE_BYTES = 2**20


async def run(command: Sequence[str], folder: Path) -> AsyncGenerator[pb.ExecSandboxResponse]:
    with contextlib.ExitStack() as parent:
        with contextlib.ExitStack() as child:
            stdin, _ = open_fifo(folder, STDIO_PREFIX, child, child)
            out, stdout = open_fifo(folder, STDIO_PREFIX, parent, child)
            err, stderr = open_fifo(folder, STDIO_PREFIX, parent, child)
            process = subprocess.Popen(  # noqa: ASYNC220
                command,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env=commands.child_env(),
                start_new_session=True,
            )
        exited = asyncio.ensure_future(commands.wait_for_exit(process))
        parent.callback(process.kill)
        pipes = {out: "stdout", err: "stderr"}
        while True:
            # Stop when the command exits, since a background process may hold the pipes for ever.
            has_ended = exited.done()
            for pipe, field in list(pipes.items()):
                with contextlib.suppress(BlockingIOError):
                    if piece := os.read(pipe, _PIECE_BYTES):
                        yield pb.ExecSandboxResponse(**{field: piece})  # type: ignore[arg-type]
                    else:
                        del pipes[pipe]
            if has_ended:
                code = exited.result()
                yield pb.ExecSandboxResponse(exit_code=code if code >= 0 else 128 - code)
                return
            await tasks.race(asyncio.shield(exited), *map(commands.wait_readable, pipes))


def open_fifo(
    folder: Path, prefix: str, reader: contextlib.ExitStack, writer: contextlib.ExitStack
) -> tuple[int, int]:
    """Return a new FIFO's read and write ends, which `reader` and `writer` will close."""
    path = folder / f"{prefix}{secrets.token_hex(8)}"
    os.mkfifo(path)
    reader.callback(os.close, read := os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    writer.callback(os.close, write := os.open(path, os.O_WRONLY))
    path.unlink()
    return read, write
