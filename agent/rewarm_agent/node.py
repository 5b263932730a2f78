"""Keeping this machine enrolled as a Thunder node."""

import asyncio
import tempfile
from typing import NoReturn

import structlog
import tenacity

from rewarm import v1 as pb
from rewarm._system import downloads
from rewarm.client.clients import AsyncClient
from rewarm.errors import FailedPrecondition, RewarmError, SetupError
from rewarm_agent import address, node_status, programs
from rewarm_agent.node_status import RestartBackoff, Status, Step
from rewarm_agent.reporter import Reporter
from rewarm_agent.settings import Settings, parse_port_range
from rewarm_agent.state_file import AgentState, Node

log = structlog.get_logger()

_COMMAND_TIMEOUT, _SERVER_TIMEOUT = 30, 40
_MAX_BACKOFF = 300
_UNINSTALLER = "uninstall-thunder.sh"


class NodeManager:
    """Polls the machine's Thunder node, and restarts or enrolls it when it is not healthy."""

    def __init__(
        self, settings: Settings, state: AgentState, reporter: Reporter, client: AsyncClient
    ) -> None:
        self._settings = settings
        self._state = state
        self._reporter = reporter
        self._client = client.with_options(timeout=_SERVER_TIMEOUT, retry=False)
        self._machine_id, self._pool = reporter.machine_id, reporter.pool

    async def run(self, installer_url: str) -> NoReturn:
        backoff = RestartBackoff()
        while True:
            status = await _read_status()
            is_ours = self._state.node is not None
            step, backoff = node_status.next_step(status, backoff, is_ours=is_ours)
            if step is Step.ENROLL or (step is Step.CONFIRM and not await self._confirm()):
                await self._enroll_with_retries(installer_url)
            elif step is not Step.CONFIRM:
                owner = "the" if is_ours or status is Status.ABSENT else "someone else's"
                self._reporter.set_thunder(f"{owner} node is {status.value}")
                if step is Step.RESTART:
                    await self._restart()
            await asyncio.sleep(self._settings.thunder_interval)

    async def unenroll_if_unused(self) -> None:
        """Unenroll at shutdown, unless the node may be serving clients."""
        if (node := self._state.node) is None:
            return
        try:
            await self._client.with_options(timeout=5).delete_node_enrollment(
                machine_id=self._machine_id,
                enrollment_token_id=node.enrollment_token_id,
                only_if_unused=True,
            )
        except (RewarmError, SetupError) as error:
            log.info("leaving the node enrolled", reason=str(error))
        else:
            await self._uninstall()

    async def _unenroll(self) -> None:
        """Revoke and uninstall the node. If both fail, the server revokes it with the machine."""
        if (node := self._state.node) is None:
            return
        try:
            await self._client.with_options(timeout=5).delete_node_enrollment(
                machine_id=self._machine_id, enrollment_token_id=node.enrollment_token_id
            )
        except (RewarmError, SetupError) as error:
            log.warning("could not revoke the enrollment", error=str(error))
        await self._uninstall()

    async def _uninstall(self) -> None:
        env = {"THUNDER_UNINSTALL_NOWARN": "1"}
        result = await programs.run([_UNINSTALLER], _COMMAND_TIMEOUT, env)
        if await _read_status() is not Status.ABSENT:
            # Keep the record, so that the leftovers are not mistaken for someone else's node.
            log.warning("could not uninstall", error=result.describe_error(_UNINSTALLER))
            return
        self._state.node = None
        self._state.save()

    async def _confirm(self) -> bool:
        """Confirm the enrollment, which also rebuilds the server's record if that was lost.

        Return False if the node must enroll again.
        """
        if (node := self._state.node) is None:
            self._reporter.set_thunder("enrolled by someone else, and left alone")
            return True
        try:
            await self._client.confirm_enrollment(
                machine_id=self._machine_id,
                pool=self._pool,
                enrollment_token_id=node.enrollment_token_id,
                endpoint=_endpoint(node),
            )
            # The pool is compared only after the server has accepted this machine into the new one.
            if node.pool not in (None, self._pool):
                return False
            self._reporter.set_thunder(f"enrolled at {node.address}")
        except (RewarmError, SetupError) as error:
            if isinstance(error, FailedPrecondition) and error.reason == "ENROLLMENT_REVOKED":
                return False
            self._reporter.set_thunder(f"healthy, but not confirmed: {error}")
        return True

    async def _restart(self) -> None:
        command = ["thunder", "up"]
        if node := self._state.node:
            command += ["--ip", node.address, "--zone", node.zone, "--node-name", node.name]
        result = await programs.run(command, _COMMAND_TIMEOUT)
        log.warning("restarted the node", error=result.describe_error("thunder up"))

    async def _enroll_with_retries(self, installer_url: str) -> None:
        interval = self._settings.thunder_interval
        wait = tenacity.wait_random_exponential(2 * interval, min=interval, max=_MAX_BACKOFF)
        retry = tenacity.retry_if_exception_type((RewarmError, SetupError))
        await tenacity.AsyncRetrying(retry=retry, wait=wait)(self._enroll, installer_url)

    async def _enroll(self, installer_url: str) -> None:
        if not await self._needs_enrolling():
            return
        try:
            # Do these first, so that a failure spends no token and leaves a working node alone.
            chosen = self._settings.thunder_address
            ip = address.check_is_local(chosen) if chosen else await address.find()
            script = await downloads.fetch_installer(installer_url)
            if await self._needs_enrolling():
                await self._unenroll()
                await self._install(script, ip)
        except (RewarmError, SetupError) as error:
            self._reporter.set_thunder(f"enrollment failed, and will be tried again: {error}")
            raise

    async def _needs_enrolling(self) -> bool:
        """Return whether the node still needs enrolling. It may recover during any wait."""
        status = await _read_status()
        if status is Status.HEALTHY:
            return not await self._confirm()
        return status is Status.ABSENT or self._state.node is not None

    async def _install(self, script: bytes, ip: str) -> None:
        token = await self._client.create_node_enrollment(
            machine_id=self._machine_id, pool=self._pool
        )
        ports = self._settings.thunder_port_range.strip()
        # Save the node first, so that after a crash a healthy node needs no second token.
        self._state.node = Node(
            token.enrollment_token_id, token.display_name, token.zone_name, ip, self._pool, ports
        )
        self._state.save()
        env = {
            "THUNDER_INSTALL_MODE": "thunderd",
            "THUNDER_ENROLLMENT_TOKEN": token.enrollment_token,
            "THUNDER_CENTRAL_URL": token.central_url,
            "THUNDER_NOWARN": "1",
            "THUNDER_ZONE": token.zone_name,
            "THUNDERD_IP": ip,
            "THUNDERD_PORT_RANGE": ports,
            "THUNDERD_NODE_NAME": token.display_name,
        }
        with tempfile.NamedTemporaryFile(suffix="-install.sh") as file:
            file.write(script)
            file.flush()
            timeout = self._settings.thunder_install_timeout
            result = await programs.run(["sh", file.name], timeout, env)
        problem = result.describe_error("the installer", secret=token.enrollment_token)
        if not problem and await _read_status() is Status.ABSENT:
            problem = "the installer succeeded, but no enrolled `thunder` is on PATH"
        if problem:
            await self._unenroll()
            raise SetupError(problem)
        await self._confirm()


def _endpoint(node: Node) -> pb.NodeEndpoint:
    first, last = parse_port_range(node.port_range)
    return pb.NodeEndpoint(address=node.address, first_port=first, last_port=last)


async def _read_status() -> Status:
    return node_status.parse(await programs.run(["thunder", "status", "--json"], _COMMAND_TIMEOUT))
