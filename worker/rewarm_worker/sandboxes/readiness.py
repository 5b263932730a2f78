"""Makes a started sandbox ready: gives it its id, and runs its set-up, on_restore or ready check.

These steps are safe to repeat, so a restarted worker takes them again.
"""

import contextlib
import time
from collections.abc import Sequence

from rewarm import v1 as pb
from rewarm._system import tasks
from rewarm._values.templates import SETUP_SECONDS
from rewarm._values.text import printable
from rewarm._values.times import duration
from rewarm._values.units import format_bytes
from rewarm.errors import FailedPrecondition, RewarmError
from rewarm_worker import guest
from rewarm_worker.sandboxes import reboot
from rewarm_worker.sandboxes.sandbox import Sandbox
from rewarm_worker.system import logs

ON_RESTORE_SECONDS = 60
# The longest wait between the loss of a connection and the end of the sandbox that caused it.
_EXIT_SECONDS = 5
# Init enforces the timeout. This margin only bounds a sandbox that misbehaves.
_MARGIN_SECONDS = 10
# More is kept than is shown, so that a secret is whole when it is redacted.
_KEPT_OUTPUT_BYTES = 2**18
# The pause between two runs of a ready command doubles within these bounds.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5


async def wait_ready(sandbox: Sandbox) -> None:
    """Wait until the launch counts as started. Raise if it never will."""
    await sandbox.handle.wait_ready()
    if sandbox.has_init:
        await prepare_guest(sandbox)


async def prepare_guest(sandbox: Sandbox) -> None:
    """Run the steps that need init. The driver must have started the sandbox."""
    record, start = sandbox.folder.record, sandbox.status.start
    if start == pb.START_KIND_WARM:
        await _set_identity(sandbox)
        # A template's trial has no GPUs, which its on_restore may need.
        lacks_gpus = record.is_trial and record.claim.resources.gpu_virtualized
        if record.recipe.spec.on_restore and not lacks_gpus:
            await _run_on_restore(sandbox)
    elif start == pb.START_KIND_FILES:
        await reboot.import_changes(sandbox)
        await _wait_for_command(sandbox)
        await reboot.check_stays_up(sandbox)
    else:
        await _run_setup(sandbox)
        await _wait_for_command(sandbox)
    if record.recipe.setup.ready_command and (start != pb.START_KIND_WARM or record.is_trial):
        await _poll_ready_command(sandbox)


async def _wait_for_command(sandbox: Sandbox) -> None:
    """Have init start the command, unless it has already. Raise if that start failed."""
    handle = sandbox.handle
    if handle.is_alive:
        with contextlib.suppress(guest.ConnectionLost):
            async with sandbox.link.use() as client:
                await client.start_command()
                return
    # Init exits if it cannot start the command, so a sandbox that stays alive has started.
    if await tasks.finishes_within(_EXIT_SECONDS, handle.wait()):
        code, _ = await handle.exit_result()
        stderr = logs.first_error_line(sandbox.folder.path).encode()
        if problem := guest.parse_start_failure(code, stderr):
            raise FailedPrecondition("START_FAILED", problem)


async def _set_identity(sandbox: Sandbox) -> None:
    env, gpu_provider = sandbox.folder.env, sandbox.context.gpu_provider(sandbox.status.resources)
    overrides = gpu_provider.environment(sandbox.folder, env)
    env = {name: overrides.get(name, value) for name, value in env.items()}
    try:
        async with sandbox.link.use() as client:
            call = client.set_identity(sandbox.status.sandbox_id, env)
            if not await tasks.finishes_within(ON_RESTORE_SECONDS, call):
                raise guest.ConnectionLost(f"init did not answer in {ON_RESTORE_SECONDS} s")
    except RewarmError as error:
        if not await tasks.finishes_within(_EXIT_SECONDS, sandbox.handle.wait()):
            message = f"cannot give the restored sandbox its id: {error}"
            raise FailedPrecondition("RESTORE_FAILED", message) from None
        # The driver knows whether the restore has failed, or the command has simply exited.
        await sandbox.handle.wait_ready()


