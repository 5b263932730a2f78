"""The namespaces that this replica has open."""

import asyncio
import os
import secrets
import socket
from collections.abc import Iterator

from rewarm.errors import ResourceExhausted
from rewarm_server.jobs import Job
from rewarm_server.namespaces import recovery
from rewarm_server.namespaces.directory import DEFAULT_NAMESPACE, NAMESPACES, SYSTEM, Directory
from rewarm_server.namespaces.namespace import FOLLOW_INTERVAL, Namespace, stale_after
from rewarm_server.store.base import Store
from rewarm_server.store.edit import Edit
from rewarm_server.store.mirror import Mirror
from rewarm_server.thunder.account import Account
from rewarm_server.workers.liveness import Terms

# Each costs some CPU even when idle. For more tenants, run servers with --namespace.
MAX_NAMESPACES = 100
_TIDY_INTERVAL = 5


class Namespaces:
    def __init__(
        self, store: Store, terms: Terms, only: str, thunder: Account | None, key: bytes = b""
    ) -> None:
        """`key` signs the ids of launches."""
        self._key = key
        self.directory = Mirror(store, SYSTEM, Directory, stale_after(terms), recovery.of_directory)
        self.store = store
        self._terms = terms
        self._thunder = thunder
        self.only = only
        self._replica = f"{socket.gethostname()}/{os.getpid()}/{secrets.token_hex(4)}"
        self._open: dict[str, Namespace] = {}
        self._jobs: list[Job] = []

    def __iter__(self) -> Iterator[Namespace]:
        return iter(self._open.values())

    @property
    def failure(self) -> str:
        """Why this replica cannot serve, or nothing."""
        jobs = (job for namespace in self._open.values() for job in namespace.jobs)
        return next((job.failure for job in (*self._jobs[:1], *jobs) if job.failure), "")

    async def start(self) -> None:
        """Returns once every namespace is loaded."""
        await self._discover()
        for namespace in list(self._open.values()):
            await namespace.mirror.latest()
        self._jobs = [
            Job(self._discover, FOLLOW_INTERVAL),
            Job(self._tidy_directory, _TIDY_INTERVAL),
        ]

    async def stop(self) -> None:
        for job in self._jobs:
            await job.stop()
        await asyncio.gather(*(namespace.stop() for namespace in self._open.values()))

    def get(self, name: str) -> Namespace:
        """One that is not open is loaded for this call alone: a mistyped name leaves no trace."""
        return self._open.get(name) or Namespace(
            name, self.store, self._terms, self._replica, self._thunder, self._key
        )

    def check_room(self, name: str) -> None:
        if name not in self._open and len(self._open) >= MAX_NAMESPACES:
            message = f"this server has {MAX_NAMESPACES} namespaces; serve more with --namespace"
            raise ResourceExhausted("TOO_MANY_NAMESPACES", message)

    async def keep(self, name: str) -> None:
        """Follow the namespace from now on, and have every replica keep house in it."""
        if name not in self._open:
            self._start(name)
        if name not in self.directory.view.namespaces:
            await self.directory.transact(lambda _: (Edit().put(NAMESPACES + name, b""), None))

    def _start(self, name: str) -> None:
        self._open[name] = self.get(name)
        self._open[name].start()

    async def _discover(self) -> None:
        known = (await self.directory.latest()).namespaces
        wanted = {self.only} if self.only else {DEFAULT_NAMESPACE, *known}
        for name in sorted(wanted - self._open.keys())[: max(0, MAX_NAMESPACES - len(self._open))]:
            self._start(name)

    async def _tidy_directory(self) -> None:
        """Trim its log, and delete what has expired. The gate refuses an expired token already.

        This needs no leader: a second deletion is a conflict.
        """
        await self.store.pulse(SYSTEM, outage=_TIDY_INTERVAL)
        due = await self.store.due(SYSTEM, 1000)
        edits = [Edit().if_due(key).delete(key) for key in due]
        edits += [Edit().delete(key) for key in self.directory.view.excess()]
        await asyncio.gather(*map(self.directory.submit, edits))
