"""One namespace on one replica: its state, and the background work on it."""

import asyncio
import contextlib
from functools import partial

import structlog

from rewarm.compat import Runtime
from rewarm.errors import Unavailable
from rewarm_server.fleet import keys
from rewarm_server.fleet.launch_ids import LaunchIds
from rewarm_server.fleet.state import Fleet
from rewarm_server.jobs import DetachedWork, Job
from rewarm_server.namespaces import housekeeping, recovery
from rewarm_server.planning.needs import RuntimeNeeds
from rewarm_server.sandboxes import stopper
from rewarm_server.sandboxes.hosts import Hosts
from rewarm_server.scheduling.turns import Turns
from rewarm_server.snapshots.catalog import Catalog
from rewarm_server.snapshots.janitor import Janitor
from rewarm_server.snapshots.rota import VISIT_INTERVAL
from rewarm_server.snapshots.sweeper import Sweeper
from rewarm_server.store.base import Clock, Store
from rewarm_server.store.edit import Edit
from rewarm_server.store.mirror import Mirror
from rewarm_server.thunder.account import Account
from rewarm_server.thunder.broker import Broker
from rewarm_server.workers.liveness import Terms
from rewarm_server.workers.renewals import Renewals

log = structlog.get_logger()

FOLLOW_INTERVAL = 0.1
_SWEEP_INTERVAL, _CHANNEL_INTERVAL = 0.25, 2.0
_LEASES_PER_SWEEP = 500
# At shutdown, enough for a placed launch to reach its worker, which then goes on alone.
_LAUNCH_GRACE = 1.0


def stale_after(terms: Terms) -> float:
    """Queries ride out a short absence of the store, but never answer from older data than this."""
    return min(terms.lease, 5.0)


class Namespace:
    def __init__(
        self,
        name: str,
        store: Store,
        terms: Terms,
        replica: str,
        thunder: Account | None,
        key: bytes,
    ) -> None:
        self.name = name
        self._terms = terms
        new_fleet = partial(Fleet, LaunchIds(key, name))
        self.mirror = Mirror(
            store, keys.partition(name), new_fleet, stale_after(terms), recovery.of_fleet
        )
        self.catalog = Catalog(store, name, self.mirror.now)
        self.runtime_needs = RuntimeNeeds(self.catalog)
        self.hosts = Hosts(store, self.mirror.partition)
        self.launches = DetachedWork()
        self.stopper = stopper.Stopper(self.mirror, self.hosts)
        self._sweeper = Sweeper(name, self.hosts)
        self.janitor = Janitor(store, self.mirror, self.hosts)
        self.renewals = Renewals(self.mirror)
        self.turns = Turns()
        self.broker = Broker(thunder, name, self.mirror) if thunder else None
        self.jobs: list[Job] = []
        self._store = store
        self._replica = replica

    @property
    def terms(self) -> Terms:
        return self._terms.stretched(len(self.mirror.view.workers))

    @property
    def is_leader(self) -> bool:
        return self.mirror.view.leader == self._replica

    async def runtime(self, runtime_id: str) -> Runtime | None:
        """A runtime that a worker has, or a snapshot needs."""
        fleet = await self.mirror.latest()
        return fleet.runtimes.by_id.get(runtime_id) or await self.catalog.runtime(runtime_id)

    async def clock(self) -> Clock:
        """Read the store's clock, with its last outage, and note that this replica is here."""
        outage = min(1.0, self.terms.lease * 0.6)
        return await self._store.pulse(self.mirror.partition, outage)

    def start(self) -> None:
        self.jobs = [
            Job(self.mirror.latest, FOLLOW_INTERVAL),
            Job(self._keep_house, _SWEEP_INTERVAL),
            Job(self._expire_snapshots, VISIT_INTERVAL),
            Job(self._repeat_stops, stopper.INTERVAL),
            Job(self._drop_channels, _CHANNEL_INTERVAL),
        ]
        if self.broker:
            self.broker.start(lambda: self.is_leader)

    async def stop(self) -> None:
        await self.launches.stop(_LAUNCH_GRACE)
        for job in self.jobs:
            await job.stop()
        await self.stopper.close()
        await self._sweeper.stop()
        await self.janitor.stop()
        self.hosts.close()
        await self.catalog.stop()
        if self.broker:
            await self.broker.stop()
        if self.is_leader:
            # A courtesy, which spares the next leader its wait.
            with contextlib.suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(0.5):
                    await self.mirror.submit(Edit().delete(keys.LEADER))

    async def _keep_house(self) -> None:
        while await self._sweep() == _LEASES_PER_SWEEP:
            pass

    async def _sweep(self) -> int:
        """Every replica shows that it is here, and campaigns. Gives how many leases were due."""
        partition, fleet = self.mirror.partition, await self.mirror.recent()
        was_leader, campaign = self.is_leader, housekeeping.campaign(fleet, self._replica)
        campaigning = self.mirror.submit(campaign)
        due, _ = await asyncio.gather(self._store.due(partition, _LEASES_PER_SWEEP), campaigning)
        # Asked last, so that it knows of any outage in which those leases ran out.
        clock = await self.clock()
        if not self.is_leader:
            return 0
        if not was_leader:
            log.info("elected leader", namespace=self.name, replica=self._replica)
        edits, notice = housekeeping.sweep(self.mirror.view, due, clock, self.terms)
        await asyncio.gather(*map(self.mirror.submit, edits))
        if notice:
            log.warning("purging paused", namespace=self.name, detail=notice)
        return len(due)

    async def _expire_snapshots(self) -> None:
        if self.is_leader:
            self.janitor.collect(await self.catalog.expire())
            self.janitor.retry_for_returned_workers()
            self._sweeper.sweep_due(self.mirror.view)

    async def _drop_channels(self) -> None:
        self.hosts.drop_unused(self.mirror.view)

    async def _repeat_stops(self) -> None:
        if self.is_leader:
            await self.stopper.catch_up()
