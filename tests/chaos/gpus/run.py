"""The act in which real sandboxes use virtual GPUs while Thunder fails. It needs root.

Their networks change the host's firewall, so the whole act runs in a child process, in network and
mount namespaces of its own.
"""

import asyncio
import signal
import sys
import time
from pathlib import Path

import cyclopts

from rewarm._values.times import timestamp
from tests.chaos import deployments
from tests.chaos.act import Act
from tests.chaos.gpus import checker, faults, fleet, minimums
from tests.chaos.gpus.load import Load
from tests.chaos.handovers.fleet import LEASE_FLAGS
from tests.chaos.history import History
from tests.chaos.minimums import shortfalls
from tests.chaos.waiting import TIMEOUT_SECONDS, within
from tests.support.sandboxes import LinuxNamespaces

# A worker waits for up to a minute before it tries again to enroll a sandbox.
SETTLE_SECONDS = 120


async def on_redis(folder, rootfs, seed, seconds, planted=(), *, is_short=False):
    namespaces = LinuxNamespaces(folder / "namespaces").start()
    words = folder, rootfs, seed, seconds, *planted, *["--is-short"] * is_short
    child = await asyncio.create_subprocess_exec(
        *namespaces.prefix,
        f"--wd={Path(__file__).parents[3]}",
        *(sys.executable, "-m", __name__, *map(str, words)),
    )
    try:
        assert await child.wait() == 0, "the act has failed"
    finally:
        if child.returncode is None:
            child.terminate()
            await child.wait()
        namespaces.stop()
    return History.load(folder / "history.jsonl")


async def _play(
    folder: Path, rootfs: Path, seed: int, seconds: float, *planted: str, is_short: bool = False
):
    # A signal can come from both the terminal and the parent, and must not interrupt the cleanup.
    task = asyncio.current_task()
    for signum in (signal.SIGINT, signal.SIGTERM):
        task.get_loop().add_signal_handler(signum, lambda: task.cancelling() or task.cancel())
    async with (
        deployments.replicated(folder, planted, LEASE_FLAGS, proxied=False) as deployment,
        fleet.running(folder / "hosts", deployment, rootfs) as workers,
    ):
        await Run(deployment, workers, seed, seconds, is_short).play(folder)


class Run(Act):
    call_seconds = 10
    writes, min_writes = ("create_sandbox", "resume_sandbox", "move_sandbox"), 1

    def __init__(self, deployment, fleet, seed, seconds, is_short):
        groups = (faults.SHORT,) if is_short else (faults.LOSSLESS, faults.LOSSY)
        super().__init__(deployment, seed, seconds, *groups)
        self.fleet, self.workers = fleet, fleet.workers
        self.outages = ("moment",) if is_short else ("moment", "lost", "purged")
        self._tasks, self._usage_since, self._reported = asyncio.TaskGroup(), 0, set()
        self.load = Load(self.calls, self.history, fleet.rootfs, seed, self._tasks.create_task)
        self.history.record("plan", faults=self.planned, each=1 if is_short else 5)

    async def play(self, folder):
        try:
            async with self._tasks:
                watcher = self._tasks.create_task(self._watch())
                await self.load.start(list(self.workers))
                await self.run_rounds()
                watcher.cancel()
        finally:
            await self.calls.close()
            self.history.save(folder / "history.jsonl")

    async def inject(self, fault):
        if not self.load.is_running:
            await self.load.start(list(self.workers))
        await super().inject(fault)
        if fault in faults.LOSSY:
            # Usage is lost with Redis, until the workers have confirmed their clients again.
            async with self.load.paused():
                await self._settle()
                self._usage_since = time.time()

    async def audit(self):
        """Check the sandboxes at rest. Then stop them, and check what is left, and the usage."""
        await within(TIMEOUT_SECONDS, self._has_enough_load, 1)
        await self.load.finish()
        await self._settle()
        deadline = time.monotonic() + SETTLE_SECONDS
        while (names := await self.load.list_all()) and time.monotonic() < deadline:
            await asyncio.gather(*map(self.load.stop, names), asyncio.sleep(0.2))
        await self._settle()
        await self._record_usage()

    async def wait_for_gpus(self, name):
        """Return the sandbox's client once it can use its GPUs, or None if that takes too long."""
        deadline = time.monotonic() + SETTLE_SECONDS
        while not (client_id := await self.load.use_gpus(name)):
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(0.5)
        return client_id

    def _has_enough_load(self):
        has_been_full = _count_peak_gpus(self.deployment.thunder.state()) >= fleet.CAPACITY
        return has_been_full and not shortfalls(minimums.tally_load(self.history))

    async def _settle(self):
        """Wait until the checker has nothing new to report, without any help. Record the state."""
        deadline = time.monotonic() + SETTLE_SECONDS
        while True:
            start, state = time.monotonic(), await self._observe()
            found = set(checker.check_state(state))
            if found <= self._reported or start > deadline:
                break
            await asyncio.sleep(1)
        self.history.record("settled", start, **state)
        self._reported |= found

    async def _observe(self):
        listed = await self.load.list_all()
        # A sandbox with an idle timeout is at rest only once it is suspended, so it is not used.
        running = [it for it in listed if listed[it] == checker.RUNNING and "idle" not in it]
        sessions = {name: await self.load.use_gpus(name) for name in running}
        thunder = self.deployment.thunder.state()
        return {
            "listed": listed,
            "sessions": sessions,
            "clients": list(thunder["clients"]),
            "redeemable": thunder["redeemable"],
            "peak_gpus": _count_peak_gpus(thunder),
            "capacity": fleet.CAPACITY,
        }

    async def _record_usage(self):
        deadline = time.monotonic() + SETTLE_SECONDS

        def is_final(call):
            is_late = time.monotonic() > deadline
            return call.response and (is_late or "provisional_count" not in call.response)

        since = {"since_time": timestamp(self._usage_since)} if self._usage_since else {}
        response = (await self.calls.until(is_final, "get_gpu_usage", **since)).response
        self.history.record(
            "usage",
            since=self._usage_since,
            until=time.time(),
            gpu_seconds=response.get("gpu_seconds", 0),
            provisional_count=response.get("provisional_count", 0),
            clients=self.deployment.thunder.state()["usage"]["clients"],
        )
        self._usage_since = time.time()

    async def _watch(self):
        while True:
            for folder, client_id in await asyncio.to_thread(list, self.fleet.scan_snapshots()):
                self.history.record("stored", folder=folder, client_id=client_id)
            # These quick calls show when a replica is broken, and when it is back.
            self._tasks.create_task(self.calls.once("release", seconds=2, sandbox_id="nothing"))
            await asyncio.sleep(0.3)


def _count_peak_gpus(thunder):
    (zone,) = thunder["peak_gpus"].values()
    return zone["l40s"]


if __name__ == "__main__":
    cyclopts.run(_play)
