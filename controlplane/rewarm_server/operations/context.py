"""The parts of one namespace that operations work with."""

from rewarm.compat import Runtime
from rewarm_server.fleet.state import Fleet
from rewarm_server.jobs import DetachedWork
from rewarm_server.keyed_lock import KeyedLock
from rewarm_server.planning.needed_runtimes import NeededRuntimes
from rewarm_server.snapshots.catalog import Catalog
from rewarm_server.snapshots.gc import SnapshotGc
from rewarm_server.store.base import Clock, Store
from rewarm_server.store.mirror import Mirror
from rewarm_server.thunder.account import Account
from rewarm_server.thunder.broker import Broker
from rewarm_server.worker_clients import WorkerClients
from rewarm_server.workers.liveness import LeasePolicy
from rewarm_server.workers.renewals import RenewalBatcher


class Namespace:
    """One namespace's state and connections on one replica. It starts no background work."""

    def __init__(
        self,
        name: str,
        store: Store,
        mirror: Mirror[Fleet],
        policy: LeasePolicy,
        thunder: Account | None,
    ) -> None:
        self.name = name
        self.store = store
        self.mirror = mirror
        self._policy = policy
        self.catalog = Catalog(store, name, mirror.now)
        self.needed_runtimes = NeededRuntimes(self.catalog)
        self.worker_clients = WorkerClients(store, mirror.partition)
        self.snapshot_gc = SnapshotGc(store, mirror, self.worker_clients)
        self.launches = DetachedWork()
        self.renewals = RenewalBatcher(mirror)
        self.placement_locks = KeyedLock()
        self.batched_requests = 0
        """The number of requests in the BatchReserve calls that this replica is serving."""
        self.broker = Broker(thunder, name, mirror) if thunder else None

    @property
    def policy(self) -> LeasePolicy:
        """Return the lease policy, scaled to the fleet's current size."""
        return self._policy.scaled_to(len(self.mirror.view.workers))

    async def find_runtime(self, runtime_id: str) -> Runtime | None:
        """Find a runtime that a worker has or a snapshot needs."""
        fleet = await self.mirror.latest()
        return fleet.runtimes.by_id.get(runtime_id) or await self.catalog.find_runtime(runtime_id)

    async def read_clock(self) -> Clock:
        """Read the store's clock with its last outage, and record that a replica is up."""
        shortest_outage = min(1.0, self.policy.lease * 0.6)
        return await self.store.tick(self.mirror.partition, shortest_outage)

    async def close(self) -> None:
        await self.snapshot_gc.stop()
        self.worker_clients.close()
        await self.catalog.stop()
