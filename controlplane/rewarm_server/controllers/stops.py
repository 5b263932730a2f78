"""Retries each recorded stop, on the leader, until its worker has confirmed it."""

import asyncio
import time

import structlog

from rewarm.errors import RewarmError
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.jobs import cancel_all
from rewarm_server.operations.context import Namespace
from rewarm_server.operations.stop import end_launch
from rewarm_server.sandboxes import ownership
from rewarm_server.sandboxes.ownership import Step
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import StopRecord

log = structlog.get_logger()

INTERVAL = 0.25
_RETRY_SECONDS, _STOPS_AT_ONCE = 1.0, 1000


class StopController:
    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._mirror = namespace.mirror
        self._under_way: dict[str, asyncio.Task[None]] = {}
        # By worker, so that one which cannot be reached does not take every turn.
        self._resting_until: dict[str, float] = {}

    async def reconcile(self) -> None:
        """Begin each stop whose worker is alive."""
        fleet, now = await self._mirror.recent(), time.monotonic()
        self._resting_until = {key: end for key, end in self._resting_until.items() if end > now}
        for worker_id, pending in fleet.stops.by_worker.items():
            worker = fleet.workers.get(worker_id)
            if not worker or worker.lost_time or worker_id in self._resting_until:
                continue
            for key in pending - self._under_way.keys():
                if len(self._under_way) < _STOPS_AT_ONCE:
                    self._under_way[key] = asyncio.create_task(self._attempt(key, worker_id))
        await asyncio.gather(
            *map(self._mirror.submit, ownership.supersede_for_external_workers(fleet))
        )

    async def close(self) -> None:
        await cancel_all(self._under_way.values())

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
            await end_launch(self._namespace, stop)
