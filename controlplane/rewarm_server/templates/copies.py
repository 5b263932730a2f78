"""Keeps copies of a template's record in snapshot stores, and brings it back from them."""

import hmac
from collections.abc import Container
from copy import copy

from rewarm._host import v1 as calls
from rewarm._values.text import quote
from rewarm._values.times import seconds
from rewarm.errors import InvalidArgument
from rewarm_server.fleet.bitmaps import Slots
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.templates import StoreRef, Template
from rewarm_server.store.edit import Edit
from rewarm_server.templates import prefetches, versions
from rewarm_server.v1.records_pb2 import TemplateRecord


def revision_of(record: TemplateRecord) -> str:
    """Return text that sorts in the order of changes. A later apply outranks any later build."""
    times = seconds(record.wanted.update_time), record.change_time
    return "-".join(f"{round(time * 1e6):016d}" for time in times)


def find_writers(fleet: Fleet, store: StoreRef, pool: str = "") -> Slots:
    """Return the workers that can save a copy: only those of the template's pool, if it has any."""
    writers = store.find_workers(fleet.workers) & prefetches.find_callable(fleet)
    return writers & fleet.workers.by_pool.of(pool) or writers


def list_due(fleet: Fleet, template: Template) -> list[StoreRef]:
    """List the snapshot stores that a live worker can reach, and whose copy is out of date."""
    revision = _with_key(fleet, revision_of(template.record))
    stale = (entry.store for entry in template.record.copies if entry.revision != revision)
    return [store for store in map(StoreRef.from_record, stale) if find_writers(fleet, store)]


def encode(fleet: Fleet, template: Template) -> calls.SavedTemplate:
    record = copy(template.record)
    del record.copies[:], record.variants[:]
    record.variants.extend(versions.list_in_use(template.record))
    encoded = record.SerializeToString()
    return calls.SavedTemplate(
        template_id=template.id,
        revision=revision_of(record),
        record=encoded,
        is_deleted=template.is_deleted,
        signature=fleet.launch_ids.sign_record(encoded),
    )


def decode(fleet: Fleet, saved: calls.SavedTemplate) -> Template:
    """Parse a copy. It must be signed, or any worker could have every pool run a template."""
    if not hmac.compare_digest(saved.signature, fleet.launch_ids.sign_record(saved.record)):
        problem = "is damaged, or was saved under another admin token; apply the template again"
        message = f"the record of template {quote(saved.template_id)} {problem}"
        raise InvalidArgument("SNAPSHOT_DAMAGED", message)
    return Template(TemplateRecord.FromString(saved.record))


def snapshot_prefix(template_id: str) -> str:
    return f"{template_id[:200]}.template."


def record_saved(
    fleet: Fleet, saved: calls.SavedTemplate, stores: Container[StoreRef], now: float
) -> Edit:
    """Record that these snapshot stores have the copy, and forget the stores that are gone."""
    if (template := fleet.templates.get(saved.template_id)) is None:
        return Edit()
    record, revision = copy(template.record), _with_key(fleet, saved.revision)
    del record.copies[:]
    for entry in template.record.copies:
        store = StoreRef.from_record(entry.store)
        if store in stores:
            record.copies.add(store=entry.store, revision=revision)
        elif store.url or template.is_deleted or store.find_workers(fleet.workers):
            record.copies.append(entry)
    return versions.replace(Edit().essential(), fleet, record, now)


def recover(fleet: Fleet, saved: calls.SavedTemplate, store: StoreRef, now: float) -> Edit:
    """Replace the record with a saved copy that is newer. An older copy becomes due for a save."""
    found = decode(fleet, saved)
    current, revision = fleet.templates.get(found.id) or found, revision_of(found.record)
    record = copy(found.record if revision > revision_of(current.record) else current.record)
    del record.copies[:]
    others = (it for it in current.record.copies if StoreRef.from_record(it.store) != store)
    record.copies.extend(others)
    record.copies.add(store=store.to_record(), revision=_with_key(fleet, revision))
    return versions.replace(Edit().essential(), fleet, record, now)


def _with_key(fleet: Fleet, revision: str) -> str:
    """Add the signing key's fingerprint, so that a new admin token makes every copy due."""
    return f"{revision}-{fleet.launch_ids.sign_record(b'')[:4].hex()}"
