"""Rebuilding the catalogue from the manifests that workers can read."""

import asyncio
import contextlib
from collections.abc import Iterator
from copy import copy
from functools import partial

from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._host.locations import Location
from rewarm._values.text import shorten
from rewarm._values.times import seconds
from rewarm.errors import AlreadyExists, InvalidArgument, RewarmError
from rewarm_server import validation
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.operations.context import Namespace
from rewarm_server.snapshots import entries, stamping, uploads
from rewarm_server.store.edit import retry_on_conflict

_WORKERS_AT_ONCE, _PROBLEMS = 32, 100


class Reindexing:
    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._catalog = namespace.catalog
        self._result = pb.ReindexSnapshotsResponse()
        self._added: set[str] = set()

    async def run(self) -> pb.ReindexSnapshotsResponse:
        fleet = await self._namespace.mirror.latest()
        workers = list(fleet.workers.among(fleet.workers.hosting))
        self._result.worker_count = len(workers)
        # Each store is read once, by the first of its workers that can. The newest see the most.
        stores_read = set()
        for worker in sorted(
            workers, key=lambda each: (each.lost_time, -len(each.snapshot_formats))
        ):
            store = worker.snapshot_store, worker.snapshot_store_id
            if store[0] and store not in stores_read and await self._visit(worker, True):
                stores_read.add(store)
        pending = iter(workers)

        async def visit_some() -> None:
            for worker in pending:
                await self._visit(worker, include_store=False)

        await asyncio.gather(*(visit_some() for _ in range(_WORKERS_AT_ONCE)))
        self._result.added_count = len(self._added)
        return self._result

    async def _visit(self, worker: Worker, include_store: bool) -> bool:
        namespace = self._namespace
        request = calls.ManifestsRequest(
            namespace=namespace.name, include_store=include_store, include_deleted=True
        )
        with self._noting_problems(worker):
            async with namespace.worker_clients.connect(worker) as host:
                async for manifest in host.stream(request, calls.ManifestsResponse):
                    step = self._remove if manifest.deleted_location else self._enter
                    with self._noting_problems(worker):
                        await retry_on_conflict(partial(step, worker, manifest))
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

    async def _remove(self, worker: Worker, marker: calls.ManifestsResponse) -> None:
        """Remove a snapshot that was deleted, and is back since the store was rolled back."""
        if (location := Location.parse(marker.deleted_location)) is None:
            return
        entry = (await self._catalog.entries([location.snapshot_id])).get(location.snapshot_id)
        if entry and entry.record.snapshot.location == marker.deleted_location:
            is_holder = worker.id in entry.record.snapshot.holder_worker_ids
            if location.store == worker.snapshot_store if location.store else is_holder:
                self._namespace.snapshot_gc.collect(await self._catalog.remove(entry))
                self._result.removed_count += 1

    async def _enter(self, worker: Worker, manifest: calls.ManifestsResponse) -> None:
        request, location = _checked(manifest, worker, self._namespace.name)
        snapshot_id = request.snapshot_id
        old = (await self._catalog.entries([snapshot_id])).get(snapshot_id)
        if old and old.record.snapshot.location == request.location:
            new, holders = copy(old.record), old.record.snapshot.holder_worker_ids
            new.snapshot.holder_worker_ids[:] = stamping.holders(
                [*holders, *request.holder_worker_ids]
            )
            # The files are in this worker's store, whatever id that had when they were written.
            new.snapshot.store_id = request.store_id or new.snapshot.store_id
            if new != old.record:
                await self._catalog.commit(
                    snapshot_id, entries.replacement(self._namespace.name, old, new)
                )
        elif await self._catalog.has(snapshot_id, entries.garbage_key(location)):
            return
        elif old is None:
            await self._add(request, manifest)
        else:
            left_out, kept = request.location, old.record.snapshot
            # Of two manifests under one id the later counts, in whichever order they are read.
            if snapshot_id in self._added and seconds(kept.create_time) < seconds(
                manifest.create_time
            ):
                await self._catalog.commit(
                    snapshot_id, entries.replacement(self._namespace.name, old, None)
                )
                await self._add(request, manifest)
                left_out = kept.location
            message = f"{left_out} is left out, since another snapshot has its id"
            raise AlreadyExists("SNAPSHOT_EXISTS", message)

    async def _add(
        self, request: pb.CreateSnapshotRequest, manifest: calls.ManifestsResponse
    ) -> None:
        stamp = NamedRuntime.from_proto(request.runtime)
        record = stamping.new_record(request, stamp, seconds(manifest.create_time))
        record.snapshot.worker_id = manifest.worker_id[:253]
        record.snapshot.sandbox_id, ttl = manifest.sandbox_id[:253], 0.0
        if manifest.HasField("expire_time"):
            # One that has expired meanwhile is entered too, so that its files are deleted.
            record.snapshot.expire_time.CopyFrom(manifest.expire_time)
            ttl = max(seconds(manifest.expire_time) - self._namespace.mirror.now(), 0.001)
        creation = entries.creation(self._namespace.name, record, stamp.runtime, ttl)
        await uploads.guard(creation, record.snapshot, self._catalog)
        await self._catalog.commit(request.snapshot_id, creation)
        self._added.add(request.snapshot_id)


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
