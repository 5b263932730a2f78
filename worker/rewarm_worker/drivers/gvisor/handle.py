"""The handle on one gVisor sandbox, which builds and runs the runsc commands for it."""

import contextlib
import json
import math
import os
import signal
from pathlib import Path

from rewarm._system import commands
from rewarm.compat import Runtime
from rewarm.errors import FailedPrecondition
from rewarm_worker import guest, network
from rewarm_worker.driver import RecoveryState
from rewarm_worker.drivers.gvisor import overlay, runtimes
from rewarm_worker.drivers.gvisor.builds import Runsc
from rewarm_worker.drivers.gvisor.inventory import RunscRoot, RunscState
from rewarm_worker.drivers.shim_handle import ShimHandle, Status
from rewarm_worker.system import logs, shim
from rewarm_worker.system.bridge_process import BridgeProcess
from rewarm_worker.system.cgroup import Cgroup
from rewarm_worker.system.freezer import Freezer

# In the sandbox's folder: its OCI spec, and runsc's own log.
SPEC_FILE, _LOG_FILE = "config.json", "runsc.log"
# In a restored sandbox's folder: the seconds that its restore may take.
_TIMEOUT_FILE = "restore_timeout"
# Among the checkpoint files: the kernel's state and, if it is compressed, the pages too.
STATE_FILE = "checkpoint.img"
_COMMAND_SECONDS = 30
# Old builds detect the root network namespace by a file that newer kernels show in every one.
_HIDE_NET_CORE = 'mount -t tmpfs none /proc/sys/net/core && exec "$@"'
# Old builds compress a checkpoint, and its state shrinks about this many times.
_COMPRESSION = 10


def restore_timeout(state_bytes: int, page_bytes: int, cpu_millis: int) -> int:
    """Return the seconds after which a restore counts as hung. Zero millis means no limit.

    The rates are about a tenth of what one CPU achieves.
    """
    cpu_seconds = 3 + state_bytes / 2**20 + page_bytes / (32 * 2**20)
    return math.ceil(30 + cpu_seconds / min(1, cpu_millis / 1000 or 1))


class GvisorHandle(ShimHandle):
    poll_interval = 0.004

    def __init__(
        self, folder: Path, state: RecoveryState, build: Runsc, root: RunscRoot, uses_cgroups: bool
    ) -> None:
        timeout = shim.read_number(folder / _TIMEOUT_FILE)
        super().__init__(folder, is_restore=state.is_restore or bool(timeout))
        self.start_timeout = timeout or self.start_timeout
        self.state = state
        self.build = build
        self.root = root
        self.cgroup = Cgroup(self.id)
        self.freezer = Freezer(self.cgroup)
        self.uses_cgroups = uses_cgroups
        self.probes_restore = True
        """False if the caller connects to init after a restore, which is a probe in itself."""

    @property
    def cpu_seconds(self) -> float | None:
        return self.cgroup.cpu_seconds

    async def signal(self, number: signal.Signals) -> None:
        if number != signal.SIGKILL:
            await self.run("kill", self.id, number.name)
            return
        # Kill it from outside, since a sandbox that hangs would not answer runsc.
        state, pids = self.read_state(), self.cgroup.pids()
        for pid in pids or ([state.sandbox_pid] if state else []):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        self.freezer.thaw()

    async def open_init_stream(self) -> BridgeProcess:
        command = self.command("exec", "--user=0:0", "--cwd=/", self.id, *guest.BRIDGE_COMMAND)
        return await BridgeProcess.start(command, self.folder)

    def read_state(self) -> RunscState | None:
        return self.root.read_state(self.id)

    def check_exact_build(self) -> None:
        """Raise if the worker has lost the sandbox's build of runsc, so `build` is a substitute."""
        if self.build.digest != runtimes.build_digest(self.state.runtime):
            message = "the worker no longer has this sandbox's runsc; give it as --restorable-runsc"
            raise FailedPrecondition("RUNTIME_GONE", message)

    def start_command(self, restore_from: Path | None) -> list[str]:
        """Clear what an earlier start left, and return the command that runs the sandbox."""
        self.root.remove_files(self.id)
        (self.folder / _LOG_FILE).unlink(missing_ok=True)
        if restore_from:
            self._set_restore_timeout(restore_from)
        words = [f"--log={self.folder / _LOG_FILE}", "--log-format=json"]
        words += ["restore", f"--image-path={restore_from}"] if restore_from else ["run"]
        words += [f"--bundle={self.folder}", self.id]
        return overlay.wrap(self.folder, self.command(*words, starts=True))

    async def run(self, *words: str) -> commands.CommandResult:
        return await commands.run(self.command(*words), _COMMAND_SECONDS)

    def command(self, *words: str, starts: bool = False) -> list[str]:
        build, has_network = self.build, self.state.has_network
        platform = Runtime.from_proto(self.state.runtime).attribute("platform")
        command = [str(build.path), f"--root={self.root.path}"]
        command += [f"--network={'sandbox' if has_network else 'none'}"]
        command += [f"--platform={platform or build.default_platform}"]
        # The overlay is in memory, so writes count against the limit and never touch the image.
        command += ["--overlay2=root:memory"] if build.keeps_running else []
        command += [] if self.uses_cgroups else ["--ignore-cgroups"]
        command += ["--rootless"] if os.geteuid() else []
        command += ["--net-disconnect-ok"] if has_network and build.drops_connections else []
        command += ["--nvproxy"] if self.state.has_gpus else []
        if has_network and build.needs_netns_workaround:
            # Later commands join the namespace too, since the oldest builds' sockets are abstract.
            hiding = ["unshare", "--mount", "sh", "-c", _HIDE_NET_CORE, "sh"] if starts else []
            namespace = network.namespace_path(self.id)
            command = ["nsenter", f"--net={namespace}", *hiding, *command]
        if starts and "TMPDIR" in os.environ:
            # runsc builds its chroot in /tmp regardless, and old builds then fail to start.
            command = ["env", "-u", "TMPDIR", *command]
        return [*command, *words]

    def _set_restore_timeout(self, files: Path) -> None:
        """Fit the timeout to the checkpoint, and record it for a restarted worker."""
        sizes = {path.name: path.stat().st_size for path in files.iterdir()}
        state_bytes = sizes.pop(STATE_FILE, 0) * (1 if self.build.keeps_running else _COMPRESSION)
        cpu_millis = self.state.cpu_millis
        self.start_timeout = restore_timeout(state_bytes, sum(sizes.values()), cpu_millis)
        (self.folder / _TIMEOUT_FILE).write_text(str(self.start_timeout))

    async def _status(self) -> Status:
        if (state := self.read_state()) is None:
            return Status.STARTING if self.cgroup.pids() else Status.GONE
        with contextlib.suppress(FileNotFoundError):
            # The state file holds the spec, and so the env.
            self.root.state_file(self.id).chmod(0o600)
        return Status.RUNNING if state.status in ("running", "paused") else Status.STARTING

    async def _is_responsive(self) -> bool:
        return not self.probes_restore or (await self.run("ps", self.id)).status == 0

    async def _was_oom_killed(self) -> bool:
        return self.cgroup.was_oom_killed

    async def _start_error(self) -> str:
        error = ""
        if overlay.has_failed(self.folder):
            error = f"cannot mount the sandbox's files: {logs.first_error_line(self.folder)}"
        with contextlib.suppress(FileNotFoundError, ValueError):
            for entry in map(json.loads, (self.folder / _LOG_FILE).read_bytes().splitlines()):
                if entry.get("level") == "error":
                    error = str(entry.get("msg")).partition("\ngoroutine ")[0]
        return error
