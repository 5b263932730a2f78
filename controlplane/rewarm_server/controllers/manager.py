"""Runs one namespace's background jobs, and elects the replica that leads it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

import structlog

from rewarm.errors import Unavailable
from rewarm_server import metrics
from rewarm_server.controllers import (
    discards,
    evacuations,
    expiry,
    forecasts,
    reindexing,
    retirements,
    sandboxes,
    standbys,
    stops,
    templates,
)
from rewarm_server.controllers.metering import MeteringController
from rewarm_server.controllers.upload_sweeper import UploadSweeper
from rewarm_server.fleet import keys
from rewarm_server.jobs import Job
from rewarm_server.operations.context import Namespace
from rewarm_server.snapshots.sweep_schedule import VISIT_INTERVAL
from rewarm_server.store.edit import Edit

log = structlog.get_logger()

FOLLOW_INTERVAL = 0.1
_SWEEP_INTERVAL, _CHANNEL_INTERVAL = 0.25, 2.0
_LEASES_PER_SWEEP = 500
# At shutdown, a placed launch gets this long to reach its worker, which then continues alone.
_LAUNCH_GRACE_SECONDS = 1.0


class ControllerManager:
    """Starts the jobs when it is created. While any job is failing, the replica is not serving."""

    def __init__(self, namespace: Namespace, replica: str) -> None:
        self.namespace = namespace
        self._mirror = namespace.mirror
        self._replica = replica
        self._was_leader = False
        self._stops = stops.StopController(namespace)
        self._sandboxes = sandboxes.SandboxController(namespace)
        self._evacuations = evacuations.EvacuationController(namespace)
        self._retirements = retirements.RetirementController(namespace)
        self._reindexing = reindexing.ReindexController(namespace)
        self._discards = discards.DiscardController(namespace)
        self._templates = templates.TemplateController(namespace)
        self._standbys = standbys.StandbyController(namespace)
        self._uploads = UploadSweeper(namespace.name, namespace.worker_clients)
        metrics.init_handovers(namespace.name)
        self.jobs = [
            Job(self._mirror.latest, FOLLOW_INTERVAL),
            Job(self._expire_leases, _SWEEP_INTERVAL),
            self._leader_job(self._clean_up_snapshots, VISIT_INTERVAL),
            self._leader_job(self._stops.reconcile, stops.INTERVAL),
            self._leader_job(self._sandboxes.reconcile, sandboxes.INTERVAL),
            self._leader_job(self._evacuations.reconcile, forecasts.INTERVAL),
            self._leader_job(self._retirements.reconcile, forecasts.INTERVAL),
            self._leader_job(self._reindexing.reconcile, reindexing.INTERVAL),
            self._leader_job(self._discards.reconcile, discards.INTERVAL),
            self._leader_job(self._templates.reconcile, templates.INTERVAL),
            self._leader_job(self._standbys.reconcile, standbys.INTERVAL),
            Job(self._drop_channels, _CHANNEL_INTERVAL),
        ]
        if namespace.broker:
            metering = MeteringController(namespace, namespace.broker.account.usage_retention)
            namespace.broker.start(self.is_leader, metering.reconcile)

    def is_leader(self) -> bool:
        return self._mirror.view.leader == self._replica

    async def stop(self) -> None:
        await self.namespace.launches.stop(_LAUNCH_GRACE_SECONDS)
        for job in self.jobs:
            await job.stop()
        for controller in (
            *(self._stops, self._sandboxes, self._evacuations, self._reindexing),
            *(self._retirements, self._discards, self._templates, self._standbys, self._uploads),
        ):
            await controller.close()
        await self.namespace.close()
        if self.namespace.broker:
            await self.namespace.broker.stop()
        if self.is_leader():
            # Resign, so that the next leader need not wait for the lease to expire.
            with contextlib.suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(0.5):
                    await self._mirror.submit(Edit().delete(keys.LEADER))

    def _leader_job(self, step: Callable[[], Awaitable[None]], interval: float) -> Job:
        async def step_if_leader() -> None:
            if self.is_leader():
                await step()

        return Job(step_if_leader, interval)

    async def _expire_leases(self) -> None:
        while await self._sweep() == _LEASES_PER_SWEEP:
            pass

    async def _sweep(self) -> int:
        """Campaign and, if this replica leads, handle expired leases. Return their number."""
        namespace, mirror = self.namespace, self._mirror
        fleet = await mirror.recent()
        self._was_leader &= self.is_leader()
        campaign = mirror.submit(expiry.campaign(fleet, self._replica))
        read_due = namespace.store.due(mirror.partition, _LEASES_PER_SWEEP)
        due, _ = await asyncio.gather(read_due, campaign)
        # Read the clock last, so that it reflects any outage during which those leases expired.
        clock = await namespace.read_clock()
        self._sandboxes.up_since = clock.up_since
        await self._reindexing.check_clock(clock)
        # Compare with the last whole sweep, since a campaign can take effect after it has failed.
        was_leader, self._was_leader = self._was_leader, self.is_leader()
        if not self.is_leader():
            self._evacuations.reset()
            self._retirements.reset()
            return 0
        if not was_leader:
            log.info("elected leader", namespace=namespace.name, replica=self._replica)
        edits, notice = expiry.sweep(mirror.view, due, clock, namespace.policy)
        await mirror.submit_all(edits)
        if notice:
            log.warning("purging paused", namespace=namespace.name, detail=notice)
        return len(due)

    async def _clean_up_snapshots(self) -> None:
        self.namespace.snapshot_gc.collect(await self.namespace.catalog.expire())
        self.namespace.snapshot_gc.retry_for_returned_workers()
        self._uploads.sweep_due(self._mirror.view)

    async def _drop_channels(self) -> None:
        self.namespace.worker_clients.drop_unused(self._mirror.view)
