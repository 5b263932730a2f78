"""The handle on one microVM."""

import asyncio
import contextlib
import os
import secrets
import signal
import time
from pathlib import Path

from rewarm._system import tasks
from rewarm._values.text import printable
from rewarm_worker.driver import ExitResult, RecoveryState
from rewarm_worker.drivers.qemu import launcher, machine, monitor, ports
from rewarm_worker.drivers.qemu.inventory import QemuInventory
from rewarm_worker.drivers.qemu.ports import Order
from rewarm_worker.drivers.shim_handle import ShimHandle, Status
from rewarm_worker.system import shim
from rewarm_worker.system.cgroup import Cgroup

# Among the checkpoint files, and in the folder of a sandbox that is restored from them.
STATE_FILE = "devices"
# In the sandbox's folder: the secret that begins each stream, and the guest's resolv.conf.
MARK_FILE, RESOLVERS_FILE = "stream-mark", "guest-resolv.conf"
_SIGNAL_SECONDS = 30
_SHOWN_CHARACTERS = 500


class QemuHandle(ShimHandle):
    poll_interval = 0.004

    def __init__(self, folder: Path, state: RecoveryState, inventory: QemuInventory) -> None:
        super().__init__(folder, is_restore=state.is_restore)
        self.cgroup = Cgroup(self.id)
        self._inventory = inventory
        self._stream: ports.Stream | None = None

    @property
    def is_alive(self) -> bool:
        # QEMU can outlive its shim, since a change of user cancels the signal for a parent's death.
        return self.shim.is_alive or self._inventory.is_running(self.id)

    @property
    def cpu_seconds(self) -> float | None:
        return self.cgroup.cpu_seconds

    @property
    def pid(self) -> int | None:
        """QEMU's process id, while it runs."""
        is_running = self._inventory.is_running(self.id)
        return shim.read_number(self.folder / shim.PID) if is_running else None

    async def exit_result(self) -> ExitResult:
        if result := ports.read_status(self.folder):
            return result
        code, was_oom_killed = await super().exit_result()
        # QEMU exits with 0 when the guest's kernel panics.
        return ExitResult(128 + signal.SIGABRT if code == 0 else code, was_oom_killed)

    async def signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(OSError):
            if number != signal.SIGKILL:
                order = ports.give_order(self.folder, Order.SIGNAL, number)
                await tasks.finishes_within(_SIGNAL_SECONDS, order)
            elif pid := self.pid:
                os.kill(pid, number)

    async def open_init_stream(self) -> ports.Stream:
        if self._stream:
            await self._stream.close()
        self._stream = await ports.Stream.open(self.folder, self._read(MARK_FILE))
        return self._stream

    async def run_guest(self) -> None:
        """Bring the guest from any state to running, with this launch's clock and random state.

        Raise MonitorError or OSError if QEMU does not run.
        """
        async with monitor.attach(await monitor.connect(self.folder)) as qmp:
            await qmp.wait_for_migration()
            if await qmp.status() == "inmigrate":
                await qmp.load_state((self.folder / STATE_FILE).read_bytes())
            await qmp.execute("cont")
        # Wait for the guest to answer first, or the time that RUN carries would be stale.
        await ports.give_order(self.folder, Order.PING)
        launch = secrets.token_hex(32), self._read(MARK_FILE), self._read(RESOLVERS_FILE)
        await ports.give_order(self.folder, Order.RUN, time.time_ns(), *launch)

    async def _wait_running(self) -> None:
        while True:
            with contextlib.suppress(monitor.MonitorError, OSError):
                return await self.run_guest()
            await asyncio.sleep(self.poll_interval)

    async def _status(self) -> Status:
        return Status.RUNNING if self._inventory.is_running(self.id) else Status.GONE

    async def _was_oom_killed(self) -> bool:
        return self.cgroup.was_oom_killed

    async def _start_error(self) -> str:
        if ports.read_status(self.folder):
            return ""
        lines = self._read(machine.CONSOLE).splitlines()
        errors = [line for line in lines if "rewarm-init" in line or "panic" in line][:1]
        errors += [it for it in self._read(launcher.LOG_FILE).splitlines() if "warning" not in it]
        problem = printable("; ".join(errors))[-_SHOWN_CHARACTERS:]
        return f"the microVM did not start: {problem or 'QEMU has exited'}"

    def _read(self, name: str) -> str:
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / name).read_text(errors="replace")
        return ""
