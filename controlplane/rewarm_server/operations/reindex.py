"""Rebuilds the catalogue, suspended sandboxes and templates from what workers can read."""

import asyncio
import contextlib
from collections import defaultdict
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
from rewarm_server.fleet.templates import StoreRef
from rewarm_server.operations import snapshots
from rewarm_server.operations.context import Namespace
from rewarm_server.sandboxes import ownership, suspensions
from rewarm_server.snapshots import entries, stamping
from rewarm_server.store.edit import retry_on_conflict
from rewarm_server.templates import copies
from rewarm_server.worker_clients import WorkerClient

_MAX_CONCURRENT_WORKERS, _MAX_PROBLEMS, _BATCH_SIZE = 32, 100, 64


class Reindexer:
    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._catalog = namespace.catalog
        self._result = pb.ReindexSnapshotsResponse()
        self._added: set[str] = set()

    async def run(self) -> pb.ReindexSnapshotsResponse:
        fleet = await self._namespace.mirror.latest()
        workers = list(fleet.workers.in_slots(fleet.workers.managed))
        self._result.worker_count = len(workers)
        # One worker reads each snapshot store. Prefer a live one that reads the most formats.
        stores_read = set()
        for worker in sorted(workers, key=lambda w: (w.lost_time, -len(w.snapshot_formats))):
            store = worker.snapshot_store, worker.snapshot_store_id
            if store[0] and store not in stores_read and await self._read_manifests(worker, True):
                stores_read.add(store)
        pending = iter(workers)

        async def read_pending() -> None:
            for worker in pending:
                await self._read_manifests(worker, include_store=False)

        await asyncio.gather(*(read_pending() for _ in range(_MAX_CONCURRENT_WORKERS)))
        self._result.added_count = len(self._added)
        return self._result

    async def read_store(self, worker: Worker, *, is_shared: bool) -> None:
        """Read the worker's shared snapshot store, or its own. Raise if that is cut short."""
        request = calls.ManifestsRequest(
            namespace=self._namespace.name,
            include_store=is_shared,
            include_deleted=True,
            include_templates=True,
        )
        batch: list[calls.ManifestsResponse] = []
        async with self._namespace.worker_clients.connect(worker) as client:
            try:
                async for manifest in client.stream(request, calls.ManifestsResponse):
                    if manifest.HasField("template"):
                        with self._recording_problems(worker):
                            await self._recover_template(worker, manifest.template, is_shared)
                        continue
                    batch.append(manifest)
                    if len(batch) == _BATCH_SIZE:
                        await self._apply_all(worker, batch)
            finally:
                await self._apply_all(worker, batch)

    async def read_one(self, client: WorkerClient, location: str) -> None:
        request = calls.ManifestsRequest(namespace=self._namespace.name, location=location)
        async for manifest in client.stream(request, calls.ManifestsResponse):
            await self._apply(client.worker, manifest)

    async def _read_manifests(self, worker: Worker, include_store: bool) -> bool:
        with self._recording_problems(worker):
            await self.read_store(worker, is_shared=include_store)
            return True
        return False

    async def _apply_all(self, worker: Worker, batch: list[calls.ManifestsResponse]) -> None:
        """Apply and empty the batch. The manifests of one snapshot id stay in order."""
        by_id = defaultdict[str, list[calls.ManifestsResponse]](list)
        for manifest in batch:
            deleted = Location.parse(manifest.deleted_location)
            by_id[deleted.snapshot_id if deleted else manifest.snapshot.snapshot_id].append(
                manifest
            )
        batch.clear()

        async def apply_in_order(manifests: list[calls.ManifestsResponse]) -> None:
            for manifest in manifests:
                with self._recording_problems(worker):
                    await self._apply(worker, manifest)

        await asyncio.gather(*map(apply_in_order, by_id.values()))

    async def _apply(self, worker: Worker, manifest: calls.ManifestsResponse) -> None:
        step = self._remove if manifest.deleted_location else self._index
        await retry_on_conflict(partial(step, worker, manifest))
        if manifest.HasField("suspended"):
            await self._recover(worker, manifest.snapshot.location, manifest.suspended)
        await snapshots.expire_stray_variant(self._namespace, manifest.snapshot)

    async def _recover_template(
        self, worker: Worker, saved: calls.SavedTemplate, is_shared: bool
    ) -> None:
        mirror, own = self._namespace.mirror, StoreRef("", worker.local_store_id, worker.id)
        store = StoreRef.shared_or_own(worker) if is_shared else own
        await mirror.write(lambda fleet: copies.recover(fleet, saved, store, mirror.now()))

    async def _recover(self, worker: Worker, location: str, saved: pb.Sandbox) -> None:
        validation.check(saved)
        mirror = self._namespace.mirror
        own = suspensions.location_of(mirror.view, saved)
        if not (own and str(own) == location and own.store_url in ("", worker.snapshot_store)):
            message = f"the sandbox's record in {location} names another snapshot"
            raise InvalidArgument("SNAPSHOT_DAMAGED", message)
        if own.store_url and own.snapshot_id in mirror.view.discards:
            store_id = worker.snapshot_store_id
            await mirror.write(lambda fleet: suspensions.update_discard(fleet, own, store_id))
        # A sandbox that has just been stopped or resumed has no entry, although it was listed.
        if await self._catalog.get_entry(own.snapshot_id):
            recover = partial(ownership.recover_suspended, is_new=own.snapshot_id in self._added)
            await mirror.write(lambda fleet: recover(fleet, saved, worker, mirror.now()))

    @contextlib.contextmanager
    def _recording_problems(self, worker: Worker) -> Iterator[None]:
        try:
            yield
        except RewarmError as error:
            if error.reason == "STORE_UNAVAILABLE":
                raise
            problem, problems = shorten(f"{worker.id}: {error}", 1024), self._result.problems
            if len(problems) < _MAX_PROBLEMS and problem not in problems:
                problems.append(problem)

    async def _remove(self, worker: Worker, marker: calls.ManifestsResponse) -> None:
        """Remove a deleted snapshot that a rollback of the store has brought back."""
        if (location := Location.parse(marker.deleted_location)) is None:
            return
        mirror = self._namespace.mirror
        owner = suspensions.find_owner(mirror.view, location.snapshot_id)
        is_source = owner is not None and owner.sandbox.worker_id == worker.id
        if owner and (
            location.store_url == worker.snapshot_store if location.store_url else is_source
        ):
            await mirror.write(lambda fleet: suspensions.forget(fleet, location))
        entry = await self._catalog.get_entry(location.snapshot_id)
        if entry and entry.record.snapshot.location == marker.deleted_location:
            is_holder = worker.id in entry.record.snapshot.holder_worker_ids
            if location.store_url == worker.snapshot_store if location.store_url else is_holder:
                self._namespace.snapshot_gc.collect(await self._catalog.remove(entry))
                self._result.removed_count += 1

    async def _index(self, worker: Worker, manifest: calls.ManifestsResponse) -> None:
        request, location = _parse_manifest(manifest, worker, self._namespace.name)
        snapshot_id = request.snapshot_id
        old = await self._catalog.get_entry(snapshot_id)
        if old and old.record.snapshot.location == request.location:
            new = copy(old.record)
            holders = [*new.snapshot.holder_worker_ids, *request.holder_worker_ids]
            new.snapshot.holder_worker_ids[:] = stamping.sorted_holders(holders)
            # The files are in this worker's snapshot store, even if its id has changed since.
            new.snapshot.store_id = request.store_id or new.snapshot.store_id
            if new != old.record:
                await self._catalog.replace(old, new)
        elif await self._catalog.has(snapshot_id, entries.garbage_key(location)):
            return
        elif old is None:
            await self._add(request, manifest)
        else:
            skipped, existing = request.location, old.record.snapshot
            # If two manifests have the same id, the later one wins, whichever is read first.
            is_later = seconds(manifest.create_time) > seconds(existing.create_time)
            if snapshot_id in self._added and is_later:
                await self._catalog.replace(old, None)
                await self._add(request, manifest)
                skipped = existing.location
            message = f"{skipped} was skipped, since another snapshot has its id"
            raise AlreadyExists("SNAPSHOT_EXISTS", message)

    async def _add(
        self, request: pb.CreateSnapshotRequest, manifest: calls.ManifestsResponse
    ) -> None:
        stamp = NamedRuntime.from_proto(request.runtime)
        record = stamping.new_record(request, stamp, seconds(manifest.create_time))
        record.snapshot.worker_id = manifest.worker_id[:253]
        record.snapshot.sandbox_id = manifest.sandbox_id[:253]
        ttl = 0.0
        if manifest.HasField("expire_time"):
            # An expired snapshot is added too, so that its files get deleted.
            record.snapshot.expire_time.CopyFrom(manifest.expire_time)
            ttl = max(seconds(manifest.expire_time) - self._namespace.mirror.now(), 0.001)
        await self._catalog.add(record, stamp.runtime, ttl)
        self._added.add(request.snapshot_id)


def _parse_manifest(
    manifest: calls.ManifestsResponse, worker: Worker, namespace: str
) -> tuple[pb.CreateSnapshotRequest, Location]:
    """Validate a manifest, in which a worker may name no holder but itself."""
    if manifest.problem:
        raise InvalidArgument("SNAPSHOT_DAMAGED", manifest.problem)
    request = manifest.snapshot
    validation.check(request)
    location = Location.parse_for(request.location, namespace, request.snapshot_id)
    names_others = request.worker_id or set(request.holder_worker_ids) - {worker.id}
    if location is None or names_others:
        message = f"the manifest of {request.snapshot_id} names another location or worker"
        raise InvalidArgument("SNAPSHOT_DAMAGED", message)
    return request, location
