"""Faults that lose writes, each timed so that what was lost matters."""

import asyncio
import contextlib
import time

from tests.chaos.fleet import BUSY, CAPACITY, IDLE, LEASE
from tests.chaos.waiting import within

# Longer than the checker allows, so that it has something to judge.
_WATCH_SECONDS = LEASE
_DUMP = """
local all = {}
for _, key in ipairs(redis.call('KEYS', '*')) do all[#all + 1] = {key, redis.call('DUMP', key)} end
return all
"""


async def flush(run):
    (master,) = run.stage.store.masters()
    await _lose(run, master.client.flushall)


async def rewind(run):
    """As after a failover to a replica that was behind."""
    restore = back_up(run.stage.store)
    await run.progress()
    await _lose(run, restore)


ALL = [flush, rewind]


def back_up(store):
    """Copies all of Redis, and gives a function that puts the copy back."""
    (master,) = store.masters()
    restore = master.client.pipeline(transaction=True).flushall()
    for key, value in master.client.eval(_DUMP, 0):
        restore.restore(key, 0, value)
    return restore.execute


async def _lose(run, forget):
    """Reservations are lost before their launches, and so the store grants them again."""
    tag = f"loss{len(run.history.named('loss'))}"
    twins = [f"{tag}-twin{n}" for n in range(2)]
    # Only a report that comes after the loss can tell the store of these.
    markers = {each: f"{tag}-{each}" for each in run.workers}
    first, second = (run.workers[each] for each in run.chance.sample(BUSY, 2))
    crowded = run.workers[IDLE[0]]
    for worker in run.workers.values():
        worker.launch(markers[worker.id], {})
    async with asyncio.timeout(60):
        await asyncio.gather(*(each.registration.delivered() for each in run.workers.values()))
    earlier = [await _reserve(run, name, first, {}) for name in twins]
    await _reserve(run, f"{tag}-big0", crowded, CAPACITY)

    start = time.monotonic()
    forget()
    run.history.note("loss", start, markers=markers)

    await asyncio.gather(
        _duplicate(run, twins[0], earlier[0], second, [first, second]),
        _duplicate(run, twins[1], earlier[1], second, [second, first]),
        _crowd(run, tag, crowded),
        *(_watch_return(run, *each) for each in markers.items()),
    )
    for worker_id, marker in markers.items():
        run.workers[worker_id].stop(marker)
    for name in (*twins, f"{tag}-big0", f"{tag}-big1"):
        for worker in run.workers.values():
            worker.stop(name)
        await run.calls.settled("release", sandbox_id=name)


async def _reserve(run, name, worker, resources):
    asked = {"sandbox_id": name, "worker_id": worker.id, "resources": resources}
    return (await run.calls.granted("reserve", **asked)).answer


async def _duplicate(run, name, earlier, reserved_on, launchers):
    later = await _reserve(run, name, reserved_on, {})
    for worker in launchers:
        worker.launch(name, {}, later if worker is reserved_on else earlier)
        await asyncio.sleep(0.01)
    await within(_WATCH_SECONDS, lambda: not all(name in each.running for each in launchers))


async def _crowd(run, tag, worker):
    await _reserve(run, f"{tag}-big1", worker, CAPACITY)
    for number in range(2):
        worker.launch(f"{tag}-big{number}", CAPACITY)


async def _watch_return(run, worker_id, marker):
    """Only reads, until each replica shows the worker with what it runs."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_WATCH_SECONDS):
            for replica in range(len(run.stage.servers)):
                while True:
                    seen = await run.calls.once("get_worker", replica, worker_id=worker_id)
                    if marker in str(seen.answer) and "WORKER_STATE_READY" in str(seen.answer):
                        break
                    await asyncio.sleep(0.2)
