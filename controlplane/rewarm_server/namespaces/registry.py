"""The namespaces that this replica has open."""

import asyncio
import os
import secrets
import socket
from collections.abc import Iterator
from functools import partial

from rewarm.errors import ResourceExhausted
from rewarm_server.access.directory import DEFAULT_NAMESPACE, NAMESPACES, SYSTEM, Directory
from rewarm_server.controllers.manager import FOLLOW_INTERVAL, ControllerManager
from rewarm_server.fleet import keys
from rewarm_server.fleet.launch_ids import LaunchIds
from rewarm_server.fleet.state import Fleet
from rewarm_server.jobs import Job
from rewarm_server.namespaces import recovery
from rewarm_server.operations.context import Namespace
from rewarm_server.store.base import Store
from rewarm_server.store.edit import Edit
from rewarm_server.store.mirror import Mirror
from rewarm_server.thunder.account import Account
from rewarm_server.workers.liveness import LeasePolicy

# Each costs some CPU even when idle. For more tenants, run servers with --namespace.
MAX_NAMESPACES = 100
_TIDY_INTERVAL = 5


class Namespaces:
    def __init__(
        self,
        store: Store,
        policy: LeasePolicy,
        only: str,
        thunder: Account | None,
        key: bytes = b"",
    ) -> None:
        """`key` signs the ids of launches."""
        self._key = key
        # Queries ride out a short outage of the store, but never use older data than this.
        self._stale_after = min(policy.lease, 5.0)
        self.directory = Mirror(store, SYSTEM, Directory, self._stale_after, recovery.of_directory)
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
        """Why this replica cannot serve, or nothing."""
        jobs = (job for manager in self._open.values() for job in manager.jobs)
        return next((job.failure for job in (*self._jobs[:1], *jobs) if job.failure), "")

    async def start(self) -> None:
        """Returns once every namespace is loaded."""
        await self._discover()
        for namespace in list(self):
            await namespace.mirror.latest()
        self._jobs = [
            Job(self._discover, FOLLOW_INTERVAL),
            Job(self._tidy_directory, _TIDY_INTERVAL),
        ]

    async def stop(self) -> None:
        for job in self._jobs:
            await job.stop()
        await asyncio.gather(*(manager.stop() for manager in self._open.values()))

    def get(self, name: str) -> Namespace:
        """One that is not open is loaded for this call alone: a mistyped name leaves no trace."""
        if name in self._open:
            return self._open[name].namespace
        new_fleet = partial(Fleet, LaunchIds(self._key, name))
        partition = keys.partition(name)
        mirror = Mirror(self.store, partition, new_fleet, self._stale_after, recovery.of_fleet)
        return Namespace(name, self.store, mirror, self._policy, self._thunder)

    def check_limit(self, name: str) -> None:
        if name not in self._open and len(self._open) >= MAX_NAMESPACES:
            message = f"this server has {MAX_NAMESPACES} namespaces; serve more with --namespace"
            raise ResourceExhausted("TOO_MANY_NAMESPACES", message)

    async def ensure_open(self, name: str) -> None:
        """Follow the namespace from now on, and have every replica keep house in it."""
        if name not in self._open:
            self._start(name)
        if name not in self.directory.view.namespaces:
            await self.directory.transact(lambda _: (Edit().put(NAMESPACES + name, b""), None))

    def _start(self, name: str) -> None:
        self._open[name] = ControllerManager(self.get(name), self._replica)

    async def _discover(self) -> None:
        known = (await self.directory.latest()).namespaces
        wanted = {self.only} if self.only else {DEFAULT_NAMESPACE, *known}
        for name in sorted(wanted - self._open.keys())[: max(0, MAX_NAMESPACES - len(self._open))]:
            self._start(name)

    async def _tidy_directory(self) -> None:
        """Trim its log, and delete what has expired. The gate refuses an expired token already.

        This needs no leader: a second deletion is a conflict.
        """
        await self.store.tick(SYSTEM, outage=_TIDY_INTERVAL)
        due = await self.store.due(SYSTEM, 1000)
        edits = [Edit().if_due(key).delete(key) for key in due]
        edits += [Edit().delete(key) for key in self.directory.view.excess()]
        await asyncio.gather(*map(self.directory.submit, edits))
