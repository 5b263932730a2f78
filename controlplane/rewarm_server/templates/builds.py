"""Decides where a variant is built, and what the outcome of its build changes."""

from copy import copy

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._host.locations import Location
from rewarm._values import templates
from rewarm._values.text import shorten
from rewarm._values.times import duration, timestamp
from rewarm.errors import NotFound, ResourceExhausted, RewarmError, Unavailable
from rewarm_server.fleet import history, keys
from rewarm_server.fleet.bitmaps import Slots
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.templates import StoreRef, resources_of
from rewarm_server.scheduling import rejections, selection
from rewarm_server.scheduling.selection import Query
from rewarm_server.store.edit import Edit
from rewarm_server.templates import versions
from rewarm_server.v1.records_pb2 import TemplateRecord, VariantRecord

# Only a few variants keep their output, so that a template always fits in a response.
MAX_OUTPUT_BYTES, _MAX_OUTPUTS = 8 * 2**10, 8
# The wait before a retry starts at the first of these seconds, and doubles up to the second.
_BACKOFF = {pb.VARIANT_STATE_FAILED: (10, 3600), pb.VARIANT_STATE_PENDING: (1, 30)}
# A build's sandbox gets this long to pull its image and to store its snapshot.
_TRANSFER_SECONDS = 3600
_FLEET_REASONS = {
    *("HOST_FULL", "HOST_UNFIT", "NO_COMPATIBLE_WORKER", "SNAPSHOT_UNREACHABLE"),
    *("UPLOAD_ABANDONED", "WORKER_GONE"),
    # The last leader, or a worker that shuts down, has stopped one of the build's sandboxes.
    *("SANDBOX_EXISTS", "SANDBOX_NOT_RUNNING"),
}


def begin(
    fleet: Fleet,
    version: pb.Template,
    workers: Slots,
    earlier: VariantRecord,
    now: float,
    tie_breaker: float,
) -> VariantRecord:
    """Choose a builder among these workers of one kind, and return the new variant's record."""
    query = Query(None, resources_of(version)._replace(gpu_count=0), is_launch=True)
    fitting = workers & selection.find_fitting(
        fleet, query, selection.compatible_workers(fleet, query)
    )
    (slot,) = selection.rank(fleet, query, fitting or workers, 1, tie_breaker)
    worker = fleet.workers.by_slot[slot]
    entry = VariantRecord(
        variant=earlier.variant,
        pending_count=earlier.pending_count,
        runtime=worker.runtimes[0].to_record(),
        store=StoreRef.shared_or_own(worker).to_record(),
        format=max(worker.snapshot_formats, default=1),
    )
    variant = entry.variant
    variant.runtime_id, variant.version = worker.default_runtime.id, version.version
    variant.state, variant.worker_id = pb.VARIANT_STATE_BUILDING, worker.id
    variant.ClearField("retry_time")
    if not fitting:
        why = rejections.summarise(rejections.explain_among(fleet, query, workers, worker))
        _back_off(entry, ResourceExhausted("NO_ROOM", f"no worker can build it now: {why}"), now)
    return entry


def build_request(version: pb.Template, variant: pb.Variant) -> pb.CreateSandboxRequest:
    """Describe the sandbox that builds a variant. It has the GPUs' library, but no GPU."""
    request = _request(version, variant.snapshot_id)
    request.worker_id = variant.worker_id
    request.spec.CopyFrom(version.spec)
    if version.spec.resources.gpu_count:
        request.spec.resources.gpu_count = 0
    return request


def trial_request(version: pb.Template, snapshot_id: str) -> pb.CreateSandboxRequest:
    request = _request(version, trial_id(snapshot_id))
    request.snapshot_id, request.pool = snapshot_id, version.pool
    return request


def trial_id(snapshot_id: str) -> str:
    return f"{snapshot_id}.trial"


def succeed(fleet: Fleet, snapshot: pb.Snapshot, now: float) -> Edit:
    """Make a variant READY. Its runtime and store come from the snapshot: workers can change."""
    record, entry = _find(fleet, snapshot.snapshot_id)
    location = Location.parse(snapshot.location)
    if not (entry and location and entry.variant.state == pb.VARIANT_STATE_BUILDING):
        return versions.schedule_clean_up(Edit(), snapshot.snapshot_id, now)
    variant, url = entry.variant, location.store_url
    ready = VariantRecord(
        variant=pb.Variant(
            runtime_id=snapshot.runtime_id,
            snapshot_id=snapshot.snapshot_id,
            state=pb.VARIANT_STATE_READY,
            version=variant.version,
            worker_id=variant.worker_id,
        ),
        runtime=NamedRuntime.from_proto(snapshot.runtime).to_record(),
        store=StoreRef(url, snapshot.store_id, "" if url else variant.worker_id).to_record(),
        location=snapshot.location,
        format=snapshot.format,
        mount_roots=snapshot.mount_roots,
        has_virtual_gpus=snapshot.resources.gpu_virtualized,
    )
    entry.CopyFrom(ready)
    edit = versions.put(Edit(), fleet, record, now)
    detail = f"version {ready.variant.version} is ready for runtime {snapshot.runtime_id}"
    _record_event(edit, fleet, record, entry, pb.EVENT_KIND_TEMPLATE_BUILT, detail, now)
    return edit


