"""Carries out the stops that `ownership` has recorded, by calling their workers.

The replica that takes a StopSandbox tries first. The leader repeats whatever is left.
"""

import asyncio
import time

import structlog

from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._values.text import shorten
from rewarm.errors import NotFound, RewarmError
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.sandboxes import ownership, placement
from rewarm_server.sandboxes.hosts import Host, Hosts, Unreachable
from rewarm_server.sandboxes.ownership import Step
from rewarm_server.store.edit import Edit
from rewarm_server.store.mirror import Mirror
from rewarm_server.v1.records_pb2 import StopRecord

log = structlog.get_logger()

INTERVAL = 0.25
_RETRY_SECONDS, _STOPS_AT_ONCE = 1.0, 1000
# A superseded launch runs beside the later one for as long as its checkpoint is tried.
_CHECKPOINT_PATIENCE = 60
_TRANSIENT_FAILURES = frozenset(
    {
        "CHECKPOINT_FAILED",
        "EXEC_RUNNING",
        "SANDBOX_NOT_RUNNING",
        "SNAPSHOT_EXISTS",
        "UPLOAD_ABANDONED",
        "SNAPSHOT_UNREACHABLE",
    }
)


class Stopper:
    def __init__(self, mirror: Mirror[Fleet], hosts: Hosts) -> None:
        self._mirror = mirror
        self._hosts = hosts
        self._under_way: dict[str, asyncio.Task[None]] = {}
        # By worker, so that one which cannot be reached does not take every turn.
        self._resting_until: dict[str, float] = {}

    async def carry_out(self, stop: StopRecord) -> pb.Sandbox | None:
        """End the launch. Gives it as it ended, or None if its worker never had it."""
        launch, mirror = stop.sandbox, self._mirror
        ended = None
        async with self._hosts.reach(mirror.view.worker(launch.worker_id)) as host:
            if stop.is_superseded:
                await self._checkpoint(host, stop)
            request = calls.StopRequest(
                launch_id=launch.launch_id, grace_seconds=stop.grace_seconds
            )
            try:
                ended = (await host.call(request, calls.StopResponse)).sandbox
                ended.worker_id = launch.worker_id
            except NotFound:
                pass  # The worker will refuse the launch, should it still arrive.

        def confirm(fleet: Fleet) -> tuple[Edit, None]:
            why, now = "it was stopped before it started", mirror.now()
            edit = Edit() if ended else placement.abandon(fleet, launch, why, now)
            return ownership.confirm_end(edit, fleet, ended or launch, now), None

        await mirror.transact(confirm)
        return ended

    async def catch_up(self) -> None:
        """Begin each stop whose worker is alive. Only the leader calls this."""
        fleet, now = await self._mirror.recent(), time.monotonic()
        self._resting_until = {key: end for key, end in self._resting_until.items() if end > now}
        for worker_id, pending in fleet.stops.by_worker.items():
            worker = fleet.workers.get(worker_id)
            if not worker or worker.lost_time or worker_id in self._resting_until:
                continue
            for key in pending - self._under_way.keys():
                if len(self._under_way) < _STOPS_AT_ONCE:
                    self._under_way[key] = asyncio.create_task(self._attempt(key, worker_id))
        await asyncio.gather(*map(self._mirror.submit, ownership.yield_to_foreign_workers(fleet)))

    async def close(self) -> None:
        for task in (tasks := list(self._under_way.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _attempt(self, key: str, worker_id: str) -> None:
        try:
            # Most stops are confirmed by then, to the replica that took them.
            await asyncio.sleep(_RETRY_SECONDS)
            fleet = await self._mirror.latest()
            if stop := fleet.stops.get(key):
                await self._advance(fleet, stop)
        except RewarmError as error:
            log.debug("a stop stays pending", key=key, error=str(error))
            self._resting_until[worker_id] = time.monotonic() + _RETRY_SECONDS
        finally:
            del self._under_way[key]

    async def _advance(self, fleet: Fleet, stop: StopRecord) -> None:
        launch, step = stop.sandbox, ownership.next_step(fleet, stop)
        if not fleet.worker(launch.worker_id).access_digest:
            await self._mirror.submit(Edit().delete(keys.stop(launch.worker_id, launch.launch_id)))
        elif step is Step.REINSTATE:
            await self._mirror.submit(ownership.reinstate(fleet, launch))
        elif step is Step.END:
            await self.carry_out(stop)

    async def _checkpoint(self, host: Host, stop: StopRecord) -> None:
        """Save the work of a superseded launch. Raises if that is worth another try."""
        launch = stop.sandbox
        # A try that was cut off may have left a snapshot, so the id changes with each failure.
        suffix = f"{launch.launch_id[:16]}-{stop.failure_count + 1}"
        request = pb.CheckpointSandboxRequest(
            sandbox_id=launch.sandbox_id,
            snapshot_id=f"{launch.sandbox_id[:200]}.superseded.{suffix}",
        )
        try:
            wanted = calls.CheckpointRequest(launch_id=launch.launch_id, request=request)
            await host.call(wanted, calls.CheckpointResponse)
        except NotFound:
            return
        except Unreachable:
            raise
        except RewarmError as error:
            failing_for = await self._note_failure(launch, error)
            if error.reason in _TRANSIENT_FAILURES and failing_for < _CHECKPOINT_PATIENCE:
                raise

    async def _note_failure(self, launch: pb.Sandbox, error: RewarmError) -> float:
        """Keep the error for the event. Gives the seconds since the first one."""

        def note(fleet: Fleet) -> tuple[Edit, float]:
            now = self._mirror.now()
            if (stop := fleet.stops.of_launch(launch)) is None:
                return Edit(), 0
            stop.first_failure_time = stop.first_failure_time or now
            stop.failure_count += 1
            stop.checkpoint_error = shorten(str(error), 800)
            return ownership.put_stop(Edit(), stop), now - stop.first_failure_time

        return await self._mirror.transact(note)
