"""Decides what applying or deleting a template changes, and writes its record."""

from collections.abc import Iterator
from copy import copy

from rewarm import v1 as pb
from rewarm._values.times import seconds, timestamp
from rewarm.errors import ResourceExhausted
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.templates import IN_USE, StoreRef, Template
from rewarm_server.sandboxes import records, specs
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import TemplateRecord, VariantRecord

MAX_TEMPLATES, MAX_TEMPLATE_BYTES = 10_000, 256 * 2**10
# A variant's snapshot stays this long, since a scheduler may just have been given its id.
GRACE_SECONDS = 10
_DEFINITION = (
    *("template_id", "spec", "setup", "ready_command"),
    *("pool", "ready_timeout", "standby_count"),
)


def faults(template: pb.Template) -> Iterator[specs.Fault]:
    spec, resources = template.spec, template.spec.resources
    if template.HasField("spec"):
        yield from specs.faults(pb.CreateSandboxRequest(spec=spec))
    if spec.sandbox_class == "container":
        yield "spec.sandbox_class", "must be gvisor or microvm, since a template needs snapshots"
    if resources.gpu_count and not resources.gpu_virtualized:
        yield "spec.resources.gpu_virtualized", "is required, since physical GPUs prevent snapshots"
    if resources.gpu_count and template.standby_count:
        yield "standby_count", "must be 0 with GPUs, which a sandbox gets as it is restored"
    if spec.sandbox_class == "microvm" and template.standby_count:
        yield "standby_count", "must be 0 for the class microvm, which has no standbys"
    for index, mount in enumerate(spec.mounts):
        if not (mount.read_only or mount.shared):
            yield f"spec.mounts[{index}]", "must be read_only or shared: every sandbox mounts it"
    for index, line in enumerate(template.setup):
        yield from specs.string_faults(f"setup[{index}]", line)
    yield from specs.command_faults("ready_command", template.ready_command)
    if definition_of(template).ByteSize() > MAX_TEMPLATE_BYTES:
        yield "", "takes more than 256 KiB"


def definition_of(template: pb.Template) -> pb.Template:
    """Return the fields that a user sets."""
    given = {field.name: value for field, value in template.ListFields()}
    return pb.Template(**{name: given[name] for name in _DEFINITION if name in given})


def apply(
    fleet: Fleet, request: pb.ApplyTemplateRequest, digest: str, store: StoreRef | None, now: float
) -> Edit:
    """Store the template with its image's digest, and have a copy saved in `store`."""
    wanted = definition_of(request.template)
    old = fleet.templates.get(wanted.template_id) or Template(TemplateRecord())
    if old.is_deleted and len(fleet.templates.by_id) >= MAX_TEMPLATES:
        message = f"the namespace has {MAX_TEMPLATES:,} templates; delete some"
        raise ResourceExhausted("TOO_MANY_TEMPLATES", message)
    wanted.image_digest, wanted.version = digest, old.record.last_version + 1
    for version in () if request.rebuild else old.versions:
        if _builds_the_same(version, wanted):
            wanted.image_digest, wanted.version = version.image_digest or digest, version.version
            break
    wanted.update_time.CopyFrom(timestamp(_next_update_time(old, now)))
    record = TemplateRecord(
        wanted=wanted,
        last_version=max(old.record.last_version, wanted.version),
        copies=old.record.copies,
    )
    if wanted.version != old.serving.version and old.find_variants(
        old.serving, pb.VARIANT_STATE_READY
    ):
        record.serving.CopyFrom(old.serving)
        record.serving.pool = wanted.pool
    # Without its record, a failed variant is built again at once.
    record.variants.extend(
        entry
        for entry in old.record.variants
        if entry.variant.version in (wanted.version, record.serving.version)
        and entry.variant.snapshot_id in fleet.templates.owners
    )
    if store:
        add_copies(record, [store])
    return put(Edit(), fleet, record, now)


def delete(fleet: Fleet, template_id: str, now: float) -> tuple[Edit, bool]:
    """Record a deletion, also of an unknown id, which a reindex may be about to bring back."""
    table = fleet.templates
    old = table.get(template_id) or Template(TemplateRecord())
    if old.is_deleted and (old.id or len(table.deleted) >= MAX_TEMPLATES):
        return Edit(keys.TEMPLATES + template_id), False
    deletion = pb.Template(
        template_id=template_id, update_time=timestamp(_next_update_time(old, now))
    )
    record = TemplateRecord(wanted=deletion, copies=old.record.copies)
    return put(Edit().essential(), fleet, record, now), not old.is_deleted


