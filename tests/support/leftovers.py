"""A pytest plugin that fails a run which leaves a process, mount, cgroup, link or nft table behind.

Others may use the machine meanwhile, so only what is this run's counts, and nothing is removed:

- A process carries the run's mark.
- A mount, cgroup, network namespace or link names the run's temporary folder, or one of the
  launches that are recorded there.
- The worker's nft table is new, and one of those launches had a network on the machine's own.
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

# The log of a process that holds a test's own network namespace has this name.
OWN_NETWORK = "network-namespace"
# The mark is a limit that Linux no longer applies. Unlike the env or the parent, it stays with a
# process that runsc or podman has started.
_RLIMIT_LOCKS = 10
_LAUNCH_ID = re.compile("[0-9a-f]{16}")
_TABLE = "table inet rewarm"
# For what has been killed, and has yet to go.
_GRACE_SECONDS = 5


class Leftovers:
    def __init__(self):
        self._mark = 2**40 + secrets.randbits(40)
        resource.setrlimit(_RLIMIT_LOCKS, (self._mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))
        self._had_table = _has_table()
        self._found = []

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session):
        """Last, when every fixture is torn down and xdist has ended its processes."""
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
            *(f"mount {each}" for each in Path("/proc/self/mountinfo").read_text().splitlines()),
            *(f"cgroup {each}" for each in cgroups()),
            *(f"link {each}" for each in _output("ip", "-oneline", "link").splitlines()),
        ]
        found = [
            line
            for line in lines
            if f"{folder}/" in line or not launches.keys().isdisjoint(_LAUNCH_ID.findall(line))
        ]
        is_new = not self._had_table and _has_table()
        if is_new and any(_used_the_machines_network(each, folder) for each in launches.values()):
            found.append(f"nft {_TABLE}")
        return [*self._processes(), *found]

    def _processes(self):
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_marked = process.rlimit(_RLIMIT_LOCKS)[0] == self._mark
                if is_marked and process.pid != os.getpid() and process.status() != "zombie":
                    yield f"process {process.pid} {' '.join(process.cmdline())}"


def cgroups():
    """Those of any worker's sandboxes, each after the ones within it."""
    root = Path("/sys/fs/cgroup")
    # Version 1 has a hierarchy for each controller.
    hierarchies = [each for each in root.glob("*") if os.path.ismount(each)]
    tops = [top for each in (root, *hierarchies) for top in each.glob("rewarm-*")]
    return [Path(path) for top in tops for path, _, _ in os.walk(top, topdown=False)]


def _launches(folder):
    """The folders of the run's sandboxes, by launch id."""
    found = {}
    for parent, names, _ in os.walk(folder):
        if Path(parent).name in ("sandboxes", "trial"):
            found |= {name: Path(parent, name) for name in names if _LAUNCH_ID.fullmatch(name)}
    return found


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