def fail(fleet: Fleet, snapshot_id: str, error: RewarmError, output: str, now: float) -> Edit:
    """Record why a build has not succeeded, and when to try it again."""
    record, entry = _find(fleet, snapshot_id)
    if not (entry and entry.variant.state == pb.VARIANT_STATE_BUILDING):
        return versions.schedule_clean_up(Edit(), snapshot_id, now + versions.GRACE_SECONDS)
    _back_off(entry, error, now)
    for other in [it.variant for it in record.variants if it.variant.output][_MAX_OUTPUTS - 1 :]:
        other.output = ""
    entry.variant.output = output
    edit = versions.put(Edit(), fleet, record, now)
    if entry.variant.state == pb.VARIANT_STATE_FAILED:
        detail = f"version {entry.variant.version}: {error}"
        _record_event(edit, fleet, record, entry, pb.EVENT_KIND_TEMPLATE_FAILED, detail, now)
    return edit


def record_damage(fleet: Fleet, snapshot_id: str, worker_id: str, problem: str, now: float) -> Edit:
    """Mark a variant as damaged. Workers that have fetched it keep it; the rest get a new one."""
    edit, (record, entry) = Edit(), _find(fleet, snapshot_id)
    answer = copy(fleet.prefetches.find(fleet.workers.get(worker_id)))
    if snapshot_id in answer.fetched_snapshot_ids:
        answer.fetched_snapshot_ids.remove(snapshot_id)
        edit.put(keys.PREFETCHES + worker_id, answer)
    if entry and entry.variant.state == pb.VARIANT_STATE_READY and not entry.is_damaged:
        entry.is_damaged = True
        entry.variant.error = shorten(f'on worker "{worker_id}": {problem}', 2048)
        detail = f"version {entry.variant.version}: {entry.variant.error}"
        _record_event(edit, fleet, record, entry, pb.EVENT_KIND_TEMPLATE_FAILED, detail, now)
        versions.put(edit, fleet, record, now)
    return edit


def _back_off(entry: VariantRecord, error: RewarmError, now: float) -> None:
    variant = entry.variant
    is_shortage = isinstance(error, Unavailable | ResourceExhausted | NotFound)
    if is_shortage or error.reason in _FLEET_REASONS:
        variant.state, earlier_count = pb.VARIANT_STATE_PENDING, entry.pending_count
        entry.pending_count += 1
    else:
        variant.state, earlier_count = pb.VARIANT_STATE_FAILED, variant.failure_count
        variant.failure_count, entry.pending_count = earlier_count + 1, 0
    variant.error, variant.output = shorten(str(error), 2048), ""
    first, longest = _BACKOFF[variant.state]
    pause = min(first * 2 ** min(earlier_count, 16), longest)
    variant.retry_time.CopyFrom(timestamp(now + pause))


def _request(version: pb.Template, sandbox_id: str) -> pb.CreateSandboxRequest:
    # The timeout ends a sandbox whose build the control plane has lost.
    limit = templates.SETUP_SECONDS + templates.ready_seconds(version) + _TRANSFER_SECONDS
    return pb.CreateSandboxRequest(
        sandbox_id=sandbox_id,
        metadata={protocol.TEMPLATE_LABEL: version.template_id},
        lifecycle=pb.Lifecycle(timeout=duration(limit)),
    )


def _find(fleet: Fleet, snapshot_id: str) -> tuple[TemplateRecord, VariantRecord | None]:
    """Return a copy of the record of the variant's template, and the variant in that."""
    template = fleet.templates.get(fleet.templates.owners.get(snapshot_id, ""))
    record = copy(template.record) if template else TemplateRecord()
    return record, versions.find_variant(record, snapshot_id)


def _record_event(
    edit: Edit,
    fleet: Fleet,
    record: TemplateRecord,
    entry: VariantRecord,
    kind: pb.EventKind.ValueType,
    detail: str,
    now: float,
) -> None:
    worker = fleet.workers.get(entry.variant.worker_id)
    event = pb.Event(
        kind=kind,
        template_id=record.wanted.template_id,
        snapshot_id=entry.variant.snapshot_id,
        worker_id=entry.variant.worker_id,
        pool=worker.pool if worker else "",
        detail=detail,
    )
    history.record(edit, now, event)
