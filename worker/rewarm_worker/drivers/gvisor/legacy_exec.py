"""Runs an exec with `runsc exec`, in a sandbox of spec_version 1, which has no init."""

import contextlib
import json
import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from rewarm import v1 as pb
from rewarm._system import tasks
from rewarm_worker.driver import SandboxGone
from rewarm_worker.drivers.gvisor.handle import SPEC_FILE, GvisorHandle
from rewarm_worker.system import execs, file_ops

# runsc writes its own errors to the end of an exec's stderr.
_EXEC_ERROR = re.compile(
    rb"(waiting on pid \d+|executing processes for container|loading container[^:]*): .*\n\Z"
)
_EXIT_SECONDS = 5


async def run(
    handle: GvisorHandle, command: Sequence[str]
) -> AsyncGenerator[pb.ExecSandboxResponse]:
    async with (
        _exec_command(handle, command) as host_command,
        contextlib.aclosing(execs.run(host_command, handle.folder)) as outputs,
    ):
        async for output in outputs:
            error = _EXEC_ERROR.search(output.stderr, max(0, len(output.stderr) - 1000))
            if error and await tasks.finishes_within(_EXIT_SECONDS, handle.wait()):
                if error.start():
                    yield pb.ExecSandboxResponse(stderr=output.stderr[: error.start()])
                raise SandboxGone
            yield output


@contextlib.asynccontextmanager
async def _exec_command(handle: GvisorHandle, command: Sequence[str]) -> AsyncIterator[list[str]]:
    """Yield the `runsc exec` command. Leaving the block early kills the process."""
    # Flags would show the env in `ps`. The file is in runsc's root, since the disk can be full.
    process = json.loads((handle.folder / SPEC_FILE).read_bytes())["process"]
    process["args"] = list(command)
    process_file = handle.root.path / f"{handle.id}.exec-{secrets.token_hex(8)}.json"
    pid_file = process_file.with_suffix(".pid")
    file_ops.replace(process_file, json.dumps(process).encode())
    flags = f"--process={process_file}", f"--internal-pid-file={pid_file}"
    try:
        yield handle.command("exec", *flags, handle.id)
    except BaseException:
        with contextlib.suppress(OSError):
            await handle.run("kill", f"--pid={pid_file.read_text()}", handle.id, "KILL")
        raise
    finally:
        process_file.unlink(missing_ok=True)
        pid_file.unlink(missing_ok=True)
