"""The acts with simulated workers, whose load is heavy enough to race."""

import asyncio
import time

import httpx

from tests.chaos import faults, fleet, losses, stages
from tests.chaos.act import Act
from tests.chaos.load import Load
from tests.chaos.worker import Worker
from tests.support.processes import PLAIN_HTTP

# A reservation that a rewind brings back lasts 15 s, and a revocation is retried within 8 s.
REVOCATION_SECONDS = 40


async def on_redis(folder, seed, seconds, planted=()):
    async with stages.replicated(folder, planted) as stage:
        return await Run(stage, seed, seconds, faults.REPLICATED, losses.ALL).play(folder)


async def on_a_small_disk(folder, seed, seconds, planted=()):
    async with stages.embedded(folder, planted) as stage:
        return await Run(stage, seed, seconds, faults.EMBEDDED).play(folder)


class Run(Act):
    def __init__(self, stage, seed, seconds, keeping, losing=(), patience=REVOCATION_SECONDS):
        super().__init__(stage, seed, seconds, keeping, losing)
        self._patience = patience
        self._http = httpx.AsyncClient(
            base_url=stage.thunder.url,
            limits=httpx.Limits(max_keepalive_connections=0),
            **PLAIN_HTTP,
        )
        self.history.note(
            "plan",
            replicas=len(stage.servers),
            heartbeat_interval=fleet.LEASE / 3,
            faults=self.planned,
        )

    async def play(self, folder):
        addresses = ",".join(each.address for each in self.stage.servers)
        for request in fleet.registrations():
            worker = Worker(request, addresses, self.history, self.calls, self._http)
            self.workers[worker.id] = worker
        load = Load(self.history, self.calls, self.workers, self._seed)
        try:
            async with self._http, asyncio.TaskGroup() as group:
                tasks = [group.create_task(each.run()) for each in self.workers.values()]
                await load.settle_residents()
                tasks.append(group.create_task(load.run()))
                await self.rounds()
                for task in tasks:
                    task.cancel()
        finally:
            await self.calls.close()
            self.history.save(folder / "history.jsonl")
        return self.history

    async def audit(self):
        """Notes each snapshot, and Thunder's clients once those of ended sandboxes have gone."""
        await self.note_catalogue()
        start, over = time.monotonic(), self.history.by("sandbox_id", "over")
        redeemed = self.history.named("redeemed")
        ended = {each["display_name"] for each in redeemed if each["sandbox_id"] in over}
        while True:
            clients = (await self._http.get("/sim/state")).json()["clients"]
            live = [each["displayName"] for each in clients.values()]
            if ended.isdisjoint(live) or time.monotonic() > start + self._patience:
                break
            await asyncio.sleep(0.5)
        self.history.note("thunder", start, live=live)
