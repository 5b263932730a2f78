"""Decides what retiring runtimes does to each sandbox. Plans and retirements both use this.

A sandbox reboots on its own worker if it can, where it needs no more capacity. The others choose
their targets as in an evacuation. A suspended one is first resumed, since only its own runtime can
read its files.
"""

import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain

from rewarm import v1 as pb
from rewarm._values.sandboxes import is_suspended
from rewarm.compat import Runtime
from rewarm.errors import RewarmError
from rewarm_server.fleet import zone_capacity
from rewarm_server.fleet.bitmaps import Slots, union
from rewarm_server.fleet.runtimes import NamedRuntime, build_of
from rewarm_server.fleet.state import Fleet
from rewarm_server.planning import evacuation
from rewarm_server.planning.evacuation import Mover, Outcome
from rewarm_server.sandboxes import intents, records, suspensions
from rewarm_server.scheduling import rejections, selection
from rewarm_server.scheduling.selection import Query
from rewarm_server.snapshots.entries import RestoreRequirements
from rewarm_server.time_slicing import collect_in_slices
from rewarm_server.v1.records_pb2 import INTENT_CAUSE_RETIREMENT, Intent, SandboxRecord

_NOT_UPGRADED = "its default runtime would be retired; upgrade runsc there"


async def forecast(
    fleet: Fleet, runtime_ids: set[str], stamps: Iterable[Runtime], leaving: Slots
) -> list[Outcome]:
    """Return the outcomes of the sandboxes that need these runtimes, or their retired builds.

    `stamps` are the runtimes of the catalogue's snapshots. No target is among `leaving`.
    """
    forecaster = _Forecaster(fleet, runtime_ids, leaving)
    found = chain(forecaster.iter_running(), *map(forecaster.iter_suspended, stamps))
    movers = list(filter(None, await collect_in_slices(found)))
    return await evacuation.assign_targets(fleet, movers, forecaster.excluded_ids)


def iter_rebootable(fleet: Fleet, stamp: Runtime) -> Iterator[RestoreRequirements | None]:
    """Yield the snapshot of each sandbox that is suspended under a runtime, if it may reboot."""
    for sandbox_id in list(fleet.sandboxes.suspended.get(stamp.id, ())):
        launch = (fleet.sandboxes.get(sandbox_id) or SandboxRecord()).sandbox
        may_reboot = is_suspended(launch) and not intents.why_not_rebootable(fleet, launch)
        named = NamedRuntime(stamp, "")
        yield suspensions.requirements_of(fleet, launch, named) if may_reboot else None


