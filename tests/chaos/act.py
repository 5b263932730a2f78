"""The base of every act: a deployment, a history, and rounds of faults in a seeded order."""

import random
import time

from tests.chaos.calls import Calls
from tests.chaos.history import History
from tests.chaos.waiting import until


class Act:
    """Runs whole rounds, at least one, until the time is up. A subclass implements `audit`."""

    call_seconds = 2
    # The load is making progress once this many of these calls have succeeded.
    writes, min_writes = ("reserve", "create_snapshot"), 10

    def __init__(self, deployment, seed, seconds, lossless, lossy=()):
        self.deployment, self.history, self.rng = deployment, History(), random.Random(seed)
        self.extra_fault_seconds = min(6, seconds / 30)
        self.calls = Calls(deployment.servers, self.history, random.Random(seed), self.call_seconds)
        self.workers = {}
        self._seed, self._seconds = seed, seconds
        self._lossless, self._lossy = lossless, lossy

    @property
    def planned(self):
        return [fault.__name__ for fault in (*self._lossless, *self._lossy)]

    async def wait_for_progress(self, since=None, writes=None):
        first = len(self.history) if since is None else since
        wanted = writes or self.min_writes
        await until(
            "writes succeed",
            lambda: len(History(self.history[first:]).succeeded(*self.writes)) >= wanted,
        )

    async def run_rounds(self):
        deadline = time.monotonic() + self._seconds
        await self.wait_for_progress(writes=3 * self.min_writes)
        while True:
            for kind in filter(None, (self._lossless, self._lossy)):
                for fault in self.rng.sample(kind, len(kind)):
                    await self.inject(fault)
                await self.audit()
            if time.monotonic() > deadline:
                return

    async def inject(self, fault):
        start = time.monotonic()
        await fault(self)
        self.history.record("fault", start, kind=fault.__name__)
        for replica in range(len(self.deployment.servers)):
            await self.calls.until_ok("release", replica, sandbox_id="nothing")
        await self.wait_for_progress()

    async def record_catalogue(self):
        """Record and return the ids of all snapshots."""
        start, snapshots, token = time.monotonic(), [], ""
        while True:
            page = await self.calls.until_ok("list_snapshots", page_size=500, page_token=token)
            snapshots += [entry["snapshot_id"] for entry in page.response.pop("snapshots", [])]
            if not (token := page.response.get("next_page_token")):
                self.history.record("catalogue", start, snapshot_ids=snapshots)
                return snapshots
