"""The act with real gVisor workers. It needs root."""

import asyncio
import itertools
import time

from tests.chaos import deployments
from tests.chaos.act import Act
from tests.chaos.real import checker, faults
from tests.chaos.real.fleet import LEASE_FLAGS, RealFleet
from tests.chaos.real.load import Load
from tests.chaos.real.sandboxes import Sandboxes
from tests.chaos.waiting import within

# Time for the leader to stop superseded launches, and for workers to delete files.
SETTLE_SECONDS = 30


async def on_redis(folder, rootfs, seed, seconds, planted=()):
    async with (
        deployments.replicated(folder, planted, LEASE_FLAGS) as deployment,
        RealFleet(folder / "hosts", deployment.servers, rootfs).running() as fleet,
    ):
        act = Run(deployment, fleet, seed, seconds, faults.LOSSLESS, faults.LOSSY)
        return await act.play(folder)


class Run(Act):
    # The server gives a frozen worker 3 s to answer.
    call_seconds = 6
    writes, min_writes = ("create_sandbox", "stop_sandbox"), 1

    def __init__(
        self, deployment, fleet, seed, seconds, lossless, lossy=(), timeout=SETTLE_SECONDS
    ):
        super().__init__(deployment, seed, seconds, lossless, lossy)
        self.fleet, self.workers = fleet, fleet.workers
        self.sandboxes = Sandboxes(self.calls, self.history, fleet.rootfs)
        self._load = Load(self.calls, self.sandboxes, seed)
        self._timeout, self._numbers = timeout, itertools.count()
        self._tasks = asyncio.TaskGroup()
        self.spawn = self._tasks.create_task
        self.history.record("plan", faults=self.planned)

    def new_name(self, role):
        return f"{role}{next(self._numbers)}"

    async def play(self, folder):
        try:
            await self._wait_for_fleet()
            async with self._tasks:
                tasks = self.spawn(self._load.run()), self.spawn(self._watch_processes())
                await self.run_rounds()
                await self._empty_stores()
                for task in tasks:
                    task.cancel()
        finally:
            await self.calls.close()
            self.history.save(folder / "history.jsonl")
        return self.history

    async def settle(self):
        """Wait for all workers, and for launches that must end. Then record those that remain."""
        await self._wait_for_fleet()
        start = time.monotonic()
        await within(self._timeout, lambda: not checker.overdue(self.history, start, self._poll()))
        self.history.record("settled", start, launches=self._poll())
        await self.calls.until_ok("list_events", kind="EVENT_KIND_SANDBOX_SUPERSEDED")

    async def record_survivor(self, sandbox_id, mark):
        """Record the marks of a sandbox that must be running, and must have `mark` if given."""
        deadline = time.monotonic() + self._timeout
        # It may still be paused for a checkpoint.
        while (marks := await self.sandboxes.marks(sandbox_id)) is None:
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(0.2)
        self.history.record("survivor", sandbox_id=sandbox_id, mark=mark, marks=marks)

    async def audit(self):
        """Restore each snapshot on each of its candidates, and record the files that remain."""
        async with self._load.paused():
            await self.settle()
            # Repeat the stops that were lost with the store, as their users would.
            await asyncio.gather(*map(self.sandboxes.stop, set(self._poll().values())))
            if self.history.named("loss"):
                await self.calls.until_ok("reindex_snapshots", seconds=60)
            catalogued = await self.record_catalogue()
            for snapshot_id in catalogued:
                await self._restore_everywhere(snapshot_id)
            await within(self._timeout, lambda: set(self.fleet.stored()) <= set(catalogued))
            # List again, because an interrupted checkpoint can be catalogued late.
            stored, catalogued = self.fleet.stored(), await self.record_catalogue()
            self.history.record("files", stored=stored, catalogued=catalogued)
            # Keep one snapshot, to restore it again after the next faults.
            for snapshot_id in self.rng.sample(catalogued, len(catalogued))[1:]:
                await self.calls.until_ok("delete_snapshot", snapshot_id=snapshot_id)

    async def _empty_stores(self):
        """Delete every snapshot, and record what the snapshot stores still hold."""
        async with self._load.paused():
            for snapshot_id in await self.record_catalogue():
                await self.calls.until_ok("delete_snapshot", snapshot_id=snapshot_id)

            def remaining():
                return self.fleet.stored() + self.fleet.shared_files()

            await within(self._timeout, lambda: not remaining())
            self.history.record("files", stored=remaining(), catalogued=[])

    async def _restore_everywhere(self, snapshot_id):
        lost = await self._last_lost()
        await self._wait_for_fleet()
        query = await self.calls.until_definite("find_restore_candidates", snapshot_id=snapshot_id)
        if query.response is None:
            return
        workers = [candidate["worker_id"] for candidate in query.response.get("candidates", ())]
        results = await asyncio.gather(*(self._restore(snapshot_id, worker) for worker in workers))
        # On a busy machine a worker can miss its short lease and be refused. If so, try again.
        if lost == await self._last_lost():
            self.history.record("restores", query.start, snapshot_id=snapshot_id, results=results)
        else:
            await self._restore_everywhere(snapshot_id)

    async def _last_lost(self):
        call = await self.calls.until_ok("list_events", kind="EVENT_KIND_WORKER_LOST", page_size=1)
        return call.response.get("events")

    async def _restore(self, snapshot_id, worker_id):
        name = self.new_name("audit")
        call = await self.sandboxes.create(name, snapshot_id, worker_id=worker_id)
        marks = await self.sandboxes.marks(name) if call.response else None
        await self.sandboxes.stop(name)
        return {"worker_id": worker_id, "error": call.message, "marks": marks}

    async def _wait_for_fleet(self):
        def is_ready(call):
            states = [worker["state"] for worker in (call.response or {}).pop("workers", ())]
            return states == ["WORKER_STATE_READY"] * len(self.workers)

        for replica in range(len(self.deployment.servers)):
            await self.calls.until(is_ready, "list_workers", replica)

    def _poll(self):
        start, launches = time.monotonic(), self.fleet.launches()
        self.history.record("processes", start, launches=launches)
        return launches

    async def _watch_processes(self):
        while True:
            self._poll()
            await asyncio.sleep(0.2)
