"""The handlers of HostService: `launch(request)` for Launch."""

import contextlib
from collections.abc import AsyncGenerator
from copy import copy
from weakref import WeakKeyDictionary

import structlog

from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._host.locations import Location
from rewarm._rpc.request_ids import Errands
from rewarm.errors import InvalidArgument, NotFound, RewarmError
from rewarm_worker.sandboxes import logs
from rewarm_worker.sandboxes.roster import Roster
from rewarm_worker.sandboxes.sandbox import Sandbox
from rewarm_worker.sandboxes.works import Works
from rewarm_worker.snapshots import manifests, markers
from rewarm_worker.snapshots.gc import SnapshotGc
from rewarm_worker.snapshots.store import Store

log = structlog.get_logger()


class Service:
    def __init__(self, works: Works, roster: Roster, snapshot_gc: SnapshotGc) -> None:
        self._works = works
        self._roster = roster
        self._snapshot_gc = snapshot_gc
        self._errands = WeakKeyDictionary[Sandbox, Errands]()

    async def ping(self, request: calls.PingRequest) -> calls.PingResponse:
        return calls.PingResponse()

    async def launch(self, request: calls.LaunchRequest) -> calls.LaunchResponse:
        errands = Errands()
        sandbox = errands.start(self._roster.launch, request)
        self._errands.setdefault(sandbox, errands)
        async with self._then_report():
            with self._asking(sandbox, "launching"):
                await sandbox.started()
        status = sandbox.status
        origin = {"source": status.source, "snapshot_id": status.snapshot_id}
        is_warm = status.start == pb.START_KIND_WARM
        log.info("started", sandbox_id=status.sandbox_id, warm=is_warm, **origin)
        return calls.LaunchResponse(sandbox=status)

    async def inspect(self, request: calls.InspectRequest) -> calls.InspectResponse:
        sandbox = self._roster.find(request.launch_id)
        status = copy(sandbox.status)
        status.progress.CopyFrom(sandbox.progress)
        return calls.InspectResponse(sandbox=status)

    async def exec(self, request: calls.ExecRequest) -> AsyncGenerator[calls.ExecResponse]:
        sandbox = await self._roster.await_launch(request.launch_id)
        # Not the command, which can hold secrets.
        log.info("executing", sandbox_id=sandbox.status.sandbox_id)
        async with contextlib.aclosing(sandbox.execute(request.command)) as outputs:
            async for output in outputs:
                yield calls.ExecResponse(output=output)

    async def logs(self, request: calls.LogsRequest) -> AsyncGenerator[calls.LogsResponse]:
        sandbox = await self._roster.await_launch(request.launch_id)
        log.info("reading its log", sandbox_id=sandbox.status.sandbox_id)
        pieces = logs.read(
            sandbox.folder.path, lambda: request.follow and not sandbox.is_gone.is_set()
        )
        async with contextlib.aclosing(pieces), self._then_report():
            async for piece in pieces:
                yield calls.LogsResponse(output=piece)

    async def checkpoint(self, request: calls.CheckpointRequest) -> calls.CheckpointResponse:
        async with self._then_report():
            sandbox = self._roster.find(request.launch_id)
            with self._asking(sandbox, "checkpointing"):
                await sandbox.checkpoint(request.request)
        snapshot_id = request.request.snapshot_id
        log.info("checkpointed", sandbox_id=sandbox.status.sandbox_id, snapshot_id=snapshot_id)
        return calls.CheckpointResponse()

    async def stop(self, request: calls.StopRequest) -> calls.StopResponse:
        try:
            sandbox = self._roster.find(request.launch_id)
        except NotFound:
            self._roster.call_off(request.launch_id)
            raise
        async with self._then_report():
            with self._asking(sandbox, "stopping"):
                await sandbox.stop(request.grace_seconds)
        return calls.StopResponse(sandbox=sandbox.status)

    async def discard(self, request: calls.DiscardRequest) -> calls.DiscardResponse:
        if (location := Location.parse(request.location)) is None:
            raise InvalidArgument.of([("location", "is not one of rewarm-worker's")])
        await self._works.library.discard(location)
        log.info("discarded a snapshot's files", location=str(location))
        return calls.DiscardResponse()

    async def manifests(
        self, request: calls.ManifestsRequest
    ) -> AsyncGenerator[calls.ManifestsResponse]:
        library, namespace = self._works.library, request.namespace
        if request.include_store:
            found = await library.in_store(namespace)
            answers = self._describe_all(request, library.store, library.store_url, found)
        else:
            answers = self._describe_all(
                request, library.own_store, "", library.kept_copies(namespace)
            )
        async for answer in answers:
            yield answer
        # Last, so that the worker's only copies are found even while the shared store is away.
        if not request.include_store and (cached := await library.cached_copies(namespace)):
            unfinished = await self._works.uploads.unfinished(library.store, namespace)
            for location in cached:
                if str(location) not in unfinished:
                    yield await self._describe(location)

    async def sweep(self, request: calls.SweepRequest) -> calls.SweepResponse:
        await self._snapshot_gc.sweep(request.namespace)
        return calls.SweepResponse()

    async def _describe_all(
        self, request: calls.ManifestsRequest, store: Store, url: str, found: list[Location]
    ) -> AsyncGenerator[calls.ManifestsResponse]:
        """Give the store's deletion markers, and then the snapshots in `found` that count."""
        unfinished = await self._works.uploads.unfinished(store, request.namespace)
        deleted = {each async for each in markers.list_deleted(store, url, request.namespace)}
        for location in deleted if request.include_deleted else ():
            yield calls.ManifestsResponse(deleted_location=str(location))
        for location in found:
            if location in deleted:
                await self._works.library.discard(location)
            elif str(location) not in unfinished:
                yield await self._describe(location)

    async def _describe(self, location: Location) -> calls.ManifestsResponse:
        try:
            manifest, _ = await self._works.library.read(location)
        except RewarmError as error:
            return calls.ManifestsResponse(problem=str(error))
        store = self._works.library.store_of(location)
        entry = manifests.catalogue_entry(location, manifest, store.id if store else "")
        entry.ClearField("ttl")
        entry.runtime.CopyFrom(manifest.recipe.runtime)
        if self._works.library.has_copy(location):
            entry.holder_worker_ids.append(self._works.worker_id)
        return calls.ManifestsResponse(
            snapshot=entry,
            create_time=manifest.create_time,
            expire_time=manifest.expire_time if manifest.HasField("expire_time") else None,
            worker_id=manifest.worker_id,
            sandbox_id=manifest.sandbox_id,
        )

    def _asking(self, sandbox: Sandbox, event: str) -> contextlib.AbstractContextManager[None]:
        """The sandbox's own task does the work, and meanwhile logs under this call's id."""
        log.info(event, sandbox_id=sandbox.status.sandbox_id)
        return self._errands.get(sandbox, Errands()).for_this_call()

    @contextlib.asynccontextmanager
    async def _then_report(self) -> AsyncGenerator[None]:
        """Whoever hears the answer, good or bad, finds the control plane agreeing with it."""
        try:
            yield
        except RewarmError:
            await self._works.reported()
            raise
        await self._works.reported()
