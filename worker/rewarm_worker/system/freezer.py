"""Freezes a standby's cgroup, and kills the standby if its worker dies.

Under cgroups version 1, a frozen process survives SIGKILL until it is thawed.
"""

import asyncio
import contextlib
import subprocess
from collections.abc import AsyncIterator
from pathlib import Path

from rewarm._system import commands
from rewarm_worker.system.cgroup import ROOT, Cgroup, is_version_2

_VERSION_1_ROOT = ROOT / "freezer"
_POLL_SECONDS = 0.005
# The read returns only when the pipe closes, which happens when the worker dies. A runtime that is
# still starting joins the cgroup later, so the kill repeats until the shim has an exit code.
_GUARD_SCRIPT = """
read -r _
cd "$1" || exit
for _ in $(seq 300); do
    kill -s KILL $(cat "$2/cgroup.procs")
    echo "$4" >"$2/$3"
    [ -p alive ] && grep -qv '[0-9]' exit || exit
    sleep 0.2
done
"""


class Freezer:
    def __init__(self, cgroup: Cgroup) -> None:
        if is_version_2():
            self._folder = ROOT / cgroup.name
            self._file, self._frozen, self._thawed = "cgroup.freeze", "1", "0"
            self._status_file, self._frozen_status = "cgroup.events", "frozen 1"
        else:
            self._folder = _VERSION_1_ROOT / cgroup.name
            self._file, self._frozen, self._thawed = "freezer.state", "FROZEN", "THAWED"
            self._status_file, self._frozen_status = self._file, self._frozen

    @staticmethod
    def is_available() -> bool:
        return is_version_2() or _VERSION_1_ROOT.is_dir()

    @contextlib.asynccontextmanager
    async def guard(self, folder: Path) -> AsyncIterator[None]:
        """Kill the sandbox if the worker dies meanwhile, unless its folder has been renamed."""
        words = folder, self._folder, self._file, self._thawed
        process = subprocess.Popen(  # noqa: ASYNC220
            ["/bin/sh", "-c", _GUARD_SCRIPT, "sh", *words],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={},
            start_new_session=True,
        )
        assert process.stdin
        with process.stdin:
            try:
                yield
            finally:
                process.kill()
                if process.returncode is None:
                    await commands.wait_for_exit(process)

    async def freeze(self) -> None:
        while self._frozen_status not in (self._folder / self._status_file).read_text():
            (self._folder / self._file).write_text(self._frozen)
            await asyncio.sleep(_POLL_SECONDS)

    def thaw(self) -> None:
        with contextlib.suppress(OSError):
            (self._folder / self._file).write_text(self._thawed)
