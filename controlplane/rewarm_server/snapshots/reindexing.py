"""Rebuilding the catalogue from the manifests that workers can read."""

import asyncio
import contextlib
from collections.abc import Iterator
from copy import copy
from functools import partial

from rewarm import v1 as pb
from rewarm.errors import AlreadyExists, InvalidArgument, RewarmError
from rewarm.host import v1 as calls
from rewarm.host.locations import Location
from rewarm.text import shorten
from rewarm.times import seconds
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.runtimes import Named
from rewarm_server.rpc import validation
from rewarm_server.rpc.call import Call
from rewarm_server.snapshots import entries, stamping
from rewarm_server.store.edit import until_settled

_WORKERS_AT_ONCE, _PROBLEMS = 32, 100


class Reindexing:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._catalog = call.namespace.catalog
        self._result = pb.ReindexSnapshotsResponse()
        self._stores_read: set[str] = set()

    async def run(self) -> pb.ReindexSnapshotsResponse:
        fleet = await self._call.mirror.latest()
        workers = list(fleet.workers.among(fleet.workers.hosting))
        self._result.worker_count = len(workers)
        pending = iter(workers)

        async def visit_some() -> None:
            for worker in pending:
                await self._visit(worker, include_store=False)

        await asyncio.gather(*(visit_some() for _ in range(_WORKERS_AT_ONCE)))
        # Each store is read once, by the first of its workers that can.
        for worker in sorted(workers, key=lambda each: each.lost_time):
            store = worker.snapshot_store
            if store and store not in self._stores_read and await self._visit(worker, True):
                self._stores_read.add(store)
        return self._result

    async def _visit(self, worker: Worker, include_store: bool) -> bool:
        namespace = self._call.namespace
        request = calls.ManifestsRequest(namespace=namespace.name, include_store=include_store)
        with self._noting_problems(worker):
            async with namespace.hosts.reach(worker) as host:
                async for manifest in host.stream(request, calls.ManifestsResponse):
                    with self._noting_problems(worker):
                        await until_settled(partial(self._enter, worker, manifest))
            return True
        return False

    @contextlib.contextmanager
    def _noting_problems(self, worker: Worker) -> Iterator[None]:
        try:
            yield
        except RewarmError as error:
            if error.reason == "STORE_UNAVAILABLE":
                raise
            problem, problems = shorten(f"{worker.id}: {error}", 1024), self._result.problems
            if len(problems) < _PROBLEMS and problem not in problems:
                problems.append(problem)

    async def _enter(self, worker: Worker, manifest: calls.ManifestsResponse) -> None:
        request, location = _checked(manifest, worker, self._call.namespace.name)
        snapshot_id, now = request.snapshot_id, self._call.mirror.now()
        old = (await self._catalog.entries([snapshot_id])).get(snapshot_id)
        if old and old.record.snapshot.location == request.location:
            new, holders = copy(old.record), old.record.snapshot.holder_worker_ids
            new.snapshot.holder_worker_ids[:] = stamping.holders(
                [*holders, *request.holder_worker_ids]
            )
            if new != old.record:
                await self._catalog.commit(snapshot_id, entries.replacement(snapshot_id, old, new))
        elif await self._catalog.has(snapshot_id, entries.garbage_key(location)):
            return
        elif old:
            message = f"{request.location} is left out, since another snapshot has its id"
            raise AlreadyExists("SNAPSHOT_EXISTS", message)
        else:
            stamp = Named.from_proto(request.runtime)
            record = stamping.new_record(request, stamp, seconds(manifest.create_time))
            record.snapshot.worker_id = manifest.worker_id[:253]
            record.snapshot.sandbox_id, ttl = manifest.sandbox_id[:253], 0.0
            if manifest.HasField("expire_time"):
                # One that has expired meanwhile is entered too, so that its files are deleted.
                record.snapshot.expire_time.CopyFrom(manifest.expire_time)
                ttl = max(seconds(manifest.expire_time) - now, 0.001)
            await self._catalog.commit(snapshot_id, entries.creation(record, stamp.runtime, ttl))
            self._result.added_count += 1


def _checked(
    manifest: calls.ManifestsResponse, worker: Worker, namespace: str
) -> tuple[pb.CreateSnapshotRequest, Location]:
    """A worker speaks of no other holder than itself."""
    if manifest.problem:
        raise InvalidArgument("SNAPSHOT_DAMAGED", manifest.problem)
    request = manifest.snapshot
    validation.check(request)
    location = Location.of(request.location, namespace, request.snapshot_id)
    foreign = request.worker_id or set(request.holder_worker_ids) - {worker.id}
    if location is None or foreign:
        raise InvalidArgument("SNAPSHOT_DAMAGED", f"{request.snapshot_id} has a foreign manifest")
    return request, location
