"""Copies of templates' records in a snapshot store, from which a reindex brings them back.

NAMESPACE/.templates/ID/REVISION            a SavedTemplate; the revision that sorts last counts
NAMESPACE/.templates/ID/REVISION.deleted    the same, for a template that has been deleted
"""

import time
from collections.abc import AsyncIterator

from rewarm._host import v1 as calls
from rewarm._values.ids import ID_RULE, is_id
from rewarm.errors import InvalidArgument
from rewarm_worker.snapshots import markers
from rewarm_worker.snapshots.object_store import ObjectStore
from rewarm_worker.system import records

_DELETED = ".deleted"


async def save(store: ObjectStore, namespace: str, template: calls.SavedTemplate) -> None:
    """Store a revision of a template, in place of the earlier ones."""
    if not all(map(is_id, (namespace, template.template_id, template.revision))):
        raise InvalidArgument.of([("template", f"its namespace, id and revision {ID_RULE}")])
    folder = f"{_prefix(namespace)}/{template.template_id}"
    name = template.revision + (_DELETED if template.is_deleted else "")
    await store.put_revision(folder, name, records.dumps(template).encode())


async def describe_all(
    store: ObjectStore, namespace: str
) -> AsyncIterator[calls.ManifestsResponse]:
    """Yield each template's latest revision."""
    prefix = _prefix(namespace)
    names = sorted([name async for name, _ in store.list(prefix)])
    for name in {name.partition("/")[0]: name for name in names}.values():
        # Only a control plane that has the template can have replaced a revision since the listing.
        if (encoded := await store.read(f"{prefix}/{name}")) is not None:
            try:
                yield calls.ManifestsResponse(template=records.loads(calls.SavedTemplate, encoded))
            except records.Unreadable as error:
                yield calls.ManifestsResponse(problem=f"{prefix}/{name} {error}")


async def expire_deleted(store: ObjectStore, namespace: str) -> None:
    prefix, oldest = _prefix(namespace), time.time() - markers.RETENTION_SECONDS
    # Sorted, so that a deletion's record is removed after the earlier revisions that it overrules.
    listed = sorted([entry async for entry in store.list(prefix)])
    latest = {name.partition("/")[0]: (name, written) for name, written in listed}
    for name, _ in listed:
        last, written = latest[name.partition("/")[0]]
        if last.endswith(_DELETED) and written < oldest:
            await store.delete(f"{prefix}/{name}")


def _prefix(namespace: str) -> str:
    return f"{namespace}/.templates"
