"""The handle on one container."""

import asyncio
import signal
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import Any

from rewarm import v1 as pb
from rewarm.errors import Unavailable
from rewarm_worker.admission.ledger import InventoryError
from rewarm_worker.drivers.container.engine import NAME_PREFIX, Engine
from rewarm_worker.drivers.shim_handle import ShimHandle, Status
from rewarm_worker.system import execs, logs


class ContainerHandle(ShimHandle):
    poll_interval = 0.1

    def __init__(self, engine: Engine, folder: Path) -> None:
        super().__init__(folder)
        self.name = NAME_PREFIX + folder.name
        self._engine = engine

    async def signal(self, number: signal.Signals) -> None:
        await self._engine.run("kill", f"--signal={number.name}", self.name, limit=5)

    def exec(self, command: Sequence[str]) -> AsyncGenerator[pb.ExecSandboxResponse]:
        return execs.run([str(self._engine.path), "exec", self.name, *command], self.folder)

    async def _status(self) -> Status:
        try:
            containers = await asyncio.to_thread(self._engine.list_containers, f"name={self.name}")
        except InventoryError as error:
            raise Unavailable("ENGINE_UNAVAILABLE", str(error)) from None
        status, _ = containers.get(self.folder.name, ("exited", ""))
        if status in ("created", "initialized"):
            return Status.STARTING if self.is_alive else Status.GONE
        return Status.GONE if status in ("exited", "dead") else Status.RUNNING

    async def _was_oom_killed(self) -> bool:
        # podman 4 reports it only with a file, which conmon writes in its working folder.
        return bool((await self._inspect()).get("OOMKilled") or (self.folder / "oom").exists())

    async def _start_error(self) -> str:
        state = await self._inspect()
        if not state.get("StartedAt", "0001").startswith("0001"):
            return ""
        error = state.get("Error") or logs.first_error_line(self.folder)
        return error or "the engine did not start the container"

    async def _inspect(self) -> Any:
        return (await self._engine.inspect("container", self.name) or {}).get("State", {})
