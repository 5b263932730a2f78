"""Users who create, checkpoint, restore and stop sandboxes. No id is used for two lives."""

import asyncio
import contextlib
import itertools
import random

_USERS, _KEPT_SNAPSHOTS = 3, 3


class Load:
    def __init__(self, calls, sandboxes, seed):
        self._calls, self._sandboxes, self._seed = calls, sandboxes, seed
        self._turns = [asyncio.Lock() for _ in range(_USERS)]
        self._snapshots = []

    async def run(self):
        async with asyncio.TaskGroup() as group:
            for user in range(_USERS):
                group.create_task(self._use(user))
            while True:
                # Quick calls, by which a broken replica is noticed.
                group.create_task(self._calls.once("get_sandbox", within=2, sandbox_id="nothing"))
                await asyncio.sleep(0.2)

    @contextlib.asynccontextmanager
    async def paused(self):
        """Each user first finishes with its sandbox."""
        async with contextlib.AsyncExitStack() as stack:
            await asyncio.gather(*map(stack.enter_async_context, self._turns))
            yield

    async def _use(self, user):
        for turn in itertools.count():
            chance, name = random.Random(f"{self._seed}/{user}/{turn}"), f"n{user}-{turn}"
            async with self._turns[user]:
                await self._live(name, chance)
                await self._sandboxes.stop(name)
                while len(self._snapshots) > _KEPT_SNAPSHOTS:
                    await self._calls.settled("delete_snapshot", snapshot_id=self._snapshots.pop(0))
            await asyncio.sleep(chance.uniform(0.5, 1.5))

    async def _live(self, name, chance):
        origin = chance.choice(["", *self._snapshots[-1:]])
        request = self._sandboxes.request(name, origin)
        deadline = chance.uniform(0.002, 0.02) if chance.random() < 0.2 else None
        if not (await self._calls.once("create_sandbox", within=deadline, **request)).answer:
            return
        await asyncio.sleep(chance.uniform(0, 1))
        snapshot_id, leave_running = f"of-{name}", chance.random() < 0.5
        # A failed checkpoint is taken again under the same id.
        for _ in range(2):
            if (await self._sandboxes.checkpoint(name, snapshot_id, leave_running)).answer:
                self._snapshots.append(snapshot_id)
                if not leave_running:
                    await self._calls.once(
                        "create_sandbox", **self._sandboxes.request(name, snapshot_id)
                    )
                break
        await asyncio.sleep(chance.uniform(0, 1))
