"""The loop that evacuations and retirements share: forecast, start a few handovers, repeat."""

import abc
import time
from functools import partial
from itertools import compress
from operator import not_
from typing import ClassVar

from rewarm_server import metrics
from rewarm_server.controllers.attempts import Attempts
from rewarm_server.controllers.sandboxes import HANDOVERS_PER_WORKER
from rewarm_server.fleet.state import Fleet
from rewarm_server.operations.context import Namespace
from rewarm_server.planning.evacuation import Outcome
from rewarm_server.sandboxes import intents
from rewarm_server.time_slicing import collect_in_slices
from rewarm_server.v1.records_pb2 import SandboxRecord

INTERVAL = 0.1
_MAX_HANDOVERS, _RETRY_SECONDS = 64, 1.0
# A forecast is renewed after a second, or later if it would take over a tenth of the time.
_FORECAST_SECONDS, _IDLE_FACTOR = 1.0, 10


class ForecastController(abc.ABC):
    KIND: ClassVar[str]
    """The name of the work, in its metric."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._mirror = namespace.mirror
        self._handovers = Attempts(_MAX_HANDOVERS, _RETRY_SECONDS, per_worker=HANDOVERS_PER_WORKER)
        self._waiting: list[Outcome] = []
        self._forecast_due = 0.0

    async def reconcile(self) -> None:
        fleet = await self._mirror.recent()
        if not self._has_work(fleet):
            self.reset()
        elif (start := time.monotonic()) >= self._forecast_due:
            outcomes = await self._forecast(fleet)
            self._waiting = [outcome for outcome in outcomes if outcome.target_id]
            stuck = sum(bool(outcome.stuck_reason) for outcome in outcomes)
            metrics.set_stuck(self._namespace.name, self.KIND, stuck)
            elapsed = time.monotonic() - start
            self._forecast_due = start + max(_FORECAST_SECONDS, _IDLE_FACTOR * elapsed)
        if not self._handovers.is_full:
            started = await collect_in_slices(map(self._start, self._waiting))
            self._waiting = list(compress(self._waiting, map(not_, started)))

    def reset(self) -> None:
        """Forget the forecast, since there is no work, or another replica leads."""
        self._waiting, self._forecast_due = [], 0
        metrics.set_stuck(self._namespace.name, self.KIND, 0)

    async def close(self) -> None:
        await self._handovers.close()

    @abc.abstractmethod
    def _has_work(self, fleet: Fleet) -> bool: ...

    @abc.abstractmethod
    async def _forecast(self, fleet: Fleet) -> list[Outcome]: ...

    @abc.abstractmethod
    async def _hand_over(self, fleet: Fleet, record: SandboxRecord, outcome: Outcome) -> None:
        """Move or reboot a sandbox, unless the outcome no longer applies to it."""

    def _start(self, outcome: Outcome) -> bool:
        worker_ids = {outcome.worker_id, outcome.target_id} - {""}
        return self._handovers.start(
            outcome.sandbox_id, partial(self._attempt, outcome), *worker_ids
        )

    async def _attempt(self, outcome: Outcome) -> None:
        fleet = await self._mirror.latest()
        record = fleet.sandboxes.get(outcome.sandbox_id)
        if record and intents.next_step(fleet, record) is None:
            await self._hand_over(fleet, record, outcome)
