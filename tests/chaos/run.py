"""One act: the workers and the load on a stage, with rounds of faults in a seeded order."""

import asyncio
import random
import time

import httpx

from tests.chaos import faults, fleet, losses, stages
from tests.chaos.calls import Calls
from tests.chaos.history import History
from tests.chaos.load import Load
from tests.chaos.waiting import until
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


class Run:
    def __init__(self, stage, seed, seconds, keeping, losing=(), patience=REVOCATION_SECONDS):
        """It plays whole rounds, one at least, until the seconds are up."""
        self.stage, self.history, self.chance = stage, History(), random.Random(seed)
        self.linger = min(6, seconds / 30)
        self.calls = Calls(stage.servers, self.history, random.Random(seed))
        self.workers = {}
        self._seed, self._seconds, self._patience = seed, seconds, patience
        self._keeping, self._losing = keeping, losing
        self._http = httpx.AsyncClient(
            base_url=stage.thunder.url,
            limits=httpx.Limits(max_keepalive_connections=0),
            **PLAIN_HTTP,
        )
        self.history.note(
            "plan",
            replicas=len(stage.servers),
            heartbeat_interval=fleet.LEASE / 3,
            faults=[each.__name__ for each in (*keeping, *losing)],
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
                await self._rounds()
                for task in tasks:
                    task.cancel()
        finally:
            await self.calls.close()
            self.history.save(folder / "history.jsonl")
        return self.history

    async def progress(self, since=None, writes=10):
        mark = len(self.history) if since is None else since
        names = "reserve", "create_snapshot"
        await until(
            "writes succeed", lambda: len(History(self.history[mark:]).done(*names)) >= writes
        )

    async def _rounds(self):
        deadline = time.monotonic() + self._seconds
        await self.progress(writes=30)
        while True:
            for kind in filter(None, (self._keeping, self._losing)):
                for fault in self.chance.sample(kind, len(kind)):
                    await self._inflict(fault)
                await self._audit()
            if time.monotonic() > deadline:
                return

    async def _inflict(self, fault):
        start = time.monotonic()
        await fault(self)
        self.history.note("fault", start, kind=fault.__name__)
        for replica in range(len(self.stage.servers)):
            await self.calls.granted("release", replica, sandbox_id="nothing")
        await self.progress()

    async def _audit(self):
        """Notes each snapshot, and Thunder's clients once those of ended sandboxes have gone."""
        start, snapshots, token = time.monotonic(), [], ""
        while True:
            page = await self.calls.granted("list_snapshots", page_size=500, page_token=token)
            snapshots += [each["snapshot_id"] for each in page.answer.pop("snapshots", [])]
            if not (token := page.answer.get("next_page_token")):
                break
        self.history.note("catalogue", start, snapshot_ids=snapshots)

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
