"""Mints and confirms a namespace's enrollments. No lock is held across a call to Thunder."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from rewarm import v1 as pb
from rewarm._values.times import timestamp
from rewarm.errors import FailedPrecondition, RewarmError
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.jobs import Job
from rewarm_server.store.batching import Batcher
from rewarm_server.store.edit import Edit
from rewarm_server.store.mirror import Mirror
from rewarm_server.thunder import clients, enrollments, inventory, meters, orphans
from rewarm_server.thunder.account import Account
from rewarm_server.thunder.api import MintedToken, Zone
from rewarm_server.thunder.errors import ThunderRejected, ThunderUnavailable, with_retries
from rewarm_server.thunder.orphans import ZoneListing
from rewarm_server.thunder.reaper import Reaper
from rewarm_server.thunder.revoker import Revoker
from rewarm_server.thunder.surveyor import Survey, Surveyor
from rewarm_server.thunder.zones import Zones

# Returns the enrollment that a sandbox or a machine may have, and an edit that commits only while
# that holds. It raises if there is none.
Entitlement = Callable[[Fleet], tuple[Edit, pb.Enrollment]]

_RECONCILE_INTERVAL, _SURVEY_INTERVAL = 0.1, 0.5
# A launch waits for its client's token, so an outage must not hold it for long.
_CLIENT_RETRY_SECONDS = 8
_REVOKE_WAIT_SECONDS = 5
_UNDO_SECONDS = 30
_LIST_SECONDS = 9


class Broker:
    def __init__(self, account: Account, namespace: str, mirror: Mirror[Fleet]) -> None:
        self.account = account
        self.zones = Zones(account, namespace, mirror)
        self.surveyor = Surveyor(account.api, self.zones, mirror)
        self.reaper = Reaper(account.api, self.surveyor, mirror)
        self._mirror = mirror
        # After a loss of the store every owner confirms at once, so they share one listing.
        self._listings = Batcher(self._list_zones_once, limit=100_000)
        self._revoker = Revoker(account, mirror, lambda: self._listings.submit(None))
        self._jobs: list[Job] = []
        self._undo_tasks: set[asyncio.Task[None]] = set()

    def start(
        self, is_leader: Callable[[], bool], record_usage: Callable[[Survey], Awaitable[None]]
    ) -> None:
        async def reap() -> None:
            if is_leader():
                found = await self.surveyor.refresh()
                await self.reaper.reap(found.listing)
                await record_usage(found)

        async def survey() -> None:
            if is_leader():
                await self.surveyor.reconcile()

        self._jobs = [
            Job(survey, _SURVEY_INTERVAL),
            Job(lambda: self._revoker.reconcile(is_leader()), _RECONCILE_INTERVAL),
            Job(reap, self.account.reap_interval),
        ]

    async def stop(self) -> None:
        for job in self._jobs:
            await job.stop()
        await self.surveyor.stop()
        await self._revoker.reconcile(is_leader=False)

    async def enroll(
        self, entitlement: Entitlement, retry_seconds: float
    ) -> tuple[pb.Enrollment, str]:
        """Mint a token and store its id, and only then return the enrollment and its secret.

        A crash in between leaves a token whose secret nobody has, and which soon expires. Storing
        an intent first would not help, because Thunder cannot list tokens.
        """
        _, wanted = entitlement(await self._mirror.latest())
        if wanted.sandbox_id:
            retry_seconds = min(retry_seconds, _CLIENT_RETRY_SECONDS)
            if enrollments.key_of(wanted) in self._mirror.view.thunder.records:
                await self._mirror.write(
                    lambda fleet: clients.revoke_predecessor(
                        fleet, *entitlement(fleet), self._mirror.now()
                    )
                )
        try:
            enrollment, secret = await with_retries(retry_seconds, lambda: self._mint(wanted))
        except ThunderUnavailable:
            if wanted.sandbox_id:
                now = self._mirror.now()
                await self._mirror.write(lambda fleet: inventory.record_mint_failure(fleet, now))
            raise

        def install(fleet: Fleet) -> Edit:
            edit, still_wanted = entitlement(fleet)
            if still_wanted != wanted:
                raise ThunderUnavailable("minted a token for a reservation that has since changed")
            meters.create(edit, fleet, enrollment)
            inventory.clear_mint_failure(edit, fleet)
            return enrollments.install(edit, fleet, enrollment, self._mirror.now())

        try:
            await self._mirror.write(install)
        except BaseException:
            self._abandon(enrollment)
            raise
        return enrollment, secret

    async def confirm(
        self, owner: Entitlement, token_id: str, member_id: str, retry_seconds: float
    ) -> pb.Enrollment:
        """Record that a token has been redeemed, even if the store has lost its enrollment."""
        fleet = await self._mirror.latest()
        _, claimed = owner(fleet)
        claimed.enrollment_token_id, claimed.member_id = token_id, member_id
        claimed.gpu_type = self.account.thunder_gpu_type(claimed.gpu_type)
        stored, zone = enrollments.check_claim(fleet, claimed), None
        if stored and stored.enrollment_token_id == claimed.enrollment_token_id:
            claimed.zone_id = stored.zone_id
        else:
            zone = await with_retries(retry_seconds, lambda: self._find_zone(claimed, stored))
            claimed.zone_id = zone.id

        def decide(fleet: Fleet) -> tuple[Edit, pb.Enrollment]:
            edit, _ = owner(fleet)
            if zone and not fleet.thunder.zone_ids.get(zone.name):
                edit.put(keys.ZONES + zone.name, zone.id.encode())
            confirmed = enrollments.confirm(edit, fleet, claimed, stored if zone else None)
            clients.clear_revocation_problem(edit, fleet, confirmed, self._mirror.now())
            return meters.start(edit, fleet, confirmed, self._mirror.now()), confirmed

        return await self._mirror.transact(decide)

    async def wait_revoked(self, sandbox_id: str) -> bool:
        """Return whether the leader revokes the sandbox's ended clients within a few seconds."""
        pending = self._mirror.view.thunder.find_revocations(sandbox_id)
        deadline = time.monotonic() + _REVOKE_WAIT_SECONDS
        while any(map(self._mirror.view.thunder.may_be_live, pending)):
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(_RECONCILE_INTERVAL / 2)
            await self._mirror.recent()
        return True

    async def _find_zone(self, claimed: pb.Enrollment, stored: pb.Enrollment | None) -> Zone:
        """Find a claimed member's zone in the lists: a lost store has lost its thunder_zone too."""
        kind = enrollments.kind_of(claimed)
        if zone := orphans.find_zone(claimed, stored, await self._listings.submit(None)):
            return zone
        message = f"this enrollment's {kind} has been replaced or revoked; create a new one"
        raise FailedPrecondition("ENROLLMENT_REVOKED", message)

    async def _list_zones_once(self, waiting: list[None]) -> list[ZoneListing]:
        return [await self.surveyor.list_zones(_LIST_SECONDS)] * len(waiting)

    async def _mint(self, wanted: pb.Enrollment) -> tuple[pb.Enrollment, str]:
        account, name = self.account, self.zones.name_for(wanted.pool)
        enrollment = pb.Enrollment(state=pb.ENROLLMENT_STATE_ISSUED)
        enrollment.MergeFrom(wanted)
        enrollment.gpu_type = account.thunder_gpu_type(wanted.gpu_type)

        async def mint_in(zone_id: str) -> MintedToken:
            enrollment.zone_id = zone_id
            if enrollment.sandbox_id:
                await self._check_capacity(enrollment)
            gpus = enrollment.gpu_type, enrollment.gpu_count
            return await account.api.mint(zone_id, account.token_ttl, *gpus)

        try:
            minted = await mint_in(await self.zones.resolve_id(name))
        except ThunderRejected:
            zone_id = await self.zones.resolve_id(name, rejected_id=enrollment.zone_id)
            if zone_id == enrollment.zone_id:
                raise
            minted = await mint_in(zone_id)
        enrollment.enrollment_token_id = minted.token_id
        enrollment.expire_time.CopyFrom(timestamp(self._mirror.now() + account.token_ttl))
        if not minted.secret:
            self._abandon(enrollment)
            raise ThunderUnavailable("sent a token's id without its secret")
        return enrollment, minted.secret

    async def _check_capacity(self, client: pb.Enrollment) -> None:
        """Raise while the zone lacks the GPUs for a new client."""
        fleet = self._mirror.view
        clients.check_revocations(fleet, client)
        try:
            clients.check_overbooking(fleet, client)
        except ThunderUnavailable:
            # The reaper would revoke these only once their successor has been confirmed.
            for member_id in clients.find_lost_predecessors(fleet, client):
                await self.account.api.revoke("client", member_id)
                await self.surveyor.refresh_within(_LIST_SECONDS)
            raise

    def _abandon(self, enrollment: pb.Enrollment) -> None:
        """Revoke an undelivered token in a task of its own, since the caller may be cancelled."""
        api = self.account.api

        async def undo() -> None:
            try:
                await self._mirror.write(lambda fleet: enrollments.abandon(fleet, enrollment))
            except RewarmError:
                # The store is unavailable, so delete the token directly. It also expires by itself.
                kind, token_id = enrollments.kind_of(enrollment), enrollment.enrollment_token_id
                with contextlib.suppress(RewarmError):
                    await with_retries(_UNDO_SECONDS, lambda: api.delete_token(kind, token_id))

        self._undo_tasks.add(task := asyncio.create_task(undo()))
        task.add_done_callback(self._undo_tasks.discard)
