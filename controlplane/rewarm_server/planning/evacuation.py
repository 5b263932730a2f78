"""Decides where each sandbox goes when its worker is emptied. Plans and evacuations both use this.

The largest sandboxes choose first, and each takes the first worker by id that has capacity left.
This choice is stable: carrying out any of its moves, in any order, leaves the others as they were.
So an evacuation can ask again at any time, and on an unchanged fleet it does what the plan said.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rewarm import v1 as pb
from rewarm._values.sandboxes import describe_gpu_connection, has_ended
from rewarm._values.text import format_enum
from rewarm.errors import RewarmError
from rewarm_server.fleet import zone_capacity
from rewarm_server.fleet.bitmaps import Slots, union
from rewarm_server.fleet.capacity_index import Usage
from rewarm_server.fleet.model import Resources
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.zone_index import ZoneGpus
from rewarm_server.sandboxes import intents, records
from rewarm_server.scheduling import rejections, selection
from rewarm_server.scheduling.selection import Query
from rewarm_server.time_slicing import collect_in_slices
from rewarm_server.v1.records_pb2 import INTENT_CAUSE_EVACUATION, Intent, SandboxRecord

_NO_OTHER_RUNTIME = "no worker has another default runtime; upgrade runsc"


class Outcome(NamedTuple):
    worker_id: str
    sandbox_id: str
    stuck_reason: str = ""
    target_id: str = ""
    """This can be set although the sandbox is stuck, if its move has failed and will be retried."""
    need: str = ""
    """Why the sandbox must leave its runtime, and so reboot. This is empty for a move."""


class Mover(NamedTuple):
    outcome: Outcome
    query: Query | None = None
    """This is None if the outcome does not depend on capacity."""


def evacuating_workers(fleet: Fleet) -> Slots:
    return union(fleet.workers.drained_by(drain) for drain in fleet.evacuations.values())


async def forecast(fleet: Fleet, leaving: Slots) -> list[Outcome]:
    """Return the outcomes for these workers, and for those that are being evacuated already."""
    evacuating = evacuating_workers(fleet)
    movers = await collect_in_slices(_iter_movers(fleet, leaving | evacuating, evacuating))
    leaving_workers = fleet.workers.in_slots(leaving & fleet.workers.all_slots)
    return await assign_targets(fleet, movers, [worker.id for worker in leaving_workers])


async def assign_targets(
    fleet: Fleet, movers: list[Mover], excluded_ids: list[str]
) -> list[Outcome]:
    movers.sort(key=_size_order)
    return await collect_in_slices(map(_Targets(fleet, excluded_ids).assign, movers))


def _size_order(mover: Mover) -> tuple[int, int, str]:
    size = mover.query.resources if mover.query else Resources()
    return -size.memory_bytes, -size.cpu_millis, mover.outcome.sandbox_id


def _iter_movers(fleet: Fleet, slots: Slots, evacuating: Slots) -> Iterator[Mover]:
    for slot in slots:
        if worker := fleet.workers.by_slot.get(slot):
            for sandbox_id in fleet.capacity.sandbox_ids(worker.id):
                yield _describe(fleet, Outcome(worker.id, sandbox_id), slot in evacuating)


def _describe(fleet: Fleet, outcome: Outcome, is_evacuating: bool) -> Mover:
    record = fleet.sandboxes.get(outcome.sandbox_id) or SandboxRecord()
    launch = record.sandbox
    if target_id := find_chosen_target(fleet, record, outcome.worker_id):
        return Mover(outcome._replace(target_id=target_id))
    if why := why_not_running(fleet, record, outcome.worker_id):
        return Mover(outcome._replace(stuck_reason=why))
    if refusal := intents.why_not_movable(fleet, launch):
        return Mover(outcome._replace(stuck_reason=str(refusal)))
    try:
        requirements = intents.running_requirements(fleet, launch)
    except RewarmError as error:
        return Mover(outcome._replace(stuck_reason=str(error)))
    if is_evacuating and record.failure.cause == INTENT_CAUSE_EVACUATION:
        why = f"{records.describe_failure(record.failure)}; it will be tried again"
        outcome = outcome._replace(stuck_reason=why)
    query = intents.reserve_spec(launch, Intent(), requirements, []).query()
    held_zone_ids = zone_capacity.zones_holding(fleet, outcome.sandbox_id)
    return Mover(outcome, query._replace(held_zone_ids=held_zone_ids))


def find_chosen_target(fleet: Fleet, record: SandboxRecord, worker_id: str) -> str:
    """Return where the sandbox is already moving from this worker, or has just moved, if so."""
    if record.sandbox.worker_id == worker_id:
        return record.intent.target.worker_id
    ending = (stop.sandbox for stop in fleet.stops.of_sandbox(record.sandbox.sandbox_id))
    is_frozen_here = any(it.worker_id == worker_id and it.HasField("handover") for it in ending)
    return record.sandbox.worker_id if is_frozen_here else ""


def why_not_running(fleet: Fleet, record: SandboxRecord, worker_id: str) -> str:
    """Return why the sandbox on this worker is in no state for a handover, or "" if it is."""
    launch = record.sandbox
    if record.intent.target.worker_id == worker_id:
        return "it is starting"
    if launch.worker_id != worker_id or has_ended(launch):
        return "CreateSandbox did not start it, or a later launch has its id"
    if fleet.worker(worker_id).lost_time:
        return "its worker is LOST"
    if records.is_stopped(record, launch):
        return "it is stopping"
    if launch.state not in (pb.SANDBOX_STATE_RUNNING, pb.SANDBOX_STATE_CHECKPOINTING):
        return f"it is {format_enum(pb.SandboxState, launch.state)}"
    node = launch.constraints.gpu_connection
    return describe_gpu_connection(node) if node else ""


class _Targets:
    """The workers that stay, and the capacity that the moves so far would take from each."""

    def __init__(self, fleet: Fleet, leaving_ids: list[str]) -> None:
        self._fleet = fleet
        self._leaving_ids = leaving_ids
        self._taken = defaultdict[str, Usage](Usage)
        self._taken_gpus = Counter[ZoneGpus]()
        # For each kind of sandbox: the workers that may still fit, last id first, or why none will.
        self._choices: dict[Query, tuple[list[str], str]] = {}

    def assign(self, mover: Mover) -> Outcome:
        if mover.query is None:
            return mover.outcome
        query = mover.query._replace(excluded=()).frozen()
        if query not in self._choices:
            self._choices[query] = self._list_choices(query._replace(excluded=self._leaving_ids))
        worker_ids, why_none = self._choices[query]
        while worker_ids:
            amounts = zip(self._taken[worker_ids[-1]], Usage.of(query.resources), strict=True)
            taken = Usage(*map(sum, amounts))
            if self._fits(worker_ids[-1], taken) and self._take_gpus(worker_ids[-1], query):
                self._taken[worker_ids[-1]] = taken
                return mover.outcome._replace(target_id=worker_ids[-1])
            worker_ids.pop()
        return mover.outcome._replace(stuck_reason=why_none)

    def _list_choices(self, query: Query) -> tuple[list[str], str]:
        fleet = self._fleet
        compatible = selection.compatible_workers(fleet, query)
        if slots := selection.find_fitting(fleet, query, compatible):
            worker_ids = [worker.id for worker in fleet.workers.in_slots(slots)]
            worker_ids.sort(reverse=True)
            return worker_ids, "no worker has room for it once the other sandboxes have moved"
        leaving = fleet.workers.slots_of(query.excluded) | evacuating_workers(fleet)
        others = fleet.workers.all_slots - leaving
        if not others:
            return [], "there is no other worker" if query.runtime else _NO_OTHER_RUNTIME
        example = fleet.workers.by_slot[others.min()]
        rejected = rejections.explain_among(fleet, query, others, example)
        who = "no other worker can restore" if query.runtime else "no worker can reboot"
        return [], f"{who} it: {rejections.summarise(rejected)}"

    def _take_gpus(self, worker_id: str, query: Query) -> bool:
        """Take virtual GPUs for a move to another zone. Return False if too few are left."""
        fleet, wanted = self._fleet, query.resources
        if not (wanted.gpu_virtualized and wanted.gpu_count and (zones := fleet.zones)):
            return True
        zone_id = zones.zone_of(fleet, fleet.workers.get(worker_id))
        if zone_id in query.held_zone_ids:
            return True
        gpus = zone_id, zones.naming.gpu_type(wanted.gpu_type)
        if self._taken_gpus[gpus] + wanted.gpu_count > zone_capacity.count_free(fleet, *gpus):
            return False
        self._taken_gpus[gpus] += wanted.gpu_count
        return True

    def _fits(self, worker_id: str, taken: Usage) -> bool:
        if (worker := self._fleet.workers.get(worker_id)) is None:
            return False
        capacity = self._fleet.capacity
        free, count = capacity.free(worker), capacity.sandbox_count(worker) + taken.sandboxes
        has_slot = not worker.max_sandboxes or count <= worker.max_sandboxes
        return (
            has_slot
            and taken.cpu_millis <= free.cpu_millis
            and taken.memory_bytes <= free.memory_bytes
        )
