"""Running other people's programs: with a time limit, and without the agent's secrets."""

import asyncio
import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

NOT_FOUND = 127
_KEPT_BYTES, _SHOWN_CHARACTERS = 2**20, 800


class Outcome(NamedTuple):
    status: int | None
    """None if the time ran out."""
    stdout: str
    stderr: str = ""

    def problem(self, what: str, secret: str = "") -> str:
        """What went wrong, with the end of the output; or nothing."""
        if self.status == 0:
            return ""
        output = self.stdout + self.stderr
        said = " ".join((output.replace(secret, "***") if secret else output).split())
        how = "ran out of time" if self.status is None else f"exited with {self.status}"
        return f"{what[-150:]} {how}" + (f": {said[-_SHOWN_CHARACTERS:]}" if said else "")


async def run(
    command: Sequence[str | Path], limit: float, env: Mapping[str, str] | None = None
) -> Outcome:
    private = ("REWARM_", "THUNDER_API_TOKEN")
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(private)}
    # Files, since a daemon that the program leaves running would hold a pipe open for ever.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=inherited | dict(env or {}),
                start_new_session=True,
            )
        except OSError as error:
            return Outcome(
                NOT_FOUND if isinstance(error, FileNotFoundError) else 126, "", str(error)
            )
        status = None
        try:
            with contextlib.suppress(TimeoutError):
                status = await asyncio.wait_for(process.wait(), limit)
        finally:
            if status is None:
                # The whole group, or a hanging program's children would live on.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return Outcome(status, _tail(stdout), _tail(stderr))


def _tail(stream: IO[bytes]) -> str:
    stream.seek(max(0, os.fstat(stream.fileno()).st_size - _KEPT_BYTES))
    return stream.read(_KEPT_BYTES).decode(errors="replace")
