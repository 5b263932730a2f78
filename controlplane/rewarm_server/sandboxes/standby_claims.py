"""Steers a template's start to a worker that has a standby ready.

Best effort: the counts only keep two starts from heading for the same standby. The worker makes the
claim itself, and restores the sandbox as usual if it has no standby after all.
"""

from copy import copy

from rewarm import v1 as pb
from rewarm_server.fleet import keys
from rewarm_server.fleet.model import Resources
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.templates import Template
from rewarm_server.scheduling import selection
from rewarm_server.scheduling.reservations import ReserveSpec
from rewarm_server.store.edit import Edit


def choose_worker(
    fleet: Fleet, template: Template, spec: ReserveSpec, tie_breaker: float, prefer: str
) -> str:
    """Return a worker that fits and has a standby for the start, and otherwise `prefer`."""
    counts = (fleet.standbys.ready_counts(it.snapshot_id) for it in template.variants)
    keepers = [worker_id for each in counts for worker_id, count in each.items() if count]
    if not keepers or prefer in keepers or not _suits(template, spec.request.resources):
        return prefer
    query, _ = spec.variant_query(fleet)
    fitting = selection.find_fitting(fleet, query, selection.compatible_workers(fleet, query))
    slots = fitting & fleet.workers.slots_of(keepers)
    ranked = selection.rank(fleet, query, slots, 1, tie_breaker)
    return fleet.workers.by_slot[ranked[0]].id if ranked else prefer


def count_claim(edit: Edit, fleet: Fleet, template: Template, sandbox: pb.Sandbox) -> None:
    """Deduct the standby that this placed sandbox will claim, if its worker has one."""
    worker_id, snapshot_id = sandbox.worker_id, sandbox.snapshot_id
    has_one = fleet.standbys.ready_counts(snapshot_id).get(worker_id)
    if has_one and sandbox.start == pb.START_KIND_WARM and _suits(template, sandbox.resources):
        record = copy(fleet.standbys.records[worker_id])
        record.ready_counts[snapshot_id] -= 1
        edit.put(keys.STANDBYS + worker_id, record)


def _suits(template: Template, resources: pb.Resources) -> bool:
    return Resources.from_proto(resources) == template.resources
