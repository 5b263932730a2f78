"""Applies and deletes templates, and has workers save their records and fetch their variants."""

import asyncio
import contextlib
from collections.abc import Sequence

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._host import v1 as calls
from rewarm._rpc import statuses
from rewarm._system import tasks
from rewarm.errors import RewarmError, Unavailable
from rewarm_server.fleet import keys
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.templates import StoreRef, Template, answered_ids
from rewarm_server.operations.context import Namespace
from rewarm_server.store.edit import Edit
from rewarm_server.templates import builds, copies, rollout, versions
from rewarm_server.v1.records_pb2 import PrefetchRecord, TemplateRecord
from rewarm_server.worker_clients import WorkerUnreachable

_MAX_WORKERS_TRIED, _SAVE_SECONDS, _CALL_SECONDS = 3, 10, 60
_CONCURRENT_SAVES = 16


async def apply(namespace: Namespace, request: pb.ApplyTemplateRequest) -> None:
    mirror = namespace.mirror
    fleet, draft = await mirror.latest(), Template(TemplateRecord(wanted=request.template))
    rollout.check_mounts(fleet, draft)
    targets = rollout.find_targets(fleet, draft, draft.wanted)
    builders = fleet.workers.choose_random(targets, _MAX_WORKERS_TRIED)
    digest, worker = await _resolve_on_any(namespace, builders, request.template.spec)
    store = StoreRef.shared_or_own(worker) if worker else None
    await mirror.write(lambda fleet: versions.apply(fleet, request, digest, store, mirror.now()))
    await _try_save(namespace, draft.id)


async def delete(namespace: Namespace, template_id: str) -> bool:
    mirror = namespace.mirror
    deleted = await mirror.transact(lambda fleet: versions.delete(fleet, template_id, mirror.now()))
    await _try_save(namespace, template_id)
    return deleted


async def resolve_root(namespace: Namespace, worker: Worker, spec: pb.SandboxSpec) -> str:
    """Return the digest that the spec's image or rootfs has now, as this worker sees it."""
    request = calls.ResolveRootRequest(image=spec.image, rootfs=spec.rootfs)
    async with namespace.worker_clients.connect(worker) as client:
        return (await client.call(request, calls.ResolveRootResponse)).digest


async def save(namespace: Namespace, template_id: str) -> None:
    """Bring the template's copies up to date, recording that in one write. Raise on a failure."""
    mirror = namespace.mirror
    template = mirror.view.templates.get(template_id)
    if not (template and (due := copies.list_due(mirror.view, template))):
        return
    saved, pending, done = copies.encode(mirror.view, template), iter(due), set[StoreRef]()

    async def save_pending() -> None:
        for store in pending:
            with contextlib.suppress(RewarmError):
                await _save_in(namespace, saved, store, template.pool)
                done.add(store)

    await asyncio.gather(*(save_pending() for _ in due[:_CONCURRENT_SAVES]))
    if done:
        await mirror.write(lambda fleet: copies.record_saved(fleet, saved, done, mirror.now()))
    if len(done) < len(due):
        raise Unavailable("SNAPSHOT_UNREACHABLE", "some of the template's copies were not saved")


async def prefetch(namespace: Namespace, worker: Worker, request: calls.PrefetchRequest) -> None:
    """Have the worker fetch variants, and record which it has. Raise if some are left."""
    mirror = namespace.mirror
    async with namespace.worker_clients.connect(worker) as client:
        response = await client.call(request, calls.PrefetchResponse)
    asked = {location.rsplit("/", 2)[1] for location in request.locations}
    record = PrefetchRecord(
        local_store_id=worker.local_store_id,
        fetched_snapshot_ids=sorted(asked.intersection(response.fetched_snapshot_ids)),
        skipped_snapshot_ids=sorted(asked.intersection(response.skipped_snapshot_ids)),
    )
    if record != mirror.view.prefetches.find(worker):
        key = keys.PREFETCHES + worker.id
        edit = Edit().put(key, record) if answered_ids(record) else Edit().delete(key)
        await mirror.write(lambda _: edit)
    for snapshot_id in asked.intersection(response.damaged):
        await record_damage(namespace, snapshot_id, worker.id, response.damaged[snapshot_id])
    if asked.difference(answered_ids(record)):
        raise Unavailable("SNAPSHOT_UNREACHABLE", "the worker could not fetch some variants")


async def record_damage(
    namespace: Namespace, snapshot_id: str, worker_id: str, problem: str
) -> None:
    mirror = namespace.mirror
    await mirror.write(
        lambda fleet: builds.record_damage(fleet, snapshot_id, worker_id, problem, mirror.now())
    )


async def _save_in(
    namespace: Namespace, saved: calls.SavedTemplate, store: StoreRef, pool: str
) -> None:
    fleet = namespace.mirror.view
    request = calls.SaveTemplateRequest(
        namespace=namespace.name, template=saved, store_url=store.url
    )
    writers = copies.find_writers(fleet, store, pool)
    for worker in fleet.workers.choose_random(writers, _MAX_WORKERS_TRIED):
        with contextlib.suppress(WorkerUnreachable):
            async with namespace.worker_clients.connect(worker) as client:
                await client.call(request, calls.SaveTemplateResponse, _CALL_SECONDS)
            return
    raise Unavailable("SNAPSHOT_UNREACHABLE", "no worker can reach the snapshot store")


async def _resolve_on_any(
    namespace: Namespace, workers: Sequence[Worker], spec: pb.SandboxSpec
) -> tuple[str, Worker | None]:
    """Return the digest and the worker that has resolved it, or "" if none can be reached."""
    refusal = None
    for worker in workers:
        try:
            return await resolve_root(namespace, worker, spec), worker
        except WorkerUnreachable:
            continue
        except RewarmError as error:
            refusal = statuses.with_message(error, f'on worker "{worker.id}": {error}')
            if error.reason not in protocol.HOST_REFUSALS:
                break
    if refusal:
        raise refusal
    return "", None


async def _try_save(namespace: Namespace, template_id: str) -> None:
    """Wait briefly for the copies. The leader retries any that fail."""
    with contextlib.suppress(RewarmError):
        await tasks.finishes_within(_SAVE_SECONDS, save(namespace, template_id))
