"""Adds breakpoints to a worker that has this folder on its path, and the bugs in PLANTED.

A handover waits at a breakpoint for as long as the folder BREAKPOINTS/SANDBOX_ID.POINT exists, and
meanwhile keeps a file in it. Only that handover waits: the rest of the worker runs on.
"""

import asyncio
import contextlib
import json
import os
import re
from pathlib import Path

from rewarm.errors import Unavailable
from rewarm_worker.drivers.gvisor.checkpointer import GvisorCheckpointer
from rewarm_worker.sandboxes import handover, readiness
from rewarm_worker.sandboxes.sandbox import Sandbox
from rewarm_worker.snapshots.object_store import ObjectStore

_BREAKPOINTS = Path(os.environ["BREAKPOINTS"])
_POINTS_BY_KEY = {
    "upload": "/environment$",
    "download": "/environment$",
    "claim": r"/claims/\w+$",
    "release": r"\.released$",
    "recorded": "/suspended/",
    "deletion": r"/\.deleted/",
}


async def _wait_at(point, sandbox_id):
    folder = _BREAKPOINTS / f"{sandbox_id}.{point}"
    with contextlib.suppress(FileNotFoundError):
        (waiter := folder / str(id(asyncio.current_task()))).touch()
        try:
            while folder.exists():  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        finally:
            waiter.unlink()


def _wrap(owner, name, before=None, after=None):
    """Have an async function await these hooks, which get its first two arguments."""
    real = getattr(owner, name)

    async def wrapped(*args, **options):
        if before:
            await before(*args[:2])
        result = await real(*args, **options)
        if after:
            await after(*args[:2])
        return result

    setattr(owner, name, wrapped)


def _at_sandbox(point):
    return lambda sandbox, *_: _wait_at(point, sandbox.status.sandbox_id)


def _at_key(*points):
    async def wait(_, key):
        for point in points:
            if (owner := re.search(r"(\w+)\.handover\.", key)) and re.search(
                _POINTS_BY_KEY[point], key
            ):
                await _wait_at(point, owner[1])

    return wait


async def _at_checkpoint(checkpointer, _):
    # The sandbox of the worker's self-test has no record.
    if (record := checkpointer._handle.folder / "record.json").exists():
        await _wait_at("checkpoint", json.loads(record.read_text())["sandbox"]["sandbox_id"])


def _plant(sandbox_id, owner, name, **hooks):
    """Add hooks that affect only one sandbox, so that one run can show every bug."""

    def restrict(hook):
        async def run(sandbox, *_):
            if sandbox.status.sandbox_id == sandbox_id:
                await hook(sandbox)

        return run

    _wrap(owner, name, **{when: restrict(hook) for when, hook in hooks.items()})


async def _run_frozen(sandbox):
    """Let a paused launch count a few more times, and pause it again."""
    if not sandbox.handle.is_alive:
        return
    size = (log := sandbox.folder.path / "log").stat().st_size
    await sandbox.handle.run("resume", sandbox.launch_id)
    while log.stat().st_size < size + 80:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    await sandbox.handle.run("pause", sandbox.launch_id)


def went_back():
    """The source runs on between its checkpoint and its freeze."""
    _plant("box0", handover, "freeze", before=_run_frozen)


def runs_twice():
    """The source of a move gets a grace period."""
    _plant("box1", Sandbox, "stop", before=_run_frozen)


def lost():
    """A suspend deletes its own snapshot."""

    async def discard(sandbox):
        await sandbox.context.snapshots.discard(
            handover.parse_location(sandbox.status.handover.location)
        )

    _plant("box2", handover, "record_suspension", after=discard)


def leaked_capacity():
    """The source of a move is never ended."""

    async def refuse(sandbox):
        if sandbox.status.HasField("handover"):
            raise Unavailable("WORKER_UNREACHABLE", "planted")

    _plant("box3", Sandbox, "stop", before=refuse)


def leaked_files():
    """A launch forgets the snapshot that it has used."""

    async def forget(sandbox):
        del sandbox.folder.record.spent_locations[:]

    _plant("box4", handover, "delete_spent", before=forget)


_wrap(handover, "hand_over", before=_at_sandbox("intent"))
_wrap(GvisorCheckpointer, "save", before=_at_checkpoint)
_wrap(handover, "freeze", before=_at_sandbox("catalogued"), after=_at_sandbox("frozen"))
_wrap(readiness, "wait_ready", before=_at_sandbox("restore"))
_wrap(Sandbox, "stop", before=_at_sandbox("end"))
_wrap(ObjectStore, "upload", after=_at_key("upload"))
_wrap(ObjectStore, "download", after=_at_key("download"))
_wrap(ObjectStore, "put", after=_at_key("claim", "release", "recorded", "deletion"))
# The worker sees 64 CPUs, so that all sandboxes fit with limits that do not slow them down.
os.sched_getaffinity = lambda _: set(range(64))
for bug in filter(None, os.environ["PLANTED"].split(",")):
    globals()[bug.replace("-", "_")]()