async def _run_on_restore(sandbox: Sandbox) -> None:
    sandbox.progress.step = "running on_restore"
    command = sandbox.folder.record.recipe.spec.on_restore
    problem, output = await _run(sandbox, command, ON_RESTORE_SECONDS)
    if problem:
        raise _failure(sandbox, "ON_RESTORE_FAILED", f"on_restore {problem}", output)


async def _run_setup(sandbox: Sandbox) -> None:
    """Run the lines that have not run yet. Init sends their output to the sandbox's log."""
    record, lines = sandbox.folder.record, sandbox.folder.record.recipe.setup.lines
    if record.started_line_count > record.finished_line_count:
        raise FailedPrecondition("HOST_UNFIT", "the worker was restarted during the set-up")
    deadline = time.monotonic() + SETUP_SECONDS
    for index in range(record.finished_line_count, len(lines)):
        sandbox.progress.step = f"running set-up line {index + 1} of {len(lines)}"
        record.started_line_count += 1
        sandbox.folder.save()
        seconds_left = max(1, round(deadline - time.monotonic()))
        problem, _ = await _run(sandbox, ["sh", "-c", lines[index]], seconds_left)
        if problem:
            await _check_memory(sandbox)
            message = f"set-up line {index + 1} {problem}; the sandbox's log has its output"
            raise FailedPrecondition("SETUP_FAILED", message)
        record.finished_line_count += 1
        sandbox.folder.save()


async def _poll_ready_command(sandbox: Sandbox) -> None:
    setup = sandbox.folder.record.recipe.setup
    sandbox.progress.step = "waiting for ready_command"
    deadline, pause = time.monotonic() + setup.ready_seconds, _FIRST_PAUSE
    while True:
        seconds_left = max(1, round(deadline - time.monotonic()))
        problem, output = await _run(sandbox, setup.ready_command, seconds_left)
        if not problem:
            return
        if await tasks.finishes_within(pause, sandbox.handle.wait()):
            await _check_memory(sandbox)
            code, _ = await sandbox.handle.exit_result()
            message = f"the command exited with {code} before ready_command passed"
            raise FailedPrecondition("NOT_READY", f"{message}; the sandbox's log has its output")
        if time.monotonic() >= deadline:
            limit = f"ready_timeout ({setup.ready_seconds:g} s)"
            message = f"ready_command did not pass within {limit}; its last run {problem}"
            raise _failure(sandbox, "NOT_READY", message, output)
        pause = min(2 * pause, _LONGEST_PAUSE)


async def _check_memory(sandbox: Sandbox) -> None:
    """Raise if the sandbox has been killed for its memory, which no output would show."""
    if sandbox.link.is_connected:
        return
    has_ended = await tasks.finishes_within(_EXIT_SECONDS, sandbox.handle.wait())
    if has_ended and (await sandbox.handle.exit_result()).was_oom_killed:
        limit = format_bytes(sandbox.status.resources.memory_bytes)
        message = f"it was killed for passing its limit of {limit}; give it more memory"
        raise FailedPrecondition("SETUP_FAILED", message)


async def _run(sandbox: Sandbox, command: Sequence[str], seconds: int) -> tuple[str, bytes]:
    """Run a command to its end. Return what went wrong, or "", and the end of its output."""
    request = pb.ExecSandboxRequest(command=command, timeout=duration(seconds))
    output, last = bytearray(), pb.ExecSandboxResponse(timed_out=True)

    async def run() -> None:
        async with (
            sandbox.link.use() as client,
            contextlib.aclosing(client.exec(request)) as responses,
        ):
            async for response in responses:
                output.extend(response.stdout + response.stderr)
                del output[:-_KEPT_OUTPUT_BYTES]
                if response.HasField("exit_code"):
                    last.CopyFrom(response)

    try:
        await tasks.finishes_within(seconds + _MARGIN_SECONDS, run())
    except RewarmError as error:
        return f"failed: {error}", bytes(output)
    if last.timed_out:
        return f"did not finish within {seconds} s", bytes(output)
    return f"exited with {last.exit_code}" if last.exit_code else "", bytes(output)


def _failure(sandbox: Sandbox, reason: str, message: str, output: bytes) -> FailedPrecondition:
    tail = sandbox.folder.redact_tail(output.decode(errors="replace"))
    sandbox.failure_output = printable(tail.strip())
    return FailedPrecondition(reason, message)
