"""Faults of a worker. Each interrupts a checkpoint, and most contain a second fault."""

import asyncio
import signal
import time

from tests.chaos import faults, losses
from tests.chaos.real.fleet import SHARING


async def freeze_worker(run):
    await long_outage(run, signal.SIGSTOP, _break_control_plane)


async def kill_worker(run):
    await long_outage(run, signal.SIGKILL, _break_control_plane)


async def restart_worker(run):
    """Kill a worker, and restart it within its lease."""
    worker, name = run.workers[run.rng.choice(SHARING)], run.new_name("cut")
    survivors = await _interrupt_checkpoint(run, worker, signal.SIGKILL, name)
    await _recover(run, worker, signal.SIGKILL, survivors)
    await run.sandboxes.stop(name)


async def flush_without_worker(run):
    async def flush(_):
        (master,) = run.deployment.store.masters()
        _lose(run, master.client.flushall, since=0)

    await long_outage(run, run.rng.choice([signal.SIGSTOP, signal.SIGKILL]), flush)


async def rewind_without_worker(run):
    """Roll Redis back to before a snapshot's deletion and the worker's outage."""
    doomed = run.new_name("doomed")
    await _create_with_snapshot(run, doomed, run.rng.choice(SHARING))
    since, restore = time.monotonic(), losses.back_up(run.deployment.store)
    await run.calls.until_ok("delete_snapshot", snapshot_id=f"of-{doomed}")
    await run.sandboxes.stop(doomed)

    async def rewind(_):
        _lose(run, restore, since)

    await long_outage(run, run.rng.choice([signal.SIGSTOP, signal.SIGKILL]), rewind)


LOSSLESS = [freeze_worker, kill_worker, restart_worker]
LOSSY = [flush_without_worker, rewind_without_worker]


async def long_outage(run, signum, meanwhile=None):
    """Keep a worker down until it is purged, while its sandboxes are stopped or relaunched."""
    worker, sandboxes = run.workers[run.rng.choice(SHARING)], run.sandboxes
    names = [run.new_name(name) for name in ("moved", "reused", "stopped", "kept", "cut")]
    moved, reused, stopped, kept, cut = names
    await asyncio.gather(
        _create_with_snapshot(run, moved, worker.id),
        *(sandboxes.create_until_ok(name, worker_id=worker.id) for name in (reused, stopped, kept)),
    )
    survivors = {kept: await sandboxes.mark(kept)}
    survivors |= await _interrupt_checkpoint(run, worker, signum, cut)

    await asyncio.gather(
        sandboxes.stop(stopped),
        run.calls.until(
            lambda call: call.outcome == "NOT_FOUND", "get_worker", worker_id=worker.id
        ),
    )
    await sandboxes.stop(reused)
    await asyncio.gather(
        sandboxes.create_until_ok(moved, f"of-{moved}"), sandboxes.create_until_ok(reused)
    )
    survivors |= {name: await sandboxes.mark(name) for name in (moved, reused)}
    if meanwhile:
        await meanwhile(run)

    await _recover(run, worker, signum, survivors)
    await asyncio.gather(*map(sandboxes.stop, names))


async def _create_with_snapshot(run, name, worker_id):
    """Start a sandbox, and take its snapshot "of-NAME"."""
    await run.sandboxes.create_until_ok(name, worker_id=worker_id)
    await run.calls.until(
        lambda call: call.outcome in ("OK", "ALREADY_EXISTS"),
        "checkpoint_sandbox",
        sandbox_id=name,
        snapshot_id=f"of-{name}",
        leave_running=True,
    )


async def _interrupt_checkpoint(run, worker, signum, name):
    """Signal the worker while it saves or uploads a new sandbox's checkpoint.

    Return the sandbox as a survivor if the checkpoint was to leave it running.
    """
    leave_running, is_late = (run.rng.random() < 0.5 for _ in range(2))
    launch_id = (await run.sandboxes.create_until_ok(name, worker_id=worker.id))["launch_id"]
    checkpoint = run.spawn(run.sandboxes.checkpoint(name, f"of-{name}", leave_running))

    def is_due():
        if is_late:
            return run.fleet.is_uploading(worker)
        return run.fleet.is_saving(worker, launch_id)

    def watch():
        while not (is_due() or checkpoint.done()):
            time.sleep(0.001)
        worker.send(signum)

    # Watch on a thread, because an upload ends within a few turns of the event loop.
    await asyncio.to_thread(watch)
    run.history.record(
        "interrupted", worker_id=worker.id, signal=signum.name, snapshot_id=f"of-{name}"
    )
    return {name: None} if leave_running else {}


async def _recover(run, worker, signum, survivors):
    """Resume or restart the worker. `survivors` maps sandboxes that must run to a required mark."""
    if signum == signal.SIGSTOP:
        worker.send(signal.SIGCONT)
    else:
        await asyncio.to_thread(worker.restart)
    await run.settle()
    for name, mark in survivors.items():
        await run.record_survivor(name, mark)


async def _break_control_plane(run):
    await run.inject(run.rng.choice(faults.REPLICATED))


def _lose(run, lose_writes, since):
    """Lose the writes made after `since`, and record the loss."""
    start = time.monotonic()
    lose_writes()
    run.history.record("loss", start, since=since, stored=run.fleet.stored())
