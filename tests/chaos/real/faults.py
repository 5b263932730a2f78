"""Faults of a worker. Each strikes in mid-checkpoint, and most have another fault inside them."""

import asyncio
import signal
import time

from tests.chaos import faults, losses
from tests.chaos.real.hosts import SHARING


async def freeze_worker(run):
    await absence(run, signal.SIGSTOP, _break_control_plane)


async def kill_worker(run):
    await absence(run, signal.SIGKILL, _break_control_plane)


async def restart_worker(run):
    """It is back within its lease."""
    worker, name = run.workers[run.chance.choice(SHARING)], run.new_name("cut")
    survivors = await _strike(run, worker, signal.SIGKILL, name)
    await _bring_back(run, worker, signal.SIGKILL, survivors)
    await run.sandboxes.stop(name)


async def flush_without_worker(run):
    async def flush(_):
        (master,) = run.stage.store.masters()
        _lose(run, master.client.flushall, since=0)

    await absence(run, run.chance.choice([signal.SIGSTOP, signal.SIGKILL]), flush)


async def rewind_without_worker(run):
    """The copy has a snapshot that is then deleted, and lacks all that the absence brings."""
    doomed = run.new_name("doomed")
    await _saved(run, doomed, run.chance.choice(SHARING))
    since, restore = time.monotonic(), losses.back_up(run.stage.store)
    await run.calls.granted("delete_snapshot", snapshot_id=f"of-{doomed}")
    await run.sandboxes.stop(doomed)

    async def rewind(_):
        _lose(run, restore, since)

    await absence(run, run.chance.choice([signal.SIGSTOP, signal.SIGKILL]), rewind)


KEEPING = [freeze_worker, kill_worker, restart_worker]
LOSING = [flush_without_worker, rewind_without_worker]


async def absence(run, number, meanwhile=None):
    """A worker is away until it is purged, while its sandboxes' ids are stopped or taken over."""
    worker, sandboxes = run.workers[run.chance.choice(SHARING)], run.sandboxes
    names = [run.new_name(each) for each in ("moved", "reused", "stopped", "kept", "cut")]
    moved, reused, stopped, kept, cut = names
    await asyncio.gather(
        _saved(run, moved, worker.id),
        *(sandboxes.insist(each, worker_id=worker.id) for each in (reused, stopped, kept)),
    )
    survivors = {kept: await sandboxes.mark(kept)} | await _strike(run, worker, number, cut)

    await asyncio.gather(
        sandboxes.stop(stopped),
        run.calls.until(lambda it: it.outcome == "NOT_FOUND", "get_worker", worker_id=worker.id),
    )
    await sandboxes.stop(reused)
    await asyncio.gather(sandboxes.insist(moved, f"of-{moved}"), sandboxes.insist(reused))
    survivors |= {each: await sandboxes.mark(each) for each in (moved, reused)}
    if meanwhile:
        await meanwhile(run)

    await _bring_back(run, worker, number, survivors)
    await asyncio.gather(*map(sandboxes.stop, names))


async def _saved(run, name, worker_id):
    """Starts a sandbox, and takes the snapshot "of-NAME" of it."""
    await run.sandboxes.insist(name, worker_id=worker_id)
    await run.calls.until(
        lambda it: it.outcome in ("OK", "ALREADY_EXISTS"),
        "checkpoint_sandbox",
        sandbox_id=name,
        snapshot_id=f"of-{name}",
        leave_running=True,
    )


async def _strike(run, worker, number, name):
    """Sends the signal while a new sandbox's memory is being saved, or uploaded.

    Gives the sandbox as a survivor, if its checkpoint was to leave it running.
    """
    leave_running, is_late = (run.chance.random() < 0.5 for _ in range(2))
    launch_id = (await run.sandboxes.insist(name, worker_id=worker.id))["launch_id"]
    checkpoint = run.spawn(run.sandboxes.checkpoint(name, f"of-{name}", leave_running))

    def is_due():
        if is_late:
            return run.hosts.is_uploading(f"of-{name}")
        return run.hosts.is_saving(worker, launch_id)

    def watch():
        while not (is_due() or checkpoint.done()):
            time.sleep(0.001)
        worker.send(number)

    # On a thread, since an upload is over in a few turns of the event loop.
    await asyncio.to_thread(watch)
    run.history.note("struck", worker_id=worker.id, signal=number.name, snapshot_id=f"of-{name}")
    return {name: None} if leave_running else {}


async def _bring_back(run, worker, number, survivors):
    """`survivors` has the sandboxes that must then run, each with a mark that it must have."""
    if number == signal.SIGSTOP:
        worker.send(signal.SIGCONT)
    else:
        await asyncio.to_thread(worker.restart)
    await run.calm()
    for name, mark in survivors.items():
        await run.note_survivor(name, mark)


async def _break_control_plane(run):
    await run.inflict(run.chance.choice(faults.REPLICATED))


def _lose(run, forget, since):
    """`since` is the time from which writes are lost."""
    start = time.monotonic()
    forget()
    run.history.note("loss", start, since=since, stored=run.hosts.stored())
