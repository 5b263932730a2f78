"""Keeps a running sandbox's virtual GPUs usable, and keeps them out of its snapshots.

Thunder cannot save a GPU's state, so a connection to a node refuses a checkpoint. Memory may hold
the credential, so a checkpoint revokes it, and a sandbox that runs on gets another.
"""

import asyncio
from copy import copy
from typing import NoReturn

from rewarm import v1 as pb
from rewarm._values.text import shorten
from rewarm.errors import FailedPrecondition, RewarmError, SetupError
from rewarm_worker.gpus import thunder
from rewarm_worker.sandboxes.sandbox import Sandbox
from rewarm_worker.sandboxes.states import Phase

_WARNING = "its virtual GPUs are not attached, and the worker keeps trying"
_LONGEST_PAUSE = 60
_ERRORS = RewarmError, SetupError, OSError


async def revoke(sandbox: Sandbox, *, is_handover: bool) -> None:
    """Revoke every credential that the sandbox's memory may hold, or fail its checkpoint.

    A handover goes on while Thunder is down, since its snapshot is for the same sandbox.
    """
    failure = "cannot revoke the credential of its virtual GPUs"
    async with sandbox.enrollment_lock:
        try:
            is_revoked = await sandbox.context.thunder.revoke(sandbox.folder, wait=True)
        except RewarmError as error:
            raise FailedPrecondition("CHECKPOINT_FAILED", f"{failure}: {error}") from None
        sandbox.try_save()
    if not (is_revoked or is_handover):
        cause = "Thunder has not confirmed it; see `rewarm thunder list`"
        raise FailedPrecondition("CHECKPOINT_FAILED", f"{failure}: {cause}")


async def enroll_before_resume(sandbox: Sandbox) -> None:
    """Replace the client that a checkpoint has revoked. If that fails, the sandbox still runs."""
    if sandbox.has_virtual_gpus and not sandbox.folder.record.client_id:
        async with sandbox.enrollment_lock:
            await _enroll(sandbox)


async def keep_enrolled(sandbox: Sandbox) -> NoReturn:
    """While the sandbox runs, keep its firewall open to its zone, and replace a dead client."""
    if not sandbox.has_virtual_gpus:
        await asyncio.Event().wait()
    monitor, pause = _EnrollmentMonitor(sandbox), thunder.POLL_SECONDS
    while True:
        await asyncio.sleep(pause)
        try:
            is_enrolled = await monitor.reconcile()
        except _ERRORS as error:
            sandbox.log.warning("could not check its virtual GPUs", error=str(error))
            pause = 2 * thunder.POLL_SECONDS
        else:
            pause = thunder.POLL_SECONDS if is_enrolled else min(2 * pause, _LONGEST_PAUSE)


class _EnrollmentMonitor:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._record = sandbox.folder.record
        self._thunder = sandbox.context.thunder
        self._applied = copy(self._record.thunder_access)
        self._confirmed_registration = 0

    async def reconcile(self) -> bool:
        """Check the client once. Return False if a new enrollment was needed, and has failed."""
        sandbox, record = self._sandbox, self._record
        token_id = record.enrollment_token_id
        if (polled := await self._thunder.poll()) is None:
            return True
        client = polled.by_token_id.get(token_id)
        is_dead = not record.client_id or await self._is_dead(client)
        async with sandbox.enrollment_lock:
            # A checkpoint may have begun, or have replaced the client, since the poll.
            if sandbox.state.phase is not Phase.RUNNING or record.enrollment_token_id != token_id:
                return True
            if is_dead:
                return await _enroll(sandbox)
            if client:
                nodes = [*polled.response.zones[client.zone_id].nodes]
                if polled.response.is_partial:
                    nodes += [node for node in record.thunder_access.nodes if node not in nodes]
                await self._update_access(nodes)
                _set_warning(sandbox, "")
        return True

    async def _is_dead(self, client: pb.ClientStatus | None) -> bool:
        """Return whether the sandbox's client must be replaced.

        The control plane alone decides that for a client that it lists. A client is confirmed
        again if it is not listed, and after each registration of the worker.
        """
        times_registered = self._sandbox.context.registration.times_registered
        if client and (client.enroll_again or self._confirmed_registration == times_registered):
            return client.enroll_again
        try:
            await self._thunder.confirm(self._sandbox.folder, self._record.client_id)
        except FailedPrecondition as error:
            if error.reason != "ENROLLMENT_REVOKED":
                raise
            if client is None:
                return True
        self._confirmed_registration = times_registered
        return False

    async def _update_access(self, nodes: list[pb.NodeEndpoint]) -> None:
        sandbox, access = self._sandbox, copy(self._record.thunder_access)
        if access.api_url and (addresses := await self._thunder.resolver.resolve(access.api_url)):
            access.api_addresses[:] = addresses
        del access.nodes[:]
        access.nodes.extend(sorted(nodes, key=lambda node: (node.address, node.first_port)))
        if access != self._applied or access != self._record.thunder_access:
            self._record.thunder_access.CopyFrom(access)
            await sandbox.context.network.update_rules(sandbox.folder)
            sandbox.try_save()
            self._applied = access


async def _enroll(sandbox: Sandbox) -> bool:
    """Enroll in place, and return whether that worked. A failure becomes a warning."""
    context, folder = sandbox.context, sandbox.folder
    earlier = copy(folder.record.thunder_access)
    try:
        await context.thunder.enroll(folder)
        if folder.record.thunder_access != earlier:
            await context.network.update_rules(folder)
    except _ERRORS as error:
        sandbox.log.warning("could not enroll again at Thunder", error=str(error))
        _set_warning(sandbox, shorten(f"{_WARNING}: {error}", 500))
        return False
    sandbox.log.info("enrolled again at Thunder")
    _set_warning(sandbox, "")
    return True


def _set_warning(sandbox: Sandbox, warning: str) -> None:
    status = sandbox.status
    warnings = [text for text in status.warnings if not text.startswith(_WARNING)]
    warnings += [warning] if warning else []
    if status.warnings != warnings:
        status.warnings[:] = warnings
        sandbox.try_save()
        sandbox.context.status_changed.set()
