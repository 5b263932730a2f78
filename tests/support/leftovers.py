"""A pytest plugin that fails a run which leaves a process, mount, cgroup, link or nft table behind.

Others may be using the machine, so nothing is removed, and only this run's leftovers count:

- A process that has the run's mark.
- A mount, cgroup, network namespace or link that names the run's temporary folder, or a launch
  that is recorded there.
- The worker's nft table, if it is new and one of those launches used the machine's own network.
"""

import contextlib
import json
import os
import re
import resource
import secrets
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from rewarm_worker.system import original_id

# The name of the log of a process that keeps a test's network namespace open.
OWN_NETWORK = "network-namespace"
# The mark is an rlimit that Linux ignores. Unlike the environment or the parent's pid, it survives
# in a process that runsc or podman starts.
_RLIMIT_LOCKS = 10
_LAUNCH_ID = re.compile("[0-9a-f]{16}")
_TABLE = "table inet rewarm"
# Time for killed processes to exit.
_GRACE_SECONDS = 5


class Leftovers:
    def __init__(self):
        self._mark = 2**40 + secrets.randbits(40)
        resource.setrlimit(_RLIMIT_LOCKS, (self._mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))
        self._had_table = _has_table()
        self._found = []

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session):
        """Search for leftovers, after all fixtures and xdist's processes have ended."""
        folder = session.config._tmp_path_factory.getbasetemp()
        launches, deadline = _launches(folder), time.monotonic() + _GRACE_SECONDS
        while (found := self._find(folder, launches)) and time.monotonic() < deadline:
            time.sleep(0.2)
        self._found = found
        if found:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self._found:
            terminalreporter.section("FAILED: the run has left these behind", red=True)
            terminalreporter.line("\n".join(self._found))

    def _find(self, folder, launches):
        lines = [
            *(f"mount {line}" for line in Path("/proc/self/mountinfo").read_text().splitlines()),
            *(f"cgroup {path}" for path in cgroups()),
            *(f"link {line}" for line in _output("ip", "-oneline", "link").splitlines()),
        ]
        found = [
            line
            for line in lines
            if f"{folder}/" in line or not launches.keys().isdisjoint(_LAUNCH_ID.findall(line))
        ]
        is_new = not self._had_table and _has_table()
        if is_new and any(_used_the_machines_network(path, folder) for path in launches.values()):
            found.append(f"nft {_TABLE}")
        return [*self._processes(), *found]

    def _processes(self):
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_marked = process.rlimit(_RLIMIT_LOCKS)[0] == self._mark
                if is_marked and process.pid != os.getpid() and process.status() != "zombie":
                    yield f"process {process.pid} {' '.join(process.cmdline())}"


def cgroups():
    """Return the cgroups of all workers' sandboxes, children before their parents."""
    root = Path("/sys/fs/cgroup")
    # Version 1 has a hierarchy for each controller.
    hierarchies = [path for path in root.glob("*") if os.path.ismount(path)]
    tops = [top for path in (root, *hierarchies) for top in path.glob("rewarm-*")]
    return [Path(path) for top in tops for path, _, _ in os.walk(top, topdown=False)]


def _launches(folder):
    """Return the folders of this run's launches, by launch id and by original id."""
    found = {}
    for parent, names, _ in os.walk(folder):
        if Path(parent).name in ("sandboxes", "standbys", "trial"):
            found |= {name: Path(parent, name) for name in names if _LAUNCH_ID.fullmatch(name)}
    return found | {original_id.read(path): path for path in found.values()}


def _used_the_machines_network(launch, folder):
    with contextlib.suppress(OSError, ValueError):
        if "address" in json.loads((launch / "record.json").read_text()):
            # A test's folder is the run's child, or under xdist its grandchild.
            test = re.match(r"(popen-gw\d+/)?[^/]+", str(launch.relative_to(folder)))[0]
            return not any((folder / test).rglob(f"{OWN_NETWORK}.out"))
    return False


def _has_table():
    return _TABLE in _output("nft", "list", "tables").splitlines()


def _output(*command):
    if not shutil.which(command[0]):
        return ""
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout
