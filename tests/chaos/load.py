"""The mixed load. No id is used for two lives, so a late call can only touch its own."""

import asyncio
import itertools
import random

from tests.chaos.fleet import BUSY, NEEDS
from tests.support.builders import GIB

GPUS = {"gpu_count": 1, "gpu_type": "L40S", "gpu_virtualized": True}
_FATES = ["run", "raced", "raced", "enrolled", "unconfirmed", "released", "abandoned"]


class Load:
    def __init__(self, history, calls, workers, seed):
        self._history, self._calls, self._workers, self._seed = history, calls, workers, seed
        self._snapshots = []

    async def run(self):
        # Enough schedulers to fill workers, so that they compete for the last room.
        callers = [self._sandbox] * 14 + [self._snapshot] * 3 + [self._query] * 2
        async with asyncio.TaskGroup() as group:
            for number, caller in enumerate(callers):
                group.create_task(self._repeat(number, caller))

    async def settle_residents(self):
        """Sandboxes with virtual GPUs, which must keep them through the whole run."""

        async def settle(worker, name):
            await self._calls.granted(
                "reserve", sandbox_id=name, worker_id=worker.id, resources=GPUS
            )
            worker.launch(name, GPUS)
            await worker.registration.delivered()
            await worker.enroll(name)
            self._history.note("resident", sandbox_id=name)

        await asyncio.gather(*(settle(self._workers[each], f"on-{each}") for each in BUSY))

    async def _repeat(self, number, caller):
        for turn in itertools.count():
            chance = random.Random(f"{self._seed}/{number}/{turn}")
            await caller(f"n{number}-{turn}", chance)
            await asyncio.sleep(chance.uniform(0.05, 0.25))

    def _need(self, chance):
        if self._snapshots and chance.random() < 0.4:
            return {"snapshot_id": chance.choice(self._snapshots[-20:])}
        return {"runtime": chance.choice(NEEDS)}

    async def _query(self, _, chance):
        await self._calls.once("find_restore_candidates", limit=100, **self._need(chance))

    async def _snapshot(self, name, chance):
        await self._calls.settled("create_snapshot", snapshot_id=name, runtime=chance.choice(NEEDS))
        await self._calls.once("get_snapshot", snapshot_id=name)
        if chance.random() < 0.3:
            await self._calls.settled("delete_snapshot", snapshot_id=name)
            await self._calls.once("get_snapshot", snapshot_id=name)
        else:
            self._snapshots.append(name)

    async def _sandbox(self, name, chance):
        fate = chance.choice(_FATES)
        resources = {
            "cpu_millis": chance.choice([1000, 2000, 3000]),
            "memory_bytes": chance.choice([1, 3, 5]) * GIB,
        } | ({} if fate in ("run", "raced") else GPUS)
        request = self._need(chance) | {"sandbox_id": name, "resources": resources}
        request["ttl"] = {"seconds": 2 if fate == "abandoned" else 15}
        racers = (self._calls.settled("reserve", **request) for _ in range(1 + (fate == "raced")))
        granted = [each.answer for each in await asyncio.gather(*racers) if each.answer]
        if not granted:
            return
        chosen = {each["reservation"]["worker_id"]: each for each in granted}
        workers = [self._workers[each] for each in sorted(chosen)]
        if fate not in ("released", "abandoned"):
            workers = [each for each in workers if each.launch(name, resources, chosen[each.id])]
        if workers and "gpu_type" in resources:
            await workers[0].enroll(name, confirm=fate != "unconfirmed")
        await asyncio.sleep(chance.uniform(0.1, 1))
        for worker in workers:
            worker.stop(name)
        if fate != "abandoned":
            await self._calls.settled("release", sandbox_id=name)
        self._history.note("over", sandbox_id=name)
