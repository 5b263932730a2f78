"""Keeping this machine enrolled as a Thunder node."""

import asyncio
import tempfile
from typing import NoReturn

import structlog
import tenacity

from rewarm._system import downloads
from rewarm.client.clients import AsyncClient
from rewarm.errors import FailedPrecondition, RewarmError, SetupError
from rewarm_agent import address, node_status, programs
from rewarm_agent.memory import Memory, Node
from rewarm_agent.node_status import Patience, Status, Step
from rewarm_agent.reporter import Reporter
from rewarm_agent.settings import Settings

log = structlog.get_logger()

_COMMAND_TIMEOUT, _SERVER_TIMEOUT = 30, 40
_LONGEST_BACKOFF = 300
_UNINSTALLER = "uninstall-thunder.sh"


class NodeKeeper:
    def __init__(
        self, settings: Settings, memory: Memory, reporter: Reporter, client: AsyncClient
    ) -> None:
        self._settings = settings
        self._memory = memory
        self._reporter = reporter
        self._client = client.with_options(timeout=_SERVER_TIMEOUT, retry=False)
        self._machine_id, self._pool = reporter.machine_id, reporter.pool

    async def run(self, installer_url: str) -> NoReturn:
        patience = Patience()
        while True:
            status = await _status()
            is_ours = self._memory.node is not None
            step, patience = node_status.next_step(status, patience, is_ours=is_ours)
            if step is Step.ENROLL or (step is Step.CONFIRM and not await self._confirm()):
                await self._enroll_persistently(installer_url)
            elif step is not Step.CONFIRM:
                whose = "the" if is_ours or status is Status.ABSENT else "someone else's"
                self._reporter.set_thunder(f"{whose} node is {status.value}")
                if step is Step.RESTART:
                    await self._restart()
            await asyncio.sleep(self._settings.thunder_interval)

    async def unenroll(self) -> None:
        """Either half revokes the node. If both fail, the purge of this machine will."""
        if (node := self._memory.node) is None:
            return
        try:
            await self._client.with_options(timeout=5).delete_node_enrollment(
                machine_id=self._machine_id, enrollment_token_id=node.enrollment_token_id
            )
        except (RewarmError, SetupError) as error:
            log.warning("could not have the enrollment revoked", error=str(error))
        env = {"THUNDER_UNINSTALL_NOWARN": "1"}
        outcome = await programs.run([_UNINSTALLER], _COMMAND_TIMEOUT, env)
        if await _status() is not Status.ABSENT:
            # It is remembered, so that what is left is not taken for someone else's node.
            log.warning("could not uninstall", error=outcome.problem(_UNINSTALLER))
            return
        self._memory.node = None
        self._memory.save()

    async def _confirm(self) -> bool:
        """On every look, which rebuilds a lost record. False if the node must enroll again."""
        if (node := self._memory.node) is None:
            self._reporter.set_thunder("enrolled by someone else, and left alone")
            return True
        try:
            await self._client.confirm_enrollment(
                machine_id=self._machine_id,
                pool=self._pool,
                enrollment_token_id=node.enrollment_token_id,
            )
            # Only now is it sure that the server would let this machine into its new pool.
            if node.pool not in (None, self._pool):
                return False
            self._reporter.set_thunder(f"enrolled at {node.address}")
        except (RewarmError, SetupError) as error:
            if isinstance(error, FailedPrecondition) and error.reason == "ENROLLMENT_REVOKED":
                return False
            self._reporter.set_thunder(f"healthy, but not confirmed: {error}")
        return True

    async def _restart(self) -> None:
        node = self._memory.node
        flags = (
            ["--ip", node.address, "--zone", node.zone, "--node-name", node.name] if node else []
        )
        outcome = await programs.run(["thunder", "up", *flags], _COMMAND_TIMEOUT)
        log.warning("restarted the node", error=outcome.problem("thunder up"))

    async def _enroll_persistently(self, installer_url: str) -> None:
        interval = self._settings.thunder_interval
        await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type((RewarmError, SetupError)),
            wait=tenacity.wait_random_exponential(
                multiplier=2 * interval, min=interval, max=_LONGEST_BACKOFF
            ),
        )(self._enroll, installer_url)

    async def _enroll(self, installer_url: str) -> None:
        if not await self._needs_enrolling():
            return
        try:
            # These first, so that a failure spends no token, and leaves a working node alone.
            reachable_at = self._settings.thunder_address or await address.find()
            script = await downloads.thunder_installer(installer_url)
            if await self._needs_enrolling():
                await self.unenroll()
                await self._install(script, reachable_at)
        except (RewarmError, SetupError) as error:
            self._reporter.set_thunder(f"enrollment failed, and will be tried again: {error}")
            raise

    async def _needs_enrolling(self) -> bool:
        """Asked again after each wait, in which the node may have recovered."""
        status = await _status()
        if status is Status.HEALTHY:
            return not await self._confirm()
        return status is Status.ABSENT or self._memory.node is not None

    async def _install(self, script: bytes, reachable_at: str) -> None:
        token = await self._client.create_node_enrollment(
            machine_id=self._machine_id, pool=self._pool
        )
        # Remembered first: after a crash, a healthy node then costs no second token.
        self._memory.node = Node(
            token.enrollment_token_id, token.display_name, token.zone_name, reachable_at, self._pool
        )
        self._memory.save()
        env = {
            "THUNDER_INSTALL_MODE": "thunderd",
            "THUNDER_ENROLLMENT_TOKEN": token.enrollment_token,
            "THUNDER_CENTRAL_URL": token.central_url,
            "THUNDER_NOWARN": "1",
            "THUNDER_ZONE": token.zone_name,
            "THUNDERD_IP": reachable_at,
            "THUNDERD_NODE_NAME": token.display_name,
        }
        with tempfile.NamedTemporaryFile(suffix="-install.sh") as copy:
            copy.write(script)
            copy.flush()
            outcome = await programs.run(
                ["sh", copy.name], self._settings.thunder_install_timeout, env
            )
        problem = outcome.problem("the installer", secret=token.enrollment_token)
        if not problem and await _status() is Status.ABSENT:
            problem = "the installer succeeded, but no enrolled `thunder` is on PATH"
        if problem:
            await self.unenroll()
            raise SetupError(problem)
        await self._confirm()


async def _status() -> Status:
    return node_status.parse(await programs.run(["thunder", "status", "--json"], _COMMAND_TIMEOUT))
