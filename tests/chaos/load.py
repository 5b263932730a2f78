"""The mixed load. No id is reused, so a late call can affect only its own sandbox or snapshot."""

import asyncio
import itertools
import random

from tests.chaos.fleet import BUSY, NEEDS
from tests.support.builders import GIB

GPUS = {"gpu_count": 1, "gpu_type": "L40S", "gpu_virtualized": True}
_SCENARIOS = ["run", "raced", "raced", "enrolled", "unconfirmed", "released", "abandoned"]


class Load:
    def __init__(self, history, calls, workers, seed):
        self._history, self._calls, self._workers, self._seed = history, calls, workers, seed
        self._snapshots = []

    async def run(self):
        # There are enough schedulers to fill workers, so they compete for the last capacity.
        callers = [self._sandbox] * 14 + [self._snapshot] * 3 + [self._query] * 2
        async with asyncio.TaskGroup() as group:
            for number, caller in enumerate(callers):
                group.create_task(self._repeat(number, caller))

    async def start_residents(self):
        """Start sandboxes that must keep their virtual GPUs for the whole run."""

        async def start(worker, name):
            await self._calls.until_ok(
                "reserve", sandbox_id=name, worker_id=worker.id, resources=GPUS
            )
            worker.launch(name, GPUS)
            await worker.registration.delivered()
            await worker.enroll(name)
            self._history.record("resident", sandbox_id=name)

        await asyncio.gather(*(start(self._workers[busy], f"on-{busy}") for busy in BUSY))

    async def _repeat(self, number, caller):
        for turn in itertools.count():
            rng = random.Random(f"{self._seed}/{number}/{turn}")
            await caller(f"n{number}-{turn}", rng)
            await asyncio.sleep(rng.uniform(0.05, 0.25))

    def _need(self, rng):
        if self._snapshots and rng.random() < 0.4:
            return {"snapshot_id": rng.choice(self._snapshots[-20:])}
        return {"runtime": rng.choice(NEEDS)}

    async def _query(self, _, rng):
        await self._calls.once("find_restore_candidates", limit=100, **self._need(rng))

    async def _snapshot(self, name, rng):
        await self._calls.until_definite(
            "create_snapshot", snapshot_id=name, runtime=rng.choice(NEEDS)
        )
        await self._calls.once("get_snapshot", snapshot_id=name)
        if rng.random() < 0.3:
            await self._calls.until_definite("delete_snapshot", snapshot_id=name)
            await self._calls.once("get_snapshot", snapshot_id=name)
        else:
            self._snapshots.append(name)

    async def _sandbox(self, name, rng):
        scenario = rng.choice(_SCENARIOS)
        resources = {
            "cpu_millis": rng.choice([1000, 2000, 3000]),
            "memory_bytes": rng.choice([1, 3, 5]) * GIB,
        } | ({} if scenario in ("run", "raced") else GPUS)
        request = self._need(rng) | {"sandbox_id": name, "resources": resources}
        request["ttl"] = {"seconds": 2 if scenario == "abandoned" else 15}
        racers = (
            self._calls.until_definite("reserve", **request)
            for _ in range(1 + (scenario == "raced"))
        )
        responses = [call.response for call in await asyncio.gather(*racers) if call.response]
        if not responses:
            return
        chosen = {response["reservation"]["worker_id"]: response for response in responses}
        workers = [self._workers[worker_id] for worker_id in sorted(chosen)]
        if scenario not in ("released", "abandoned"):
            workers = [
                worker for worker in workers if worker.launch(name, resources, chosen[worker.id])
            ]
        if workers and "gpu_type" in resources:
            await workers[0].enroll(name, confirm=scenario != "unconfirmed")
        await asyncio.sleep(rng.uniform(0.1, 1))
        for worker in workers:
            worker.stop(name)
        if scenario != "abandoned":
            await self._calls.until_definite("release", sandbox_id=name)
        self._history.record("finished", sandbox_id=name)
