"""The agent's reports to the control plane."""

import asyncio

import structlog

from rewarm._values.text import shorten
from rewarm._values.times import seconds
from rewarm.client.clients import AsyncClient
from rewarm.client.heartbeat_loop import CALL_TIMEOUT, HeartbeatLoop

log = structlog.get_logger()


class Reporter:
    """Reports the machine's health. It survives reloads, so that the health does not flap."""

    def __init__(self, machine_id: str, pool: str) -> None:
        self.machine_id, self.pool = machine_id, pool
        # These are not kept in a request: a protobuf message never frees a string that is replaced.
        self._problem = self._thunder_status = ""
        self._heartbeat_loop = HeartbeatLoop(log)
        self._is_health_known = asyncio.Event()

    def set_health(self, problem: str) -> None:
        problem = shorten(problem, 1024)
        if not self._is_health_known.is_set() or problem != self._problem:
            if problem:
                log.warning("not ready", reason=problem)
            else:
                log.info("ready")
            self._problem = problem
            self._is_health_known.set()
            self._heartbeat_loop.wake()

    def set_thunder(self, status: str) -> None:
        if (status := shorten(status, 1024)) != self._thunder_status:
            log.info("thunder node", status=status)
            self._thunder_status = status
            self._heartbeat_loop.wake()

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

        # A restarted agent must not change the machine's health before it has checked it.
        await self._is_health_known.wait()
        await self._heartbeat_loop.run(report)
