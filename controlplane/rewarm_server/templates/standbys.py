"""Decides which workers keep a template's standbys."""

import zlib
from collections import Counter, defaultdict
from itertools import chain, zip_longest

from rewarm._host import protocol
from rewarm._host import v1 as calls
from rewarm_server.fleet.bitmaps import union
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.templates import Template
from rewarm_server.scheduling import selection
from rewarm_server.scheduling.selection import Query
from rewarm_server.scheduling.variants import VariantChoices

# For each worker's id, its standbys by their variants' snapshot ids.
Assignment = dict[str, dict[str, calls.WantedStandbys]]


def assign(fleet: Fleet) -> Assignment:
    """Spread each template's standbys evenly, as far as its workers have free memory."""
    assignment: Assignment = defaultdict(dict)
    used_bytes = Counter[str]()
    for template in fleet.templates.by_id.values():
        if not (count := template.wanted.standby_count):
            continue
        size, choices = template.resources.memory_bytes, VariantChoices.of(fleet, template)
        places = [
            [worker.id] * min(count, _free_bytes(fleet, worker, used_bytes) // size)
            for worker in _rank_keepers(fleet, template, choices)
        ]
        in_turn = list(filter(None, chain.from_iterable(zip_longest(*places))))
        for worker_id, share in Counter(in_turn[:count]).items():
            variant, runtime_id = choices.choose(fleet.workers.slots[worker_id])
            used_bytes[worker_id] += share * size
            assignment[worker_id][variant.snapshot_id] = calls.WantedStandbys(
                location=variant.location,
                runtime_id=runtime_id,
                resources=template.resources.to_proto(),
                count=share,
            )
    return dict(assignment)


def count_ready(fleet: Fleet, template: Template) -> int:
    counts = (fleet.standbys.ready_counts(it.snapshot_id) for it in template.variants)
    return sum(sum(by_worker.values()) for by_worker in counts)


def explain_shortage(fleet: Fleet, template: Template) -> str:
    """Say why some standbys will not become ready, or return ""."""
    if not template.wanted.standby_count:
        return ""
    for snapshot_id in (variant.snapshot_id for variant in template.variants):
        for worker_id in fleet.standbys.ready_counts(snapshot_id):
            if error := fleet.standbys.records[worker_id].errors.get(snapshot_id):
                return f'worker "{worker_id}" cannot restore a standby: {error}'
    choices = VariantChoices.of(fleet, template)
    if choices.assigned and not _rank_keepers(fleet, template, choices):
        return "no READY worker that can keep its standbys has the memory for one"
    return ""


def _rank_keepers(fleet: Fleet, template: Template, choices: VariantChoices) -> list[Worker]:
    """Rank the workers for the template's standbys. Those that already have some come first."""
    usable = [
        entry
        for entry in choices.assigned
        if not fleet.runtimes.is_retired(entry.variant.stamp.runtime)
    ]
    scope = union(entry.on_default for entry in usable)
    query = choices.narrow(Query(None, is_launch=True, capabilities=[protocol.STANDBYS]))
    compatible = selection.compatible_workers(fleet, query)
    # A standby takes no CPU, but prefer workers with enough free CPU for a start to claim it.
    without_cpu = query._replace(resources=query.resources._replace(cpu_millis=0))
    slots = scope & selection.find_fitting(fleet, query, compatible)
    slots = slots or scope & selection.find_fitting(fleet, without_cpu, compatible)
    keepers = [key for it in usable for key in fleet.standbys.ready_counts(it.variant.snapshot_id)]
    offset, limit = zlib.crc32(template.id.encode()) / 2**32, template.wanted.standby_count
    ranked = selection.rank(fleet, Query(None, holders=keepers), slots, limit, offset)
    return [fleet.workers.by_slot[slot] for slot in ranked]


def _free_bytes(fleet: Fleet, worker: Worker, used_bytes: Counter[str]) -> int:
    return fleet.capacity.free(worker).memory_bytes - used_bytes[worker.id]
