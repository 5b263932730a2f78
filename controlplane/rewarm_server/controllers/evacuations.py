"""Moves sandboxes off the workers that are being evacuated, as the plan's forecast says."""

from rewarm_server.controllers.forecasts import ForecastController
from rewarm_server.fleet.bitmaps import NO_SLOTS
from rewarm_server.fleet.state import Fleet
from rewarm_server.operations import lifecycle
from rewarm_server.operations.lifecycle import Target
from rewarm_server.planning import evacuation
from rewarm_server.planning.evacuation import Outcome
from rewarm_server.sandboxes import intents, lifecycles
from rewarm_server.v1.records_pb2 import INTENT_CAUSE_EVACUATION, Intent, SandboxRecord


class EvacuationController(ForecastController):
    KIND = "evacuation"

    def _has_work(self, fleet: Fleet) -> bool:
        return bool(fleet.evacuations)

    async def _forecast(self, fleet: Fleet) -> list[Outcome]:
        return await evacuation.forecast(fleet, NO_SLOTS)

    async def _hand_over(self, fleet: Fleet, record: SandboxRecord, outcome: Outcome) -> None:
        launch = record.sandbox
        if launch.worker_id != outcome.worker_id or launch.HasField("handover"):
            return
        evacuating = evacuation.evacuating_workers(fleet)
        is_wanted = fleet.workers.slots_of([launch.worker_id]) & evacuating
        if is_wanted and not lifecycles.is_backing_off(record, self._mirror.now()):
            target = Target.without_waiting(launch)
            intent = Intent(kind=intents.MOVE, cause=INTENT_CAUSE_EVACUATION)
            await lifecycle.hand_over(self._namespace, target, record, intent, outcome.target_id)
