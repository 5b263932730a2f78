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
_RETRY_SECONDS, _MAX_CONCURRENT_STOPS = 1.0, 1000


class StopController:
    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._mirror = namespace.mirror
        self._running: dict[str, asyncio.Task[None]] = {}
        # Backoff is per worker, so that an unreachable one cannot starve the others.
        self._backoff_until: dict[str, float] = {}

    async def reconcile(self) -> None:
        """Start an attempt for each pending stop whose worker is alive."""
        fleet, now = await self._mirror.recent(), time.monotonic()
        self._backoff_until = {key: end for key, end in self._backoff_until.items() if end > now}
        for worker_id, pending in fleet.stops.by_worker.items():
            worker = fleet.workers.get(worker_id)
            if not worker or worker.lost_time or worker_id in self._backoff_until:
                continue
            for key in pending - self._running.keys():
                if len(self._running) < _MAX_CONCURRENT_STOPS:
                    self._running[key] = asyncio.create_task(self._attempt(key, worker_id))
        await self._mirror.submit_all(ownership.supersede_for_external_workers(fleet))

    async def close(self) -> None:
        await cancel_all(self._running.values())

    async def _attempt(self, key: str, worker_id: str) -> None:
        try:
            # Wait first: the replica that took the call usually completes the stop itself.
            await asyncio.sleep(_RETRY_SECONDS)
            fleet = await self._mirror.latest()
            if stop := fleet.stops.get(key):
                await self._advance(fleet, stop)
        except RewarmError as error:
            log.debug("could not complete a stop; will retry", key=key, error=str(error))
            self._backoff_until[worker_id] = time.monotonic() + _RETRY_SECONDS
        finally:
            del self._running[key]

    async def _advance(self, fleet: Fleet, stop: StopRecord) -> None:
        launch, step = stop.sandbox, ownership.next_step(fleet, stop)
        if not fleet.worker(launch.worker_id).access_digest:
            await self._mirror.submit(Edit().delete(keys.stop(launch.worker_id, launch.launch_id)))
        elif step is Step.REINSTATE:
            await self._mirror.submit(ownership.reinstate(fleet, launch, self._mirror.now()))
        elif step is Step.END:
            await end_launch(self._namespace, stop)
