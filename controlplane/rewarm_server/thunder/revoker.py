"""Carries out the revocations that have been written down, on the leader, until each is done."""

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
from rewarm_server.thunder import enrollments, orphans
from rewarm_server.thunder.account import Account
from rewarm_server.thunder.listings import Listings
from rewarm_server.v1.records_pb2 import EnrollmentRecord

log = structlog.get_logger()

_AT_ONCE, _TURN_SECONDS = 64, 1
_LONGEST_WAIT = 8


class Revoker:
    def __init__(
        self,
        account: Account,
        mirror: Mirror[Fleet],
        survey: Callable[[], Awaitable[orphans.ZoneListing]],
    ) -> None:
        self._api = account.api
        self._interval = account.reap_interval
        self._listings = Listings(account.api)
        self._mirror = mirror
        self._survey = survey
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def reconcile(self, is_leader: bool) -> None:
        """Each revocation has a task of its own, so that one that hangs delays no other."""
        wanted = self._mirror.view.thunder.revoking if is_leader else set()
        for key, task in list(self._tasks.items()):
            if task.done() or not is_leader:
                del self._tasks[key]
                if not task.cancel() and (error := task.exception()):
                    log.error("a revocation failed unexpectedly", exc_info=error)
        for key in wanted - self._tasks.keys():
            self._tasks[key] = asyncio.create_task(self._see_through(key))

    async def _see_through(self, key: str) -> None:
        # Even a refused API token is retried: someone will mend it, and this must still happen.
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(RewarmError),
            wait=tenacity.wait_random_exponential(multiplier=0.25, max=_LONGEST_WAIT),
        )
        while True:
            pause: float = await retrying(self._attempt, key)
            if not pause:
                return
            await asyncio.sleep(pause)

    async def _attempt(self, key: str) -> float:
        """Gives how long to wait before looking again, or 0 once it is done."""
        if key not in self._mirror.view.thunder.revoking:
            return 0
        record = copy.copy(self._mirror.view.thunder.records[key])
        try:
            async with self._turn():
                pause = await self._revoke(key, record)
        except RewarmError as error:
            await self._note(key, record, str(error))
            raise
        if pause:
            await self._note(key, record, "")
        else:
            await self._mirror.transact(lambda _: (Edit().delete(key), None))
        return pause

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Spares Thunder a burst. It lapses, so that calls that hang do not hold up the rest."""
        await self._turns.acquire()
        lapse = asyncio.create_task(asyncio.sleep(_TURN_SECONDS))
        lapse.add_done_callback(lambda _: self._turns.release())
        try:
            yield
        finally:
            lapse.cancel()

    async def _revoke(self, key: str, record: EnrollmentRecord) -> float:
        # Taken first: only a pass that began after the expiry can have seen every redemption.
        left = seconds(record.enrollment.expire_time) + orphans.EXPIRY_MARGIN - self._mirror.now()
        try:
            await self._delete_token(key, record)
        except RewarmError:
            # It is the member that costs money, so it does not wait for the token.
            await self._revoke_member(record, left)
            raise
        return await self._revoke_member(record, left)

    async def _delete_token(self, key: str, record: EnrollmentRecord) -> None:
        enrollment = record.enrollment
        kind = enrollments.kind_of(enrollment)
        if not record.rebuilt and (
            named := await self._api.unenroll(kind, enrollment.enrollment_token_id)
        ):
            # Thunder says this only once, so write it down before anything else can fail.
            enrollment.member_id, record.member_is_certain = named, True
            await self._mirror.transact(lambda _: (Edit().put(key, record), None))

    async def _revoke_member(self, record: EnrollmentRecord, left: float) -> float:
        """Gives the pause before another look, or 0. The token is good for `left` seconds."""
        enrollment = record.enrollment
        kind = enrollments.kind_of(enrollment)
        if record.member_is_certain:
            await self._api.revoke(kind, enrollment.member_id)
            return 0
        if enrollment.zone_id:
            members = await self._listings.members(kind, enrollment.zone_id)
            fleet = await self._mirror.latest()
            found, doubtful = orphans.of_revocation(fleet, enrollment, members)
        else:
            found, doubtful = orphans.named_for(enrollment, await self._survey()), []
        for member in found:
            await self._api.revoke(kind, member.id)
        if record.rebuilt or any(orphans.is_named_for(each, enrollment) for each in found):
            return 0
        # Thunder may leave a deleted token redeemable, so it is watched until it has expired.
        if left > 0:
            return min(left, self._interval)
        return self._interval if doubtful else 0

    async def _note(self, key: str, record: EnrollmentRecord, error: str) -> None:
        if error != record.enrollment.last_error:
            record.enrollment.last_error = error
            if error:
                token_id = record.enrollment.enrollment_token_id
                log.warning("cannot revoke yet", enrollment_token_id=token_id, error=error)
            await self._mirror.transact(lambda _: (Edit().put(key, record), None))
