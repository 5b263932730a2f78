"""The handlers of HostService. Each is named after its RPC: `launch` serves Launch."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from copy import copy

import structlog

from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._host.locations import Location
from rewarm._values.sandboxes import is_suspended
from rewarm.errors import Aborted, InvalidArgument, NotFound, RewarmError
from rewarm_worker.api import manifests
from rewarm_worker.api.reporter import Reporter
from rewarm_worker.sandboxes import guest_calls, handover, prefetching, rootfs, tunnels
from rewarm_worker.sandboxes.context import WorkerContext
from rewarm_worker.sandboxes.handover import parse_location
from rewarm_worker.sandboxes.manager import SandboxManager
from rewarm_worker.snapshots import saved_templates
from rewarm_worker.snapshots.gc import SnapshotGc
from rewarm_worker.system import logs

log = structlog.get_logger()


class HostService:
    def __init__(
        self, context: WorkerContext, manager: SandboxManager, reporter: Reporter, gc: SnapshotGc
    ) -> None:
        self._context = context
        self._manager = manager
        self._reporter = reporter
        self._gc = gc

    async def ping(self, request: calls.PingRequest) -> calls.PingResponse:
        if sandbox := self._manager.sandboxes.get(request.launch_id):
            sandbox.touch()
            if sandbox.is_handing_over:
                raise sandbox.moving_error()
        return calls.PingResponse()

    async def launch(self, request: calls.LaunchRequest) -> calls.LaunchResponse:
        sandbox = self._manager.launch(request)
        sandbox.log.info("launching")
        async with self._report_after():
            await sandbox.wait_started()
        status = sandbox.status
        origin = {"source": status.source, "snapshot_id": status.snapshot_id}
        sandbox.log.info("started", warm=status.start == pb.START_KIND_WARM, **origin)
        return calls.LaunchResponse(sandbox=status)

    async def inspect(self, request: calls.InspectRequest) -> calls.InspectResponse:
        sandbox = self._manager.find(request.launch_id)
        status = copy(sandbox.status)
        status.progress.CopyFrom(sandbox.progress)
        return calls.InspectResponse(sandbox=status)

    async def exec(self, request: calls.ExecRequest) -> AsyncGenerator[calls.ExecResponse]:
        sandbox = await self._manager.wait_for_launch(request.launch_id)
        # The command is not logged, since it can hold secrets.
        sandbox.log.info("executing")
        options = copy(request.options)
        options.command[:] = request.command
        async with contextlib.aclosing(guest_calls.execute(sandbox, options)) as outputs:
            async for output in outputs:
                yield calls.ExecResponse(output=output)

    async def guest(self, request: calls.GuestRequest) -> calls.GuestResponse:
        if (name := request.WhichOneof("request")) is None:
            raise InvalidArgument.of([("request", "is missing, or this worker does not know it")])
        sandbox = await self._manager.wait_for_launch(request.launch_id)
        rpc = name.title().replace("_", "")
        async with guest_calls.connect_counted(sandbox, rpc, sandbox.unary_calls) as client:
            # The client's methods have the names of the request's fields.
            response = await getattr(client, name)(getattr(request, name))
        return calls.GuestResponse(**{name: response})

    async def attach(self, request: calls.AttachRequest) -> AsyncGenerator[calls.AttachResponse]:
        sandbox = await self._manager.wait_for_launch(request.launch_id)
        async with (
            guest_calls.connect(sandbox, "AttachProcess") as client,
            contextlib.aclosing(client.attach_process(request.request)) as outputs,
        ):
            async for output in outputs:
                yield calls.AttachResponse(output=output)

    async def read(self, request: calls.ReadRequest) -> AsyncGenerator[calls.ReadResponse]:
        sandbox = await self._manager.wait_for_launch(request.launch_id)
        async with (
            guest_calls.connect_counted(sandbox, "ReadFile", sandbox.transfers) as client,
            contextlib.aclosing(client.read_file(request.request)) as outputs,
        ):
            async for output in outputs:
                yield calls.ReadResponse(output=output)

    async def write(self, requests: AsyncIterator[calls.WriteRequest]) -> calls.WriteResponse:
        first = await anext(requests, calls.WriteRequest())
        sandbox = await self._manager.wait_for_launch(first.launch_id)
        async with (
            guest_calls.connect_counted(sandbox, "WriteFile", sandbox.transfers) as client,
            contextlib.aclosing(_until_commit(first, requests)) as chunks,
        ):
            return calls.WriteResponse(output=await client.write_file(chunks))

    async def tunnel(
        self, requests: AsyncIterator[calls.TunnelRequest]
    ) -> AsyncGenerator[calls.TunnelResponse]:
        first = await anext(requests, calls.TunnelRequest())
        sandbox = await self._manager.wait_for_launch(first.launch_id)
        async with contextlib.aclosing(tunnels.relay(sandbox, first, requests)) as responses:
            async for response in responses:
                yield response

    async def logs(self, request: calls.LogsRequest) -> AsyncGenerator[calls.LogsResponse]:
        if request.location:
            tail = await self._context.snapshots.read_log(parse_location(request.location))
            for piece in logs.parse(tail):
                yield calls.LogsResponse(output=piece)
            return
        sandbox = await self._manager.wait_for_launch(request.launch_id)
        sandbox.log.info("reading its log")
        pieces = logs.read(sandbox.folder.path, lambda: request.follow and not sandbox.is_gone)
        async with contextlib.aclosing(pieces), self._report_after():
            async for piece in pieces:
                yield calls.LogsResponse(output=piece)
        if sandbox.status.HasField("handover"):
            yield calls.LogsResponse(is_handed_over=True)

    async def checkpoint(self, request: calls.CheckpointRequest) -> calls.CheckpointResponse:
        async with self._report_after():
            sandbox = self._manager.find(request.launch_id)
            sandbox.log.info("checkpointing")
            await sandbox.checkpoint(request.request)
        sandbox.log.info("checkpointed", snapshot_id=request.request.snapshot_id)
        return calls.CheckpointResponse()

    async def stop(self, request: calls.StopRequest) -> calls.StopResponse:
        try:
            sandbox = self._manager.find(request.launch_id)
        except NotFound:
            self._manager.cancel_launch(request.launch_id)
            raise
        async with self._report_after():
            sandbox.log.info("stopping")
            await sandbox.stop(request.grace_seconds)
        return calls.StopResponse(sandbox=sandbox.status)

    async def store_root(self, request: calls.StoreRootRequest) -> calls.StoreRootResponse:
        sandbox = self._manager.find(request.launch_id)
        await sandbox.wait_started()
        root = await rootfs.keep_stored(sandbox, self._context.snapshots.store)
        return calls.StoreRootResponse(root=root)

    async def fetch_root(self, request: calls.FetchRootRequest) -> calls.FetchRootResponse:
        await prefetching.prefetch_root(self._context, request.namespace, request.root)
        return calls.FetchRootResponse()

    async def hand_over(self, request: calls.HandOverRequest) -> calls.HandOverResponse:
        async with self._report_after():
            sandbox = self._manager.find(request.launch_id)
            sandbox.log.info("handing over", is_suspend=request.is_suspend)
            await handover.hand_over(sandbox, request)
        sandbox.log.info("handed over", snapshot_id=request.snapshot_id)
        return calls.HandOverResponse()

    async def thaw(self, request: calls.ThawRequest) -> calls.ThawResponse:
        async with self._report_after():
            sandbox = self._manager.find(request.launch_id)
            sandbox.log.info("thawing")
            await handover.thaw(sandbox, request)
        return calls.ThawResponse()

    async def update(self, request: calls.UpdateRequest) -> calls.UpdateResponse:
        wanted = request.sandbox
        if is_suspended(wanted):
            snapshot = handover.open_snapshot(self._context, wanted.handover.location)
            await snapshot.save_suspension(wanted)
        else:
            async with self._report_after():
                await handover.update(await self._manager.wait_for_launch(wanted.launch_id), wanted)
        return calls.UpdateResponse()

    async def discard(self, request: calls.DiscardRequest) -> calls.DiscardResponse:
        location = parse_location(request.location)
        await self._context.uploads.discard_earlier(location)
        await self._context.snapshots.discard(location)
        log.info("discarded a snapshot's files", location=str(location))
        return calls.DiscardResponse()

    async def manifests(self, request: calls.ManifestsRequest) -> manifests.ManifestStream:
        if request.location:
            yield await manifests.describe_one(self._context, parse_location(request.location))
            return
        async for response in manifests.describe_all(self._context, request):
            yield response

    async def resolve_root(self, request: calls.ResolveRootRequest) -> calls.ResolveRootResponse:
        return calls.ResolveRootResponse(digest=await rootfs.resolve(self._context, request))

    async def save_template(self, request: calls.SaveTemplateRequest) -> calls.SaveTemplateResponse:
        store = self._context.snapshots.store_of(Location(request.store_url, "", "", ""))
        await saved_templates.save(store, request.namespace, request.template)
        return calls.SaveTemplateResponse()

    async def prefetch(self, request: calls.PrefetchRequest) -> calls.PrefetchResponse:
        return await prefetching.prefetch_variants(self._context, request)

    async def keep_standbys(self, request: calls.KeepStandbysRequest) -> calls.KeepStandbysResponse:
        return self._manager.standbys.keep(request)

    async def sweep(self, request: calls.SweepRequest) -> calls.SweepResponse:
        await self._gc.sweep(request.namespace)
        return calls.SweepResponse()

    @contextlib.asynccontextmanager
    async def _report_after(self) -> AsyncGenerator[None]:
        """Send a report before the response or the error, so the control plane is up to date."""
        try:
            yield
        except RewarmError:
            await self._reporter.flush()
            raise
        await self._reporter.flush()


async def _until_commit(
    first: calls.WriteRequest, rest: AsyncIterator[calls.WriteRequest]
) -> AsyncGenerator[pb.WriteFileRequest]:
    """Yield the caller's messages. Raise if the stream ends without a commit."""
    message: calls.WriteRequest | None = first
    while message is not None:
        if message.HasField("request"):
            yield message.request
        if message.commit:
            return
        message = await anext(rest, None)
    raise Aborted("WRITE_INCOMPLETE", "the stream ended without a commit, so nothing was written")
