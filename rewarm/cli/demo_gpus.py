"""The virtual GPUs of `rewarm up --demo`: a simulated Thunder, and an agent that enrolls a node."""

import asyncio
import contextlib
import os
import shlex
import shutil
import socket
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rewarm import v1 as pb
from rewarm._app.variables import read_variable
from rewarm._values.addresses import Address
from rewarm.cli.children import Child, run_daemon
from rewarm.cli.up import Settings
from rewarm.client.clients import AsyncClient
from rewarm.errors import RewarmError, SetupError
from rewarm.simulate.thunder import node, server
from rewarm.simulate.thunder.demo import DemoThunder

MACHINE_ID = "sim-gpu"

_LOOPBACK = "127.0.0.1"
_ENROLL_SECONDS, _UNENROLL_SECONDS, _POLL_SECONDS = 60, 3, 0.1


def find_obstacle(settings: Settings) -> str:
    """Return why no Thunder can be simulated here, or "". It must never mix with a real one."""
    if read_variable("THUNDER_API_TOKEN"):
        return "THUNDER_API_TOKEN is set"
    if settings.redis_url:
        return "other servers may share the Redis"
    if shutil.which("thunder") or shutil.which("uninstall-thunder.sh"):
        return "Thunder is installed on this host"
    return "" if shutil.which("curl") else "curl is not on PATH"


@dataclass(frozen=True)
class DemoGpus:
    url: str
    api_token: str
    folder: Path

    @property
    def server_env(self) -> dict[str, str]:
        return {"THUNDER_API_URL": self.url, "THUNDER_API_TOKEN": self.api_token}

    def prepare_worker(self) -> dict[str, object]:
        """Write the stand-in nvidia-smi, and return the worker's settings."""
        nvidia_root = node.write_nvidia_root(self.folder / "nvidia")
        return {"thunder_installer": f"{self.url}/install.sh", "nvidia_root": nvidia_root}

    @contextlib.asynccontextmanager
    async def run_agent(
        self, address: Address, secret: str, admin: AsyncClient
    ) -> AsyncIterator[Child]:
        # The simulator has no memory of an earlier run's node.
        shutil.rmtree(machine := self.folder / "machine", ignore_errors=True)
        port = _find_free_port()
        settings = {
            "server": address,
            "token": secret,
            "machine_id": MACHINE_ID,
            "data_dir": machine / "agent",
            "thunder_installer": f"{self.url}/install.sh",
            "thunder_address": _LOOPBACK,
            "thunder_port_range": f"{port - 1}-{port}",
        }
        path = os.pathsep.join([str(machine / "bin"), *os.get_exec_path()])
        env = {"THUNDER_SIM_ROOT": str(machine), "PATH": path}
        try:
            async with run_daemon("agent", settings, self.folder.parent, env=env) as agent:
                yield agent
        finally:
            await _remove_machine(admin)


@contextlib.asynccontextmanager
async def serving(data_dir: Path) -> AsyncIterator[DemoGpus]:
    """Run the simulator in this process."""
    address, thunder = Address(_LOOPBACK, _find_free_port()), DemoThunder()
    url = f"http://{address}"
    async with server.serving(server.Simulator(thunder, url), address):
        yield DemoGpus(url, thunder.api_token, data_dir.absolute() / "demo")


async def wait_for_node(agent: Child, admin: AsyncClient) -> None:
    """Wait until the agent has enrolled its node. Raise SetupError if it does not."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_ENROLL_SECONDS):
            while pb.ENROLLMENT_STATE_CONFIRMED not in await _read_node_states(admin):
                if agent.process.returncode is not None:
                    raise SetupError(f"the agent has stopped: {await agent.wait_for_exit()}")
                await asyncio.sleep(_POLL_SECONDS)
            return
    raise SetupError(f"the agent has enrolled no node; see {agent.log}")


def list_commands(allowed_paths: Sequence[Path]) -> list[tuple[str, str]]:
    """Return the commands to suggest. Each is split where --server may be inserted."""
    roots = (path.absolute() for path in allowed_paths if os.path.lexists(path / "bin/busybox"))
    files = next((f"--rootfs {shlex.quote(str(root))}" for root in roots), "--image busybox")
    gpus = "--gpus 1 --gpu-type l40s --virtual-gpus"
    return [
        (f"sandbox run train {files} {gpus} --metadata team=vision", " -- sleep 86400"),
        ("sandbox exec train", " -- nvidia-smi"),
        ("sandbox suspend train", ""),
        ("thunder usage --since 1h --by metadata team", ""),
        ("sandbox stop train", ""),
    ]


async def _read_node_states(admin: AsyncClient) -> list[int]:
    return [each.state async for each in admin.iter_enrollments() if each.machine_id == MACHINE_ID]


async def _remove_machine(admin: AsyncClient) -> None:
    """Delete the machine, and wait until its node is revoked: the simulator ends with this run."""
    with contextlib.suppress(RewarmError, TimeoutError):
        async with asyncio.timeout(_UNENROLL_SECONDS):
            with contextlib.suppress(RewarmError):
                await admin.delete_machine(machine_id=MACHINE_ID)
            while await _read_node_states(admin):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)


def _find_free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])
