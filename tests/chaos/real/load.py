"""Users who create, checkpoint, restore and stop sandboxes. No id is reused."""

import asyncio
import contextlib
import itertools
import random

_USERS, _KEPT_SNAPSHOTS = 3, 3


class Load:
    def __init__(self, calls, sandboxes, seed):
        self._calls, self._sandboxes, self._seed = calls, sandboxes, seed
        self._locks = [asyncio.Lock() for _ in range(_USERS)]
        self._snapshots = []

    async def run(self):
        async with asyncio.TaskGroup() as group:
            for user in range(_USERS):
                group.create_task(self._run_user(user))
            while True:
                # These quick calls reveal a broken replica early.
                group.create_task(self._calls.once("get_sandbox", seconds=2, sandbox_id="nothing"))
                await asyncio.sleep(0.2)

    @contextlib.asynccontextmanager
    async def paused(self):
        """Pause the load, once each user has finished with its sandbox."""
        async with contextlib.AsyncExitStack() as stack:
            await asyncio.gather(*map(stack.enter_async_context, self._locks))
            yield

    async def _run_user(self, user):
        for turn in itertools.count():
            rng, name = random.Random(f"{self._seed}/{user}/{turn}"), f"n{user}-{turn}"
            async with self._locks[user]:
                await self._use_sandbox(name, rng)
                await self._sandboxes.stop(name)
                while len(self._snapshots) > _KEPT_SNAPSHOTS:
                    await self._calls.until_definite(
                        "delete_snapshot", snapshot_id=self._snapshots.pop(0)
                    )
            await asyncio.sleep(rng.uniform(0.5, 1.5))

    async def _use_sandbox(self, name, rng):
        origin = rng.choice(["", *self._snapshots[-1:]])
        request = self._sandboxes.request(name, origin)
        deadline = rng.uniform(0.002, 0.02) if rng.random() < 0.2 else None
        if not (await self._calls.once("create_sandbox", seconds=deadline, **request)).response:
            return
        await asyncio.sleep(rng.uniform(0, 1))
        snapshot_id, leave_running = f"of-{name}", rng.random() < 0.5
        # Retry a failed checkpoint under the same id.
        for _ in range(2):
            if (await self._sandboxes.checkpoint(name, snapshot_id, leave_running)).response:
                self._snapshots.append(snapshot_id)
                if not leave_running:
                    await self._calls.once(
                        "create_sandbox", **self._sandboxes.request(name, snapshot_id)
                    )
                break
        await asyncio.sleep(rng.uniform(0, 1))
