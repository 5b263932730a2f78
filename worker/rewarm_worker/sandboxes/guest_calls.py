"""Admits calls on a sandbox's processes and files, and hands them to its init."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

from rewarm import v1 as pb
from rewarm._system import tasks
from rewarm.errors import FailedPrecondition
from rewarm_worker.driver import SandboxGone
from rewarm_worker.guest import ConnectionLost, GuestClient
from rewarm_worker.sandboxes.sandbox import CallCounter, Sandbox
from rewarm_worker.sandboxes.states import Phase

MAX_EXECS = 256
# After a lost connection, a call waits this long for the sandbox to die, and then for its status.
_DEATH_SECONDS, _END_SECONDS = 2, 5


def no_init_error(feature: str) -> FailedPrecondition:
    message = (
        f"{feature} needs init, which a sandbox or a snapshot from release 0.1 does not have; "
        "start a new sandbox from its spec"
    )
    return FailedPrecondition("SANDBOX_HAS_NO_INIT", message)


@contextlib.asynccontextmanager
async def connect(sandbox: Sandbox, rpc: str) -> AsyncIterator[GuestClient]:
    """Wait until the sandbox runs, and yield its client. A checkpoint does not wait for this."""
    await sandbox.wait_running()
    if not sandbox.has_init:
        raise no_init_error(rpc)
    with _in_use(sandbox):
        async with _explain_loss(sandbox), sandbox.link.use() as client:
            yield client


@contextlib.asynccontextmanager
async def connect_counted(
    sandbox: Sandbox, rpc: str, counter: CallCounter
) -> AsyncIterator[GuestClient]:
    """Yield the sandbox's client, and count the call, so that a pause gives it time to finish."""
    await sandbox.wait_running()
    with counter.track():
        async with connect(sandbox, rpc) as client:
            yield client


async def execute(
    sandbox: Sandbox, request: pb.ExecSandboxRequest
) -> AsyncGenerator[pb.ExecSandboxResponse]:
    await sandbox.wait_running()
    if sandbox.execs.count == MAX_EXECS:
        message = f"the sandbox already runs {MAX_EXECS} execs; wait for one to end"
        raise FailedPrecondition("TOO_MANY_EXECS", message)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(sandbox.execs.track())
        if legacy_exec := sandbox.handle.legacy_exec:
            _check_no_options(request)
            stack.enter_context(_in_use(sandbox))
            await stack.enter_async_context(_explain_loss(sandbox))
            outputs = legacy_exec(request.command)
        else:
            client = await stack.enter_async_context(connect(sandbox, "ExecSandbox"))
            outputs = client.exec(request)
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                yield output


@contextlib.contextmanager
def _in_use(sandbox: Sandbox) -> Iterator[None]:
    try:
        with sandbox.all_calls.track():
            yield
    finally:
        sandbox.touch()


def _check_no_options(request: pb.ExecSandboxRequest) -> None:
    names = [field.name for field, _ in request.ListFields()]
    if options := [name for name in names if name not in ("sandbox_id", "command")]:
        raise no_init_error(f"ExecSandbox with {', '.join(options)}")


@contextlib.asynccontextmanager
async def _explain_loss(sandbox: Sandbox) -> AsyncIterator[None]:
    """Report that the sandbox has ended, if that is why a call has lost its connection."""
    try:
        yield
    except (ConnectionLost, SandboxGone) as error:
        if isinstance(error, ConnectionLost) and not await _is_ending(sandbox):
            raise
        await tasks.finishes_within(_END_SECONDS, sandbox.wait_for(Phase.GONE))
        raise sandbox.not_running_error() from None


async def _is_ending(sandbox: Sandbox) -> bool:
    """Return whether the sandbox is ending, other than by a checkpoint."""
    leaves_running = sandbox.wait_until(lambda state: state.phase is not Phase.RUNNING)
    await tasks.finishes_within(_DEATH_SECONDS, leaves_running)
    state = sandbox.state
    goes_on = state.phase in (Phase.RUNNING, Phase.CHECKPOINTING, Phase.FROZEN)
    return not (goes_on or state.was_checkpointed)