def pin(fleet: Fleet, version: pb.Template, digest: str, now: float) -> Edit:
    """Give a version its image's digest, unless another build has done so first."""
    record = copy(fleet.templates.find(version.template_id).record)
    # Version numbers start again after a deletion.
    is_same = record.wanted.version == version.version and record.wanted.spec == version.spec
    if not is_same or record.wanted.image_digest:
        return Edit(keys.TEMPLATES + version.template_id)
    record.wanted.image_digest = digest
    return put(Edit(), fleet, record, now)


def put(edit: Edit, fleet: Fleet, record: TemplateRecord, now: float) -> Edit:
    """Write a changed record, and make its saved copies due if a field in them has changed."""
    old = (fleet.templates.get(record.wanted.template_id) or Template(TemplateRecord())).record
    is_due = _copied_fields(record) != _copied_fields(old)
    record.change_time = max(now, old.change_time + 0.001) if is_due else old.change_time
    return replace(edit, fleet, record, now)


def replace(edit: Edit, fleet: Fleet, record: TemplateRecord, now: float) -> Edit:
    """Write the record, and schedule the clean-up of each variant that has changed its state."""
    old = fleet.templates.get(template_id := record.wanted.template_id)
    states = {entry.variant.snapshot_id: entry.variant.state for entry in record.variants}
    for variant in old.variants if old else ():
        is_owned = variant.snapshot_id in fleet.templates.owners
        if is_owned and states.get(variant.snapshot_id) != variant.state:
            grace = GRACE_SECONDS if variant.state == pb.VARIANT_STATE_READY else 0
            schedule_clean_up(edit, variant.snapshot_id, now + grace)
    add_copies(record, [StoreRef.from_record(entry.store) for entry in list_in_use(record)])
    key, is_deleted = keys.TEMPLATES + template_id, not record.wanted.HasField("spec")
    return edit.put(key, record).lease(key, records.STOP_TTL if is_deleted else None)


def schedule_clean_up(edit: Edit, snapshot_id: str, time: float) -> Edit:
    """Schedule the stop of a build's sandboxes, and the deletion of its snapshot if unused."""
    return edit.put(keys.UNUSED + snapshot_id, repr(time).encode())


def find_due_clean_ups(fleet: Fleet, now: float) -> set[str]:
    """Return the snapshots whose clean-up is due, except those that a sandbox is starting from."""
    due = {key for key, time in fleet.templates.unused.items() if time <= now}
    for reservation in fleet.reservations.values() if due else ():
        sandbox_id, snapshot_id = reservation.sandbox_id, reservation.snapshot_id
        is_users = snapshot_id in due and not sandbox_id.startswith(snapshot_id)
        if is_users and _is_starting(fleet, sandbox_id):
            due.remove(snapshot_id)
    return due


def add_copies(record: TemplateRecord, stores: list[StoreRef]) -> None:
    known = {StoreRef.from_record(entry.store) for entry in record.copies}
    for store in sorted(set(stores) - known):
        record.copies.add(store=store.to_record())


def find_variant(record: TemplateRecord, snapshot_id: str) -> VariantRecord | None:
    return next((it for it in record.variants if it.variant.snapshot_id == snapshot_id), None)


def list_in_use(record: TemplateRecord) -> list[VariantRecord]:
    return [entry for entry in record.variants if entry.variant.state in IN_USE]


def _is_starting(fleet: Fleet, sandbox_id: str) -> bool:
    record = fleet.sandboxes.get(sandbox_id)
    is_launching = record is not None and record.sandbox.state == pb.SANDBOX_STATE_STARTING
    return is_launching or sandbox_id not in fleet.reporters


def _copied_fields(record: TemplateRecord) -> tuple[object, ...]:
    in_use = [(it.variant.snapshot_id, it.variant.state) for it in list_in_use(record)]
    return record.wanted, record.serving, in_use


def _builds_the_same(old: pb.Template, new: pb.Template) -> bool:
    digests = {old.image_digest, new.image_digest} - {""}
    return len(digests) < 2 and all(
        getattr(old, name) == getattr(new, name) for name in ("spec", "setup", "ready_command")
    )


def _next_update_time(old: Template, now: float) -> float:
    """Return a time after the last update, since replicas' clocks differ slightly."""
    return max(now, seconds(old.wanted.update_time) + 0.001)
