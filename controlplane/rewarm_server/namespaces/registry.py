"""The namespaces that this replica has open."""

import asyncio
import os
import secrets
import socket
from collections.abc import Iterator
from functools import partial

from rewarm._values.urls import Origin
from rewarm.errors import ResourceExhausted
from rewarm_server.access.directory import DEFAULT_NAMESPACE, NAMESPACES, SYSTEM, Directory
from rewarm_server.access.grants import Signer
from rewarm_server.controllers.manager import FOLLOW_INTERVAL, ControllerManager
from rewarm_server.fleet import keys
from rewarm_server.fleet.launch_ids import LaunchIds
from rewarm_server.fleet.state import Fleet
from rewarm_server.jobs import Job
from rewarm_server.namespaces.recovery import recover_directory, recover_fleet
from rewarm_server.operations.context import Namespace
from rewarm_server.store.base import Store
from rewarm_server.store.edit import Edit
from rewarm_server.store.mirror import Mirror
from rewarm_server.thunder.account import Account
from rewarm_server.workers.liveness import LeasePolicy

# Each namespace uses some CPU even when idle. For more tenants, run servers with --namespace.
MAX_NAMESPACES = 100
_CLEANUP_INTERVAL = 5


class Namespaces:
    def __init__(
        self,
        store: Store,
        policy: LeasePolicy,
        only: str,
        thunder: Account | None,
        key: bytes = b"",
        gateway_origin: Origin | None = None,
    ) -> None:
        """A non-empty `only` is the one namespace to serve. `key` signs launch ids and grants."""
        self._key = key
        self.signer = Signer(key)
        self.gateway_origin = gateway_origin
        # Queries keep working through a short store outage, but never use data older than this.
        self._stale_after = min(policy.lease, 5.0)
        self.directory = Mirror(store, SYSTEM, Directory, self._stale_after, recover_directory)
        self.store = store
        self._policy = policy
        self._thunder = thunder
        self.only = only
        self._replica = f"{socket.gethostname()}/{os.getpid()}/{secrets.token_hex(4)}"
        self._open: dict[str, ControllerManager] = {}
        self._jobs: list[Job] = []

    def __iter__(self) -> Iterator[Namespace]:
        return (manager.namespace for manager in self._open.values())

    @property
    def failure(self) -> str:
        """The reason why this replica cannot serve, or ""."""
        # Of the replica's own jobs, only the first counts: the discovery of namespaces.
        jobs = (job for manager in self._open.values() for job in manager.jobs)
        return next((job.failure for job in (*self._jobs[:1], *jobs) if job.failure), "")

    async def start(self) -> None:
        """Load every namespace, then start the background jobs."""
        await self._discover()
        for namespace in list(self):
            await namespace.mirror.latest()
        self._jobs = [
            Job(self._discover, FOLLOW_INTERVAL),
            Job(self._clean_up_directory, _CLEANUP_INTERVAL),
        ]

    async def stop(self) -> None:
        for job in self._jobs:
            await job.stop()
        await asyncio.gather(*(manager.stop() for manager in self._open.values()))

    def get(self, name: str) -> Namespace:
        """Return a namespace. If it is not open, it is temporary, so a typo leaves no trace."""
        if name in self._open:
            return self._open[name].namespace
        naming = self._thunder.naming(name) if self._thunder else None
        new_fleet = partial(Fleet, LaunchIds(self._key, name), naming)
        partition = keys.partition(name)
        mirror = Mirror(self.store, partition, new_fleet, self._stale_after, recover_fleet)
        return Namespace(name, self.store, mirror, self._policy, self._thunder)

    def check_limit(self, name: str) -> None:
        if name not in self._open and len(self._open) >= MAX_NAMESPACES:
            message = f"this server has {MAX_NAMESPACES} namespaces; serve more with --namespace"
            raise ResourceExhausted("TOO_MANY_NAMESPACES", message)

    async def ensure_open(self, name: str) -> None:
        """Open the namespace on this replica, and record it so that the others open it too."""
        if name not in self._open:
            self._open_namespace(name)
        if name not in self.directory.view.namespaces:
            await self.directory.write(lambda _: Edit().put(NAMESPACES + name, b""))

    def _open_namespace(self, name: str) -> None:
        self._open[name] = ControllerManager(self.get(name), self._replica)

    async def _discover(self) -> None:
        recorded = (await self.directory.latest()).namespaces
        names = {self.only} if self.only else {DEFAULT_NAMESPACE, *recorded}
        for name in sorted(names - self._open.keys())[: max(0, MAX_NAMESPACES - len(self._open))]:
            self._open_namespace(name)

    async def _clean_up_directory(self) -> None:
        """Trim the directory's log, and delete expired and excess records.

        Auth does not rely on this to refuse expired tokens. No leader is needed, since a second
        replica's deletion just conflicts.
        """
        await self.store.tick(SYSTEM, outage=_CLEANUP_INTERVAL)
        due = await self.store.due(SYSTEM, 1000)
        edits = [Edit().if_due(key).delete(key) for key in due]
        edits += [Edit().delete(key) for key in self.directory.view.excess()]
        await self.directory.submit_all(edits)
