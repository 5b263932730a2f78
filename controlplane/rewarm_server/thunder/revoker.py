"""The leader's loop over stored revocations. It retries each one until it succeeds."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncIterator, Awaitable, Callable

import structlog
import tenacity

from rewarm._values.times import seconds
from rewarm.errors import RewarmError
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.edit import Edit
from rewarm_server.store.mirror import Mirror
from rewarm_server.thunder import enrollments, meters, orphans
from rewarm_server.thunder.account import Account
from rewarm_server.thunder.coalescing import MemberLister
from rewarm_server.v1.records_pb2 import EnrollmentRecord

log = structlog.get_logger()

ListZones = Callable[[], Awaitable[orphans.ZoneListing]]

_MAX_CONCURRENT = 64
_SLOT_SECONDS = 1
_MAX_BACKOFF_SECONDS = 8


class Revoker:
    def __init__(self, account: Account, mirror: Mirror[Fleet], list_zones: ListZones) -> None:
        self._api = account.api
        self._interval = account.reap_interval
        self._lister = MemberLister(account.api)
        self._mirror = mirror
        self._list_zones = list_zones
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._slots = asyncio.Semaphore(_MAX_CONCURRENT)

    async def reconcile(self, is_leader: bool) -> None:
        """Keep one task for each pending revocation, so that one that hangs delays no other."""
        wanted = self._mirror.view.thunder.revoking if is_leader else set()
        for key, task in list(self._tasks.items()):
            if task.done() or not is_leader:
                del self._tasks[key]
                if not task.cancel() and (error := task.exception()):
                    log.error("a revocation failed unexpectedly", exc_info=error)
        for key in wanted - self._tasks.keys():
            self._tasks[key] = asyncio.create_task(self._run(key))

    async def _run(self, key: str) -> None:
        # Retry even if the API token is rejected: the revocation is still due once that is fixed.
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(RewarmError),
            wait=tenacity.wait_random_exponential(multiplier=0.25, max=_MAX_BACKOFF_SECONDS),
        )
        delay: float
        while delay := await retrying(self._attempt, key):  # noqa: ASYNC110
            await asyncio.sleep(delay)

    async def _attempt(self, key: str) -> float:
        """Try a revocation once. Return the seconds until the next poll, or 0 if it is done."""
        if key not in self._mirror.view.thunder.revoking:
            return 0
        record = copy.copy(self._mirror.view.thunder.records[key])
        try:
            async with self._slot():
                delay = await self._revoke(key, record)
        except RewarmError as error:
            await self._record_error(key, record, str(error))
            raise
        if delay:
            await self._record_wait(key, record)
        else:
            ended, now = record.enrollment, self._mirror.now()
            await self._mirror.write(
                lambda fleet: meters.stop(Edit().delete(key), fleet, ended, now)
            )
        return delay

    @contextlib.asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        """Limit concurrent attempts. A slot times out, so that hanging calls block no others."""
        await self._slots.acquire()
        timer = asyncio.create_task(asyncio.sleep(_SLOT_SECONDS))
        timer.add_done_callback(lambda _: self._slots.release())
        try:
            yield
        finally:
            timer.cancel()

    async def _revoke(self, key: str, record: EnrollmentRecord) -> float:
        # Read the clock first: only an attempt that starts after the expiry sees every redemption.
        expiry = seconds(record.enrollment.expire_time) + orphans.EXPIRY_MARGIN
        ttl = expiry - self._mirror.now()
        try:
            await self._delete_token(key, record)
        except RewarmError:
            # Revoke the member anyway, because it is what costs money.
            await self._revoke_member(record, ttl)
            raise
        return await self._revoke_member(record, ttl)

    async def _delete_token(self, key: str, record: EnrollmentRecord) -> None:
        enrollment = record.enrollment
        kind = enrollments.kind_of(enrollment)
        token_id = enrollment.enrollment_token_id
        if not record.rebuilt and (member_id := await self._api.delete_token(kind, token_id)):
            # Thunder returns the id only once, so store it before anything else can fail.
            enrollment.member_id, record.member_is_certain = member_id, True
            await self._mirror.write(lambda _: Edit().put(key, record))

    async def _revoke_member(self, record: EnrollmentRecord, ttl: float) -> float:
        """Revoke the member and return the next delay, or 0. The token lasts `ttl` more seconds."""
        enrollment = record.enrollment
        kind = enrollments.kind_of(enrollment)
        if record.member_is_certain:
            await self._api.revoke(kind, enrollment.member_id)
            return 0
        if enrollment.zone_id:
            members = await self._lister.list_members(kind, enrollment.zone_id)
            fleet = await self._mirror.latest()
            certain, possible = orphans.find_revocation_targets(fleet, enrollment, members)
        else:
            certain, possible = orphans.find_by_name(enrollment, await self._list_zones()), []
        for member in certain:
            await self._api.revoke(kind, member.id)
        if record.rebuilt or any(orphans.is_named_for(member, enrollment) for member in certain):
            return 0
        # A deleted token may still be redeemable, so keep polling until it expires.
        if ttl > 0:
            return min(ttl, self._interval)
        return self._interval if possible else 0

    async def _record_wait(self, key: str, record: EnrollmentRecord) -> None:
        if record.enrollment.last_error or not record.has_no_member:
            record.enrollment.last_error, record.has_no_member = "", True
            await self._mirror.write(lambda _: Edit().put(key, record))

    async def _record_error(self, key: str, record: EnrollmentRecord, error: str) -> None:
        if error != record.enrollment.last_error:
            record.enrollment.last_error = error
            token_id = record.enrollment.enrollment_token_id
            log.warning("revocation will be retried", enrollment_token_id=token_id, error=error)
            await self._mirror.write(lambda _: Edit().put(key, record))
