"""The agent's reports to the control plane."""

import asyncio

import structlog

from rewarm._values.text import shorten
from rewarm._values.times import seconds
from rewarm.client.clients import AsyncClient
from rewarm.client.pulse import CALL_TIMEOUT, Pulse

log = structlog.get_logger()


class Reporter:
    """It outlasts a reload, so that the machine's health does not flicker."""

    def __init__(self, machine_id: str, pool: str) -> None:
        self.machine_id, self.pool = machine_id, pool
        # Not in a request, which would keep every string that it was ever given.
        self._problem = self._thunder_status = ""
        self._pulse = Pulse(log)
        self._has_verdict = asyncio.Event()

    def set_health(self, problem: str) -> None:
        problem = shorten(problem, 1024)
        if not self._has_verdict.is_set() or problem != self._problem:
            if problem:
                log.warning("not ready", reason=problem)
            else:
                log.info("ready")
            self._problem = problem
            self._has_verdict.set()
            self._pulse.hurry()

    def set_thunder(self, status: str) -> None:
        if (status := shorten(status, 1024)) != self._thunder_status:
            log.info("thunder node", status=status)
            self._thunder_status = status
            self._pulse.hurry()

    async def run(self, client: AsyncClient) -> None:
        client = client.with_options(timeout=CALL_TIMEOUT, retry=False)

        async def report() -> float:
            response = await client.report_machine(
                machine_id=self.machine_id,
                pool=self.pool,
                unhealthy_reason=self._problem,
                thunder_status=self._thunder_status,
            )
            return seconds(response.heartbeat_interval)

        # A restarted agent must not lift its last verdict, or add one, before it has looked.
        await self._has_verdict.wait()
        await self._pulse.run(report)
