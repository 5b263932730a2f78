"""Checks the store's configuration for risks, at startup and periodically afterwards."""

import structlog

from rewarm.errors import SetupError
from rewarm_server import metrics
from rewarm_server.access.directory import SYSTEM
from rewarm_server.fleet import keys
from rewarm_server.store.base import Risk, RiskKind, Store

log = structlog.get_logger()

INTERVAL = 5.0


class RiskMonitor:
    def __init__(self, store: Store, *, is_disposable: bool) -> None:
        self._store = store
        self._accepted = {RiskKind.DURABILITY} if is_disposable else set()
        self._logged: list[Risk] = []

    async def check_start(self, namespace: str) -> None:
        """Raise if the server must not start. Call this before anything is written."""
        fatal = {RiskKind.EVICTION, RiskKind.PLAINTEXT}
        partitions = SYSTEM, keys.partition(namespace)
        # A store that already has data may lack durability: a Redis replica may just be down.
        if not any([(await self._store.changes(partition, None)).head for partition in partitions]):
            fatal.add(RiskKind.DURABILITY)
        for risk in (risks := await self._find()):
            if risk.kind in fatal:
                raise SetupError(risk.message)
        self._publish(risks)

    async def check(self) -> None:
        self._publish(await self._find())

    async def _find(self) -> list[Risk]:
        return [risk for risk in await self._store.risks() if risk.kind not in self._accepted]

    def _publish(self, risks: list[Risk]) -> None:
        for kind in RiskKind:
            metrics.STORE_RISKS.labels(kind).set(sum(risk.kind == kind for risk in risks))
        for risk in risks:
            if risk not in self._logged:
                log.warning("the store is at risk", risk=risk.kind, detail=risk.message)
        self._logged = risks
