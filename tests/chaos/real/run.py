"""The act with real gVisor workers. It needs root."""

import asyncio
import itertools
import time

from tests.chaos import stages
from tests.chaos.act import Act
from tests.chaos.real import checker, faults
from tests.chaos.real.hosts import TERMS, Hosts
from tests.chaos.real.load import Load
from tests.chaos.real.sandboxes import Sandboxes
from tests.chaos.waiting import within

# For the leader to end what must end, and for workers to delete what must go.
SETTLE_SECONDS = 30


async def on_redis(folder, rootfs, seed, seconds, planted=()):
    async with (
        stages.replicated(folder, planted, TERMS) as stage,
        Hosts(folder / "hosts", stage.servers, rootfs).running() as hosts,
    ):
        return await Run(stage, hosts, seed, seconds, faults.KEEPING, faults.LOSING).play(folder)


class Run(Act):
    # The server gives a frozen worker 3 s to answer.
    call_seconds = 6
    writes, enough_writes = ("create_sandbox", "stop_sandbox"), 1

    def __init__(self, stage, hosts, seed, seconds, keeping, losing=(), patience=SETTLE_SECONDS):
        super().__init__(stage, seed, seconds, keeping, losing)
        self.hosts, self.workers = hosts, hosts.workers
        self.sandboxes = Sandboxes(self.calls, self.history, hosts.rootfs)
        self._load = Load(self.calls, self.sandboxes, seed)
        self._patience, self._numbers = patience, itertools.count()
        self._tasks = asyncio.TaskGroup()
        self.spawn = self._tasks.create_task
        self.history.note("plan", faults=self.planned)

    def new_name(self, role):
        return f"{role}{next(self._numbers)}"

    async def play(self, folder):
        try:
            await self._await_fleet()
            async with self._tasks:
                tasks = self.spawn(self._load.run()), self.spawn(self._watch_hosts())
                await self.rounds()
                for task in tasks:
                    task.cancel()
        finally:
            await self.calls.close()
            self.history.save(folder / "history.jsonl")
        return self.history

    async def calm(self):
        """With every worker back, waits for the launches that must end, and notes what is left."""
        await self._await_fleet()
        start = time.monotonic()
        await within(self._patience, lambda: not checker.overdue(self.history, start, self._poll()))
        self.history.note("calm", start, launches=self._poll())
        await self.calls.granted("list_events", kind="EVENT_KIND_SANDBOX_SUPERSEDED")

    async def note_survivor(self, sandbox_id, mark):
        """Notes the marks of a sandbox that must run, and have this one unless it is None."""
        deadline = time.monotonic() + self._patience
        # It may still be paused for a checkpoint.
        while (marks := await self.sandboxes.marks(sandbox_id)) is None:
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(0.2)
        self.history.note("survivor", sandbox_id=sandbox_id, mark=mark, marks=marks)

    async def audit(self):
        """Restores each snapshot on each of its candidates, and notes the files that are left."""
        async with self._load.paused():
            await self.calm()
            # A stop that was lost with the store is repeated, as its user would.
            await asyncio.gather(*map(self.sandboxes.stop, set(self._poll().values())))
            if self.history.named("loss"):
                await self.calls.granted("reindex_snapshots", within=60)
            catalogued = await self.note_catalogue()
            for snapshot_id in catalogued:
                await self._restore_everywhere(snapshot_id)
            await within(self._patience, lambda: set(self.hosts.stored()) <= set(catalogued))
            # Listed anew, since a checkpoint that was cut off can be catalogued late.
            stored, catalogued = self.hosts.stored(), await self.note_catalogue()
            self.history.note("files", stored=stored, catalogued=catalogued)
            # One stays, to be restored again after the next faults.
            for snapshot_id in self.chance.sample(catalogued, len(catalogued))[1:]:
                await self.calls.granted("delete_snapshot", snapshot_id=snapshot_id)

    async def _restore_everywhere(self, snapshot_id):
        lost = await self._last_lost()
        await self._await_fleet()
        found = await self.calls.settled("find_restore_candidates", snapshot_id=snapshot_id)
        if found.answer is None:
            return
        workers = [each["worker_id"] for each in found.answer.get("candidates", ())]
        trials = await asyncio.gather(*(self._restore(snapshot_id, each) for each in workers))
        # On a busy machine a worker can miss its short lease, and is then rightly refused.
        if lost == await self._last_lost():
            self.history.note("restores", found.start, snapshot_id=snapshot_id, trials=trials)
        else:
            await self._restore_everywhere(snapshot_id)

    async def _last_lost(self):
        call = await self.calls.granted("list_events", kind="EVENT_KIND_WORKER_LOST", page_size=1)
        return call.answer.get("events")

    async def _restore(self, snapshot_id, worker_id):
        name = self.new_name("trial")
        call = await self.sandboxes.create(name, snapshot_id, worker_id=worker_id)
        marks = await self.sandboxes.marks(name) if call.answer else None
        await self.sandboxes.stop(name)
        return {"worker_id": worker_id, "error": call.message, "marks": marks}

    async def _await_fleet(self):
        def is_whole(call):
            states = [each["state"] for each in (call.answer or {}).pop("workers", ())]
            return states == ["WORKER_STATE_READY"] * len(self.workers)

        for replica in range(len(self.stage.servers)):
            await self.calls.until(is_whole, "list_workers", replica)

    def _poll(self):
        start, launches = time.monotonic(), self.hosts.launches()
        self.history.note("processes", start, launches=launches)
        return launches

    async def _watch_hosts(self):
        while True:
            self._poll()
            await asyncio.sleep(0.2)
