"""Keeps a run from writing gigabytes, which stall the disk and fail unrelated tests."""

import contextlib
import functools
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from rewarm_worker.drivers.gvisor import builds

_BULKY_BYTES = 2**16


@functools.cache
def _shared_copy(runsc):
    """Return a worker's folder that has only its copy of runsc. It lasts until the process ends."""
    folder = tempfile.TemporaryDirectory(prefix="rewarm-runsc-")
    builds.BuildCopies(Path(folder.name)).keep(builds.probe(Path(runsc)))
    return folder


def link_runsc(runsc, worker_dir):
    """Give a worker's folder its copy of runsc as a hard link, unless it is on another disk."""
    worker_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (
        source := Path(_shared_copy(runsc).name, "runsc")
    ).stat().st_dev == worker_dir.stat().st_dev:
        shutil.copytree(source, worker_dir / "runsc", copy_function=os.link)


class BulkyFileRemover:
    """A pytest plugin that deletes a passed test's large files, mostly before they reach the disk.

    Folders and small records stay, since leftovers.py finds the run's launches by them.
    """

    def __init__(self):
        self._failed = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if report.failed:
            self._failed.add(item.nodeid)
        folder = (getattr(item, "funcargs", None) or {}).get("tmp_path")
        if folder and call.when == "teardown" and item.nodeid not in self._failed:
            _remove_bulky_files(folder)
        return report


def _remove_bulky_files(folder):
    # A mount that the test has left could lead to files that are not its own.
    if str(folder) in Path("/proc/self/mountinfo").read_text():
        return
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names if name != "record.json"):
            with contextlib.suppress(OSError):
                if path.lstat().st_size > _BULKY_BYTES:
                    path.unlink()
