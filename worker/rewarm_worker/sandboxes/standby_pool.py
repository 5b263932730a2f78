"""Keeps the standbys that the control plane asks for, in the memory that no sandbox has claimed."""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, NoReturn

import structlog

from rewarm._host import protocol
from rewarm._host import v1 as calls
from rewarm._system import files
from rewarm._values.text import shorten
from rewarm.errors import ResourceExhausted, RewarmError, SetupError
from rewarm_worker.admission import claims
from rewarm_worker.admission.ledger import Intent
from rewarm_worker.sandboxes import orphans
from rewarm_worker.sandboxes.context import WorkerContext
from rewarm_worker.sandboxes.launch import Launch
from rewarm_worker.sandboxes.sandbox import Sandbox
from rewarm_worker.sandboxes.standby import Standby, StandbyKind
from rewarm_worker.snapshots.manager import LoadedSnapshot

log = structlog.get_logger()

_INTERVAL, _RETRY_SECONDS = 0.25, 5
# The pause after a failed restore doubles within these bounds.
_FIRST_PAUSE, _LONGEST_PAUSE = 2, 300
# A refill waits for a quiet moment after launches, so as not to take their CPU, but not for long.
_QUIET_SECONDS, _LONGEST_DELAY = 0.25, 2


class _Failure(NamedTuple):
    error: str
    pause: float
    retry_time: float


