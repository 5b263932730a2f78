"""Faults that lose writes. Each is timed so that the lost writes matter."""

import asyncio
import contextlib
import time

from tests.chaos.fleet import BUSY, CAPACITY, IDLE, LEASE
from tests.chaos.waiting import within

# Longer than the checker allows, so that a slow recovery shows in the history.
_WATCH_SECONDS = LEASE
_DUMP = """
local all = {}
for _, key in ipairs(redis.call('KEYS', '*')) do all[#all + 1] = {key, redis.call('DUMP', key)} end
return all
"""


async def flush(run):
    (master,) = run.deployment.store.masters()
    await _lose(run, master.client.flushall)


async def rewind(run):
    """Roll Redis back, as a failover to a lagging replica would."""
    restore = back_up(run.deployment.store)
    await run.wait_for_progress()
    await _lose(run, restore)


ALL = [flush, rewind]


def back_up(store):
    """Copy all of Redis, and return a function that restores the copy."""
    (master,) = store.masters()
    restore = master.client.pipeline(transaction=True).flushall()
    for key, value in master.client.eval(_DUMP, 0):
        restore.restore(key, 0, value)
    return restore.execute


async def _lose(run, lose_writes):
    """Lose reservations before their launches, so that the store grants them again."""
    tag = f"loss{len(run.history.named('loss'))}"
    twins = [f"{tag}-twin{n}" for n in range(2)]
    # The store can learn of these only from a report that arrives after the loss.
    markers = {worker_id: f"{tag}-{worker_id}" for worker_id in run.workers}
    first, second = (run.workers[worker_id] for worker_id in run.rng.sample(BUSY, 2))
    overbooked = run.workers[IDLE[0]]
    for worker in run.workers.values():
        worker.launch(markers[worker.id], {})
    async with asyncio.timeout(60):
        await asyncio.gather(*(worker.registration.delivered() for worker in run.workers.values()))
    earlier = [await _reserve(run, name, first, {}) for name in twins]
    await _reserve(run, f"{tag}-big0", overbooked, CAPACITY)

    start = time.monotonic()
    lose_writes()
    run.history.record("loss", start, markers=markers)

    await asyncio.gather(
        _duplicate(run, twins[0], earlier[0], second, [first, second]),
        _duplicate(run, twins[1], earlier[1], second, [second, first]),
        _overbook(run, tag, overbooked),
        *(_watch_recovery(run, *pair) for pair in markers.items()),
    )
    for worker_id, marker in markers.items():
        run.workers[worker_id].stop(marker)
    for name in (*twins, f"{tag}-big0", f"{tag}-big1"):
        for worker in run.workers.values():
            worker.stop(name)
        await run.calls.until_definite("release", sandbox_id=name)


async def _reserve(run, name, worker, resources):
    request = {"sandbox_id": name, "worker_id": worker.id, "resources": resources}
    return (await run.calls.until_ok("reserve", **request)).response


async def _duplicate(run, name, earlier, reserved_on, launchers):
    later = await _reserve(run, name, reserved_on, {})
    for worker in launchers:
        worker.launch(name, {}, later if worker is reserved_on else earlier)
        await asyncio.sleep(0.01)
    await within(_WATCH_SECONDS, lambda: not all(name in worker.running for worker in launchers))


async def _overbook(run, tag, worker):
    await _reserve(run, f"{tag}-big1", worker, CAPACITY)
    for number in range(2):
        worker.launch(f"{tag}-big{number}", CAPACITY)


async def _watch_recovery(run, worker_id, marker):
    """Poll until every replica shows the worker as ready, with its marker sandbox."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_WATCH_SECONDS):
            for replica in range(len(run.deployment.servers)):
                while True:
                    call = await run.calls.once("get_worker", replica, worker_id=worker_id)
                    if marker in str(call.response) and "WORKER_STATE_READY" in str(call.response):
                        break
                    await asyncio.sleep(0.2)
