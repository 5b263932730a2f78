"""Reboots the sandboxes of retired runtimes, as the plan's forecast says."""

from rewarm._values.sandboxes import is_suspended
from rewarm_server.controllers.forecasts import ForecastController
from rewarm_server.fleet.bitmaps import NO_SLOTS
from rewarm_server.fleet.state import Fleet
from rewarm_server.operations import lifecycle
from rewarm_server.planning import retirement
from rewarm_server.planning.evacuation import Outcome
from rewarm_server.sandboxes import lifecycles
from rewarm_server.v1.records_pb2 import SandboxRecord


class RetirementController(ForecastController):
    KIND = "retirement"

    def _has_work(self, fleet: Fleet) -> bool:
        # A retirement's record stays, and costs nothing once no worker has its build.
        index = fleet.runtimes
        return bool(index.retirements) and any(map(index.is_retired, index.by_id.values()))

    async def _forecast(self, fleet: Fleet) -> list[Outcome]:
        stamps = [counts.runtime for counts in await self._namespace.catalog.snapshot_counts()]
        retired = {it for each in fleet.runtimes.retirements.values() for it in each.runtime_ids}
        return await retirement.forecast(fleet, retired, stamps, NO_SLOTS)

    async def _hand_over(self, fleet: Fleet, record: SandboxRecord, outcome: Outcome) -> None:
        launch = record.sandbox
        is_as_forecast = outcome.worker_id == ("" if is_suspended(launch) else launch.worker_id)
        if is_as_forecast and not lifecycles.is_reboot_backing_off(record, self._mirror.now()):
            await lifecycle.reboot(self._namespace, record, outcome.target_id)