class StandbyPool:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._owner = str(context.sandboxes_dir)
        self._folder = files.make_data_dir(context.sandboxes_dir.with_name("standbys"))
        self._namespace, self._wanted, self._expire_time = "", Counter[StandbyKind](), 0.0
        self._failures: dict[StandbyKind, _Failure] = {}
        # The standbys that are ready or starting, the oldest first. One starts at a time.
        self._standbys: dict[str, Standby] = {}
        self._starting: asyncio.Task[None] | None = None
        self._being_claimed: set[str] = set()
        self._closing: dict[str, asyncio.Task[None]] = {}
        self._launch_count, self._quiet_time, self._overdue_time = 0, 0.0, math.inf
        self._clean_up_time = math.inf
        self._clean_up_lock = asyncio.Lock()

    def keep(self, request: calls.KeepStandbysRequest) -> calls.KeepStandbysResponse:
        """Replace the wanted standbys, and return how many of them are ready."""
        self._namespace, self._wanted = request.namespace, Counter[StandbyKind]()
        self._expire_time = time.monotonic() + protocol.STANDBY_LEASE_SECONDS
        ready = Counter(it.kind for it in self._standbys.values() if it.is_ready)
        response = calls.KeepStandbysResponse()
        for snapshot_id, wanted in request.standbys.items():
            kind = StandbyKind.of(wanted.location, wanted.runtime_id, wanted.resources)
            self._wanted[kind] = wanted.count
            response.ready_counts[snapshot_id] = min(ready[kind], wanted.count)
            if failure := self._failures.get(kind):
                response.errors[snapshot_id] = failure.error
        self._failures = {kind: it for kind, it in self._failures.items() if kind in self._wanted}
        return response

    def find_snapshot(self, launch: Launch) -> LoadedSnapshot | None:
        """Return the launch's snapshot if a standby has loaded it, which spares reading it."""
        for standby in self._standbys.values() if launch.can_use_standby else ():
            if standby.is_ready and standby.kind.location == launch.request.location:
                return standby.snapshot
        return None

    @contextlib.contextmanager
    def delay_refills(self) -> Iterator[None]:
        self._launch_count += 1
        try:
            yield
        finally:
            self._launch_count -= 1
            self._quiet_time = time.monotonic() + _QUIET_SECONDS

    async def claim(self, sandbox: Sandbox, launch: Launch, intent: Intent) -> bool:
        """Give a standby to an admitted sandbox. If none suits, evict any that no longer fit.

        Return whether it got one. Only one is tried, since a cause such as a full disk would fail
        the others too.
        """
        if launch.can_use_standby and (standby := self._pop_usable(launch, sandbox)):
            self._being_claimed.add(standby.id)
            try:
                await standby.hand_to(sandbox, launch, intent)
                return True
            except (RewarmError, OSError) as error:
                sandbox.log.warning("could not use a standby", error=repr(error))
            finally:
                self._being_claimed.remove(standby.id)
                self._close_soon(standby)
        if self._standbys:
            await self._evict_surplus()
        return False

    async def run(self) -> NoReturn:
        while True:
            if self._context.terminating.is_set() or time.monotonic() > self._expire_time:
                self._wanted.clear()
            self._drop(self._list_unwanted())
            if self._wanted:
                self._refill(await self._evict_surplus())
            if self._clean_up_time < time.monotonic():
                await self._clean_up()
            if self._starting and not self._starting.done():
                await asyncio.wait([self._starting], timeout=_INTERVAL)
            else:
                await asyncio.sleep(_INTERVAL)

    async def clear(self) -> None:
        """End every standby, including those of an earlier process."""
        self._drop(list(self._standbys))
        if self._closing:
            await asyncio.wait(self._closing.values())
        await self._clean_up()

    def _pop_usable(self, launch: Launch, sandbox: Sandbox) -> Standby | None:
        """Take the oldest standby that suits the launch, and drop any before it that are stale."""
        kind = StandbyKind.of(
            launch.request.location, launch.request.runtime_id, sandbox.status.resources
        )
        for standby in [it for it in self._standbys.values() if it.is_ready and it.kind == kind]:
            if standby.has_mounts_of(launch) and not standby.has_died:
                return self._standbys.pop(standby.id)
            self._drop([standby.id])
        return None

    def _list_unwanted(self) -> list[str]:
        left, unwanted = self._wanted.copy(), []
        for standby in self._standbys.values():
            if left[standby.kind] > 0 and not standby.has_died:
                left[standby.kind] -= 1
            else:
                unwanted.append(standby.id)
        return unwanted

    async def _evict_surplus(self) -> claims.HostUsage:
        """Kill the standbys whose capacity a sandbox has claimed, and return the host's usage."""
        context = self._context
        usage = await asyncio.to_thread(context.ledger.read)
        # Skip a standby that is being claimed, which counts as its launch, or is being killed.
        kept = [
            it for it in usage.standbys if it.owner != self._owner or it.launch_id in self._standbys
        ]
        limit, staying = context.settings.max_sandboxes, dataclasses.replace(usage, standbys=kept)
        if surplus := claims.find_surplus(context.capacity, limit, self._owner, staying):
            self._drop(surplus)
            await asyncio.wait([self._closing[key] for key in surplus])
        return usage

    def _refill(self, usage: claims.HostUsage) -> None:
        context, now = self._context, time.monotonic()
        counts = Counter(standby.kind for standby in self._standbys.values())
        missing = self._wanted - counts
        self._overdue_time = min(self._overdue_time, now + _LONGEST_DELAY) if missing else math.inf
        is_busy = (self._launch_count or now < self._quiet_time) and now < self._overdue_time
        if is_busy or (self._starting and not self._starting.done()):
            return
        free_bytes = claims.free_memory_for_standbys(
            context.capacity, context.settings.max_sandboxes, self._owner, usage
        )
        for kind in sorted(missing, key=counts.__getitem__):
            failure = self._failures.get(kind)
            if kind.memory_bytes <= free_bytes and not (failure and failure.retry_time > now):
                standby = Standby(context, self._folder, self._namespace, kind)
                self._standbys[standby.id] = standby
                self._starting = asyncio.create_task(self._start(standby), name=standby.id)
                return

    async def _start(self, standby: Standby) -> None:
        try:
            await standby.start()
            self._failures.pop(standby.kind, None)
            log.info("a standby is ready", standby_id=standby.id, location=standby.kind.location)
        except Exception as error:
            self._drop([standby.id])
            if isinstance(error, ResourceExhausted) and error.reason == "HOST_FULL":
                return
            is_expected = isinstance(error, RewarmError | SetupError | OSError)
            text = shorten(str(error) or "it did not freeze in time", 500)
            log.warning("could not restore a standby", error=text, exc_info=not is_expected)
            earlier = self._failures.get(standby.kind)
            pause = min(2 * earlier.pause, _LONGEST_PAUSE) if earlier else _FIRST_PAUSE
            self._failures[standby.kind] = _Failure(text, pause, time.monotonic() + pause)

    def _drop(self, ids: Iterable[str]) -> None:
        for key in ids:
            if standby := self._standbys.pop(key, None):
                self._close_soon(standby)

    def _close_soon(self, standby: Standby) -> None:
        self._closing[standby.id] = asyncio.create_task(self._close(standby, self._starting))

    async def _close(self, standby: Standby, starting: asyncio.Task[None] | None) -> None:
        """Close the standby. `_clean_up` removes its folder later, so no launch waits for that."""
        try:
            if standby.is_claimed:
                await asyncio.sleep(_QUIET_SECONDS)
            elif starting and starting.get_name() == standby.id:
                starting.cancel()
                await asyncio.wait([starting])
            await standby.close()
        except (RewarmError, OSError) as error:
            log.warning("could not close a standby", standby_id=standby.id, error=str(error))
        finally:
            del self._closing[standby.id]
            self._clean_up_time = 0

    async def _clean_up(self) -> None:
        """Remove every folder that no standby owns."""
        async with self._clean_up_lock:
            self._clean_up_time = math.inf
            owned = {*self._standbys, *self._being_claimed, *self._closing}
            for path in [path for path in self._folder.iterdir() if path.name not in owned]:
                try:
                    await orphans.remove(self._context, path)
                except (RewarmError, OSError) as error:
                    log.warning("could not clear a standby", path=str(path), error=str(error))
                    self._clean_up_time = time.monotonic() + _RETRY_SECONDS
