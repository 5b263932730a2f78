"""What every act has: a stage, a history, and rounds of faults in a seeded order."""

import random
import time

from tests.chaos.calls import Calls
from tests.chaos.history import History
from tests.chaos.waiting import until


class Act:
    """It plays whole rounds, one at least, until the seconds are up. A subclass adds `audit`."""

    call_seconds = 2
    # The calls whose success shows that the load is getting on, and how many of them do.
    writes, enough_writes = ("reserve", "create_snapshot"), 10

    def __init__(self, stage, seed, seconds, keeping, losing=()):
        self.stage, self.history, self.chance = stage, History(), random.Random(seed)
        self.linger = min(6, seconds / 30)
        self.calls = Calls(stage.servers, self.history, random.Random(seed), self.call_seconds)
        self.workers = {}
        self._seed, self._seconds = seed, seconds
        self._keeping, self._losing = keeping, losing

    @property
    def planned(self):
        return [each.__name__ for each in (*self._keeping, *self._losing)]

    async def progress(self, since=None, writes=None):
        mark = len(self.history) if since is None else since
        wanted = writes or self.enough_writes
        await until(
            "writes succeed", lambda: len(History(self.history[mark:]).done(*self.writes)) >= wanted
        )

    async def rounds(self):
        deadline = time.monotonic() + self._seconds
        await self.progress(writes=3 * self.enough_writes)
        while True:
            for kind in filter(None, (self._keeping, self._losing)):
                for fault in self.chance.sample(kind, len(kind)):
                    await self.inflict(fault)
                await self.audit()
            if time.monotonic() > deadline:
                return

    async def inflict(self, fault):
        start = time.monotonic()
        await fault(self)
        self.history.note("fault", start, kind=fault.__name__)
        for replica in range(len(self.stage.servers)):
            await self.calls.granted("release", replica, sandbox_id="nothing")
        await self.progress()

    async def note_catalogue(self):
        """Notes the ids of all snapshots, and gives them."""
        start, snapshots, token = time.monotonic(), [], ""
        while True:
            page = await self.calls.granted("list_snapshots", page_size=500, page_token=token)
            snapshots += [each["snapshot_id"] for each in page.answer.pop("snapshots", [])]
            if not (token := page.answer.get("next_page_token")):
                self.history.note("catalogue", start, snapshot_ids=snapshots)
                return snapshots