class _Forecaster:
    """Lists the sandboxes that a retirement affects. The fleet may change between two items."""

    def __init__(self, fleet: Fleet, runtime_ids: set[str], leaving: Slots) -> None:
        index = fleet.runtimes
        self._fleet, self._runtime_ids = fleet, runtime_ids
        self._builds = set(map(index.find_build, runtime_ids)) & index.retirements.keys()
        not_upgraded = union(index.by_default.of(runtime_id) for runtime_id in runtime_ids)
        self._leaving, self._excluded = leaving, leaving | not_upgraded
        excluded = fleet.workers.in_slots(self._excluded & fleet.workers.all_slots)
        self.excluded_ids = [worker.id for worker in excluded]
        """The workers on which nothing reboots."""
        # A fleet has few distinct runtimes, and few kinds of sandbox.
        self._why_affected = cache(self._explain)
        self._fitting = cache(self._find_fitting)
        self._why_not = cache(self._explain_rejections)

    def iter_running(self) -> Iterator[Mover | None]:
        fleet = self._fleet
        for slot in list(fleet.workers.all_slots):
            if (worker := fleet.workers.by_slot.get(slot)) is None:
                continue
            for sandbox_id in list(fleet.capacity.sandbox_ids(worker.id)):
                if slot in fleet.workers.by_slot:
                    yield self._describe_running(slot, Outcome(worker.id, sandbox_id))

    def iter_suspended(self, stamp: Runtime) -> Iterator[Mover | None]:
        # Comparing a stamp with every runtime is slow, so skip it if possible, and pause before it.
        if stamp.id not in self._fleet.sandboxes.suspended:
            return
        yield None
        offered = " ".join(self._fleet.runtimes.by_id)
        if need := self._why_affected(offered, stamp.id, stamp):
            for sandbox_id in list(self._fleet.sandboxes.suspended.get(stamp.id, ())):
                record = self._fleet.sandboxes.get(sandbox_id)
                # One that is resuming has a reservation, and so counts as running.
                if record and is_suspended(record.sandbox) and not record.intent.HasField("target"):
                    yield Mover(self._describe_suspended(record, stamp)._replace(need=need))

    def _explain(self, offered_ids: str, runtime_id: str, runtime: Runtime | None) -> str:
        """Return why a sandbox is affected if these runtimes are on offer to it, or "" if not.

        A restored sandbox runs under its snapshot's runtime, which no worker need offer itself.
        """
        offered = list(filter(None, map(self._fleet.runtimes.by_id.get, offered_ids.split())))
        if runtime is None:
            if any(offer.id in self._runtime_ids for offer in offered):
                return "its runtime is unknown, and its worker would lose one"
            return ""
        if build_of(runtime) in self._builds:
            return f"its runtime {runtime_id} is retired"
        usable = {offer.id for offer in offered if offer.restores(runtime)} or {runtime_id}
        is_affected = usable <= self._runtime_ids
        return f"it needs runtime {min(usable)}, which would be retired" if is_affected else ""

    def _describe_running(self, slot: int, outcome: Outcome) -> Mover | None:
        fleet, offered = self._fleet, self._fleet.runtimes.runtime_lists[slot]
        runtimes = _iter_runtimes(fleet, outcome.worker_id, outcome.sandbox_id)
        needs = (self._why_affected(offered, *runtime) for runtime in runtimes)
        if not (need := next(filter(None, needs), "")):
            return None
        record = fleet.sandboxes.get(outcome.sandbox_id) or SandboxRecord()
        if (
            record.intent.target.worker_id == outcome.worker_id != record.sandbox.worker_id
            and not is_suspended(record.sandbox)
        ):
            return None  # It is arriving from a worker that counts it.
        mover = self._choose_for_running(record, outcome)
        return mover._replace(outcome=mover.outcome._replace(need=need))

    def _choose_for_running(self, record: SandboxRecord, outcome: Outcome) -> Mover:
        fleet, launch = self._fleet, record.sandbox
        target_id = evacuation.find_chosen_target(fleet, record, outcome.worker_id)
        if is_suspended(launch) and record.intent.HasField("target"):
            target_id = outcome.worker_id
        why = "" if target_id else evacuation.why_not_running(fleet, record, outcome.worker_id)
        if why := why or str(intents.why_not_rebootable(fleet, launch) or ""):
            return Mover(outcome._replace(stuck_reason=why))
        outcome = outcome._replace(stuck_reason=_describe_failure(record))
        if target_id:
            return Mover(outcome._replace(target_id=target_id))
        try:
            query = _reboot_query(launch, intents.running_requirements(fleet, launch))
        except RewarmError as error:
            return Mover(outcome._replace(stuck_reason=str(error)))
        query = query._replace(held_zone_ids=zone_capacity.zones_holding(fleet, launch.sandbox_id))
        if self._fits_in_place(query, launch.worker_id):
            return Mover(outcome._replace(target_id=launch.worker_id))
        if launch.constraints.pinned_reason:
            return Mover(outcome._replace(stuck_reason=self._why_pinned(query, launch)))
        return Mover(outcome, query._replace(replaces_on=""))

    def _describe_suspended(self, record: SandboxRecord, stamp: Runtime) -> Outcome:
        """Choose a suspended sandbox's target. It runs only briefly, so no capacity is deducted."""
        fleet, launch = self._fleet, record.sandbox
        outcome = Outcome("", launch.sandbox_id)
        if error := intents.why_not_rebootable(fleet, launch):
            return outcome._replace(stuck_reason=str(error))
        requirements = suspensions.requirements_of(fleet, launch, NamedRuntime(stamp, ""))
        resume = intents.reserve_spec(launch, Intent(), requirements, []).query().frozen()
        reboot = _reboot_query(launch, requirements)._replace(replaces_on="")
        if not (readers := self._fitting(resume) - self._leaving):
            return outcome._replace(
                stuck_reason=f"no worker can resume it: {self._why_not(resume)}"
            )
        if not (targets := self._fitting(reboot) - self._excluded):
            why = f"no worker can reboot it: {self._why_not(reboot)}"
            return outcome._replace(stuck_reason=why)
        choices = readers & targets or targets
        slot = choices[zlib.crc32(launch.sandbox_id.encode()) % len(choices)]
        if (target := fleet.workers.by_slot.get(slot)) is None:
            return outcome._replace(stuck_reason="its target has just left the fleet")
        return outcome._replace(stuck_reason=_describe_failure(record), target_id=target.id)

    def _fits_in_place(self, query: Query, worker_id: str) -> bool:
        return bool(self._fitting(query._replace(worker_id=worker_id)) - self._excluded)

    def _why_pinned(self, query: Query, launch: pb.Sandbox) -> str:
        why_not = self._why_not(query._replace(worker_id=launch.worker_id))
        return (
            f"it can reboot only on its worker, since {launch.constraints.pinned_reason}: {why_not}"
        )

    def _find_fitting(self, query: Query) -> Slots:
        compatible = selection.compatible_workers(self._fleet, query)
        return selection.find_fitting(self._fleet, query, compatible)

    def _explain_rejections(self, query: Query) -> str:
        if query.runtime is None:
            query = query._replace(excluded=self.excluded_ids, why_excluded=_NOT_UPGRADED)
        compatible = selection.compatible_workers(self._fleet, query)
        rejected = rejections.explain(self._fleet, query, compatible)
        return rejections.summarise(rejected) or "those that fit would be removed"


def _reboot_query(launch: pb.Sandbox, requirements: RestoreRequirements) -> Query:
    spec = intents.reserve_spec(launch, Intent(kind=intents.REBOOT), requirements, [])
    return spec.query().frozen()


def _describe_failure(record: SandboxRecord) -> str:
    if record.failure.cause != INTENT_CAUSE_RETIREMENT:
        return ""
    return f"{records.describe_failure(record.failure)}; it will be tried again"


def _iter_runtimes(
    fleet: Fleet, worker_id: str, sandbox_id: str
) -> Iterator[tuple[str, Runtime | None]]:
    """Yield the ids of a sandbox's runtimes on a worker, each with the runtime if that is known.

    It has two during a reboot.
    """
    report = fleet.report(worker_id)

    def find(runtime_id: str) -> tuple[str, Runtime | None]:
        named = report.runtimes.get(runtime_id)
        return runtime_id, named.runtime if named else fleet.runtimes.by_id.get(runtime_id)

    if reservation := fleet.reservation_on(worker_id, sandbox_id):
        yield reservation.sandbox_runtime.runtime.id, reservation.sandbox_runtime.runtime
    if reported := report.sandboxes.get(sandbox_id):
        yield find(reported.runtime_id)
    record = fleet.sandboxes.get(sandbox_id) if sandbox_id in fleet.sandboxes.handovers else None
    if record and record.sandbox.worker_id == worker_id and not is_suspended(record.sandbox):
        yield find(record.sandbox.runtime_id)
