"""The act in which real sandboxes count through suspends, resumes and moves. It needs root."""

import asyncio
import contextlib
import time
from collections import deque

from tests.chaos import deployments
from tests.chaos.act import Act
from tests.chaos.handovers import checker, faults, fleet, minimums
from tests.chaos.handovers.sandboxes import RESOURCES, Sandboxes
from tests.chaos.handovers.steps import EVACUATION_STEPS, STEPS
from tests.chaos.handovers.volley import Volley
from tests.chaos.waiting import until, within

# A worker waits for up to 30 s before it repeats a step that has failed.
SETTLE_SECONDS = 90
_ATTEMPTS = 3


async def on_redis(folder, rootfs, seed, seconds, planted=(), *, is_short=False):
    async with (
        # A proxy in this busy process would make Redis seem to be down.
        deployments.replicated(folder, (), fleet.LEASE_FLAGS, proxied=False) as deployment,
        fleet.running(folder / "hosts", deployment.servers, rootfs, planted) as workers,
        Run(deployment, workers, seed, seconds).observing(folder) as run,
    ):
        await (run.play_short_round() if is_short else run.play_rounds())
    return run.history


class Run(Act):
    call_seconds = 10
    writes, min_writes = ("release",), 3

    def __init__(self, deployment, fleet, seed, seconds, timeout=SETTLE_SECONDS):
        super().__init__(deployment, seed, seconds, faults.ALL)
        self.fleet, self.workers = fleet, fleet.workers
        self.sandboxes = Sandboxes(self.calls, self.history, fleet)
        self.outages = "moment", "lost", "purged"
        self._timeout, self._roles = timeout, deque(fleet.workers.values())
        self._tasks = asyncio.TaskGroup()
        self.spawn = self._tasks.create_task
        self._polled_at, self._counted_at, self._reported = time.monotonic(), {}, set()

    @contextlib.asynccontextmanager
    async def observing(self, folder):
        """Record the counters and the bucket's claims throughout, and save the history."""
        self.fleet.proxy.faults["^PUT .*/(claims|suspended)/"] = self._record_write
        self.fleet.proxy.faults[r"^PUT .*/\.pages/copies/"] = self._record_pages
        try:
            async with self._tasks:
                watcher = self.spawn(self._watch())
                await self._wait_for_fleet()
                yield self
                watcher.cancel()
        finally:
            await self.calls.close()
            self.history.save(folder / "history.jsonl")

    async def play_rounds(self):
        """Aim every fault at every step. Go on until both the time and the handovers are enough."""
        deadline = time.monotonic() + self._seconds
        self._record_plan(dict.fromkeys(faults.ALL, STEPS), minimums.HANDOVERS)
        for fault in self.rng.sample(faults.ALL, len(faults.ALL)):
            await self._aim(fault, [*STEPS, self.rng.choice(EVACUATION_STEPS)], users=2)
        while (
            time.monotonic() < deadline
            or checker.count_handovers(self.history).total() < minimums.HANDOVERS
        ):
            if any(kind == "lost" for kind, _ in self._reported):
                break  # Without its sandboxes, the run might never reach its minimum.
            steps = [*STEPS, self.rng.choice(EVACUATION_STEPS)]
            await self._aim(self.rng.choice(faults.ALL), steps, users=2)
        await self.audit()

    async def play_short_round(self):
        """Inject each single fault once, and share the steps out among them."""
        steps, count = self.rng.sample(STEPS, len(STEPS)), len(faults.SINGLE)
        aims = {fault: steps[n::count] for n, fault in enumerate(faults.SINGLE)}
        aims[faults.kill_server].append(self.rng.choice(EVACUATION_STEPS))
        self.outages = ("moment",)
        self._record_plan(aims, len(STEPS))
        for fault in self.rng.sample(faults.SINGLE, count):
            await self._aim(fault, aims[fault], users=0)
        await self.audit()

    async def audit(self):
        """Wake every sandbox and stop it. Nothing may remain, and each worker must be empty."""
        await asyncio.gather(*map(self._wake, list(self.sandboxes.wanted)))
        await asyncio.gather(*map(self.sandboxes.stop, list(self.sandboxes.wanted)))
        await self.settle()
        await asyncio.gather(*map(self._fill, self.workers))

    async def settle(self):
        """Wait until the checker has nothing new to report, without any help. Record the state."""
        await self._wait_for_fleet()
        start = time.monotonic()
        while True:
            state = await self._observe()
            found = set(checker.check_state(state))
            if found <= self._reported or time.monotonic() > start + self._timeout:
                break
            await asyncio.sleep(0.3)
        self.history.record("settled", start, **state)
        self._reported |= found

    async def undrain(self, worker):
        await self.calls.until_definite("resume_worker", worker_id=worker.id)

    async def wait_for_failure(self, since):
        await until("a call fails", lambda: any(it.is_unknown for it in self.history[since:]))

    async def _aim(self, fault, steps, users):
        # On a busy machine a handover can fail by itself before it reaches its step.
        for _ in range(_ATTEMPTS):
            self._roles.rotate(-1)
            hit = await Volley(self, *self._roles).play(fault, steps, users)
            await self.settle()
            if not (steps := [step for step in steps if step not in hit]):
                return

    async def _wake(self, name):
        start = time.monotonic()
        while not (call := await self.sandboxes.call("exec", name)).response:
            if time.monotonic() > start + self._timeout:
                break
            await asyncio.sleep(0.5)
        self.history.record("woken", start, sandbox_id=name, error=call.message)

    async def _observe(self):
        start, kernels = time.monotonic(), self.fleet.kernels()

        def counting():
            return {key: found for key, (at, *found) in self._counted_at.items() if at >= start}

        await within(3, lambda: counting().keys() >= set(kernels))
        sandboxes = await self.sandboxes.list_all()
        snapshots = await self.calls.until_ok("list_snapshots", page_size=500)
        workers = (await self.calls.until_ok("list_workers")).response.pop("workers", ())
        return {
            "wanted": list(self.sandboxes.wanted),
            "counting": counting(),
            "kernels": {key: self._counted_at.get(key, (0, "?"))[1] for key in kernels},
            "files": await self.fleet.files(),
            "listed": {
                name: [sandbox.get(key) for key in ("state", "launch_id", "last_snapshot_id")]
                for name, sandbox in sandboxes.items()
            },
            "catalogued": [it["snapshot_id"] for it in snapshots.response.pop("snapshots", ())],
            "used": {worker["worker_id"]: _count_used(worker) for worker in workers},
        }

    async def _fill(self, worker_id):
        """Start a sandbox that needs all of a worker's CPUs, which its own ledger must admit."""
        worker = (await self.calls.until_ok("get_worker", worker_id=worker_id)).response["worker"]
        resources = RESOURCES | {"cpu_millis": int(worker["capacity"]["cpu_millis"])}
        spec = {"rootfs": str(self.fleet.rootfs), "command": ["true"], "resources": resources}
        ids = dict.fromkeys(("sandbox_id", "request_id"), f"fill{len(self.history)}{worker_id}")
        call = await self.calls.until_definite(
            "create_sandbox", seconds=60, worker_id=worker_id, spec=spec, **ids
        )
        await self.calls.until_ok("stop_sandbox", sandbox_id=ids["sandbox_id"])
        self.history.record("filled", worker_id=worker_id, outcome=call.outcome, error=call.message)

    def _record_plan(self, aims, handovers):
        named = {fault.__name__: list(map(str, steps)) for fault, steps in aims.items()}
        self.history.record("plan", aims=named, handovers=handovers)

    async def _record_write(self, request):
        self.history.record("bucket_write", key=request.path)

    async def _record_pages(self, request):
        _, layer_id, name = request.path.rsplit("/", 2)
        self.history.record("pages", layer_id=layer_id, object=name, size=request.content_length)

    async def _wait_for_fleet(self):
        def is_ready(call):
            workers = (call.response or {}).pop("workers", ())
            # A worker restores nothing until the bucket has answered it.
            states = [worker["state"] for worker in workers if "cold_only_reason" not in worker]
            return states == ["WORKER_STATE_READY"] * len(self.workers)

        for worker in self.workers.values():
            await self.undrain(worker)
        for replica in range(len(self.deployment.servers)):
            await self.calls.until(is_ready, "list_workers", replica)

    async def _watch(self):
        while True:
            # What a poll finds was written after the previous one began.
            since, self._polled_at = self._polled_at, time.monotonic()
            if launches := self.fleet.read_counts():
                self.history.record("counts", since, launches=launches)
            self._counted_at |= {key: (since, *found[:2]) for key, found in launches.items()}
            # These quick calls show when a replica or Redis is broken, and when it is back.
            self.spawn(self.calls.once("release", seconds=2, sandbox_id="nothing"))
            await asyncio.sleep(0.3)


def _count_used(worker):
    """Return the number of sandboxes for which the control plane holds capacity on a worker."""
    return max(
        (int(worker["capacity"][name]) - int(worker.get("free", {}).get(name, 0))) / amount
        for name, amount in RESOURCES.items()
    )
