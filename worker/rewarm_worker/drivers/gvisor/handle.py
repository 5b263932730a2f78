"""The handle on one gVisor sandbox."""

import asyncio
import contextlib
import json
import os
import re
import secrets
import signal
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition
from rewarm_worker.driver import SandboxGone
from rewarm_worker.drivers.gvisor import overlay
from rewarm_worker.drivers.gvisor.checkpointer import GvisorCheckpointer
from rewarm_worker.drivers.gvisor.cli import LOG_FILE, SPEC_FILE, RunscCli
from rewarm_worker.drivers.shim_handle import ShimHandle, Status
from rewarm_worker.system import execs, logs, records
from rewarm_worker.system.cgroup import Cgroup

# runsc writes its own errors to the end of an exec's stderr.
_EXEC_ERROR = re.compile(
    rb"(waiting on pid \d+|executing processes for container|loading container[^:]*): .*\n\Z"
)
_EXIT_SECONDS = 5


class GvisorHandle(ShimHandle):
    poll_interval = 0.004

    def __init__(self, cli: RunscCli, *, allow_lossy_checkpoints: bool) -> None:
        super().__init__(cli.folder, is_restore=cli.state.is_restore)
        self.checkpointer = GvisorCheckpointer(self, cli, allow_lossy=allow_lossy_checkpoints)
        self._cli = cli
        self._id = cli.launch_id

    async def signal(self, number: signal.Signals) -> None:
        if number != signal.SIGKILL:
            await self._cli.run("kill", self._id, number.name)
            return
        # Kill it from outside, since a sandbox that hangs would not answer runsc.
        state, pids = self._cli.root.read_state(self._id), Cgroup(self._id).pids()
        for pid in pids or ([state.sandbox_pid] if state else []):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    async def exec(self, command: Sequence[str]) -> AsyncGenerator[pb.ExecSandboxResponse]:
        async with (
            self._exec_command(command) as host_command,
            contextlib.aclosing(execs.run(host_command, self.folder)) as outputs,
        ):
            async for output in outputs:
                error = _EXEC_ERROR.search(output.stderr, max(0, len(output.stderr) - 1000))
                if error and output.stderr.endswith(b": try again\n"):
                    message = "the sandbox has as many processes as its max_processes allows"
                    raise FailedPrecondition("TOO_MANY_PROCESSES", message)
                if error and await self._is_exiting():
                    if error.start():
                        yield pb.ExecSandboxResponse(stderr=output.stderr[: error.start()])
                    raise SandboxGone
                yield output

    @contextlib.asynccontextmanager
    async def _exec_command(self, command: Sequence[str]) -> AsyncIterator[list[str]]:
        """Yield the `runsc exec` command. Leaving the block early kills the process."""
        # Flags would show the env in `ps`. The file is in runsc's root, since the disk can be full.
        process = json.loads((self.folder / SPEC_FILE).read_bytes())["process"]
        process["args"] = list(command)
        process_file = self._cli.root.path / f"{self._id}.exec-{secrets.token_hex(8)}.json"
        pid_file = process_file.with_suffix(".pid")
        records.replace(process_file, json.dumps(process).encode())
        flags = f"--process={process_file}", f"--internal-pid-file={pid_file}"
        try:
            yield self._cli.command("exec", *flags, self._id)
        except BaseException:
            with contextlib.suppress(OSError):
                await self._cli.run("kill", f"--pid={pid_file.read_text()}", self._id, "KILL")
            raise
        finally:
            process_file.unlink(missing_ok=True)
            pid_file.unlink(missing_ok=True)

    async def _is_exiting(self) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_SECONDS):
                await self.wait()
            return True
        return False

    async def _status(self) -> Status:
        if (state := self._cli.root.read_state(self._id)) is None:
            return Status.STARTING if Cgroup(self._id).pids() else Status.GONE
        with contextlib.suppress(FileNotFoundError):
            # The state file holds the spec, and so the env.
            self._cli.root.state_file(self._id).chmod(0o600)
        return Status.RUNNING if state.status in ("running", "paused") else Status.STARTING

    async def _is_responsive(self) -> bool:
        return (await self._cli.run("ps", self._id)).status == 0

    async def _was_oom_killed(self) -> bool:
        return Cgroup(self._id).was_oom_killed

    async def _start_error(self) -> str:
        error = ""
        if overlay.has_failed(self.folder):
            error = f"cannot mount the sandbox's files: {logs.first_error_line(self.folder)}"
        with contextlib.suppress(FileNotFoundError, ValueError):
            for entry in map(json.loads, (self.folder / LOG_FILE).read_bytes().splitlines()):
                if entry.get("level") == "error":
                    error = str(entry.get("msg")).partition("\ngoroutine ")[0]
        return error
