"""Tells each worker which standbys to keep, on the leader, and records how many are ready."""

import time
from functools import partial
from typing import NamedTuple

from rewarm._host import protocol
from rewarm._host import v1 as calls
from rewarm_server.controllers.attempts import Attempts
from rewarm_server.fleet import keys
from rewarm_server.fleet.model import Worker
from rewarm_server.operations.context import Namespace
from rewarm_server.store.edit import Edit
from rewarm_server.templates import standbys
from rewarm_server.v1.records_pb2 import StandbyRecord

INTERVAL = 0.5
_MAX_CALLS, _RETRY_SECONDS, _CALL_SECONDS = 256, 2.0, 10
_RENEW_SECONDS = protocol.STANDBY_LEASE_SECONDS / 4


class _Settled(NamedTuple):
    """A request that its worker has fully met. The worker needs no call until `renew_time`."""

    request: calls.KeepStandbysRequest
    record: StandbyRecord
    register_time: float
    renew_time: float


class StandbyController:
    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._mirror = namespace.mirror
        self._calls = Attempts(_MAX_CALLS, _RETRY_SECONDS)
        self._settled: dict[str, _Settled] = {}

    async def reconcile(self) -> None:
        fleet = await self._mirror.recent()
        assignment, gone = standbys.assign(fleet), Edit()
        self._settled = {key: it for key, it in self._settled.items() if key in assignment}
        for worker_id in assignment.keys() | fleet.standbys.records.keys():
            worker, wanted = fleet.workers.get(worker_id), assignment.get(worker_id)
            if not worker or worker.lost_time or protocol.STANDBYS not in worker.capabilities:
                gone.delete(keys.STANDBYS + worker_id)
                continue
            request = calls.KeepStandbysRequest(namespace=self._namespace.name, standbys=wanted)
            if self._is_due(worker, request):
                self._calls.start(worker_id, partial(self._call, worker, request))
        if gone.writes:
            await self._mirror.submit(gone.essential())

    async def close(self) -> None:
        await self._calls.close()

    def _is_due(self, worker: Worker, request: calls.KeepStandbysRequest) -> bool:
        settled, record = self._settled.get(worker.id), self._find_record(worker)
        is_same = settled and settled[:3] == (request, record, worker.register_time)
        return not (settled and is_same and time.monotonic() < settled.renew_time)

    async def _call(self, worker: Worker, request: calls.KeepStandbysRequest) -> None:
        self._settled.pop(worker.id, None)
        async with self._namespace.worker_clients.connect(worker) as client:
            response = await client.call(request, calls.KeepStandbysResponse, _CALL_SECONDS)
        wanted = {snapshot_id: it.count for snapshot_id, it in request.standbys.items()}
        record = StandbyRecord(
            ready_counts={key: min(response.ready_counts[key], wanted[key]) for key in wanted},
            errors={key: error for key, error in response.errors.items() if key in wanted},
        )
        if record != self._find_record(worker):
            # This may count a standby that a start is about to claim. The next call corrects that.
            key = keys.STANDBYS + worker.id
            edit = Edit().put(key, record) if wanted else Edit().delete(key)
            await self._mirror.write(lambda _: edit)
        elif record.ready_counts == wanted:
            renew_time = time.monotonic() + _RENEW_SECONDS
            self._settled[worker.id] = _Settled(request, record, worker.register_time, renew_time)

    def _find_record(self, worker: Worker) -> StandbyRecord:
        return self._mirror.view.standbys.records.get(worker.id) or StandbyRecord()
