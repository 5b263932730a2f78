"""Maps E2B's timeout, pause and resume onto Rewarm's lifecycle.

E2B's timeout does not run during a pause, but Rewarm's stops even a suspended sandbox. So a pause
first sets `on_timeout` to SUSPEND, and a resume sets it back last. In that order, a crash between
the steps never lets the timeout stop a paused sandbox.
"""

from rewarm import v1 as pb
from rewarm._values.sandboxes import is_suspended
from rewarm._values.times import duration
from rewarm.errors import RewarmError, Unavailable
from rewarm_server.gateway.e2b.calls import Rpcs
from rewarm_server.gateway.e2b.identity import Options, ref

DEFAULT_TIMEOUT, MAX_TIMEOUT = 300, 365 * 86_400
# A sandbox has at least this timeout while it starts, since E2B's counts only once it runs.
START_TIMEOUT = 120
_SUSPEND, _STOP = pb.TIMEOUT_ACTION_SUSPEND, pb.TIMEOUT_ACTION_STOP


def to_lifecycle(options: Options, seconds: int) -> pb.Lifecycle:
    action = _SUSPEND if options.auto_pause else _STOP
    # A timeout of 0 means now, but Rewarm's must be positive.
    return pb.Lifecycle(timeout=duration(seconds or 0.001), on_timeout=action)


async def _update(rpcs: Rpcs, sandbox: pb.Sandbox, lifecycle: pb.Lifecycle) -> pb.Sandbox:
    fields = [field.name for field, _ in lifecycle.ListFields()]
    request = pb.UpdateSandboxRequest(**ref(sandbox), lifecycle=lifecycle, lifecycle_fields=fields)
    return (await rpcs.run(request, pb.UpdateSandboxResponse)).sandbox


async def set_timeout(rpcs: Rpcs, sandbox: pb.Sandbox, seconds: int) -> None:
    """Start the timeout again. Its action stays, since a pause may have begun meanwhile."""
    lifecycle = to_lifecycle(Options.of(sandbox), seconds)
    await _update(rpcs, sandbox, pb.Lifecycle(timeout=lifecycle.timeout))


async def pause(rpcs: Rpcs, sandbox: pb.Sandbox) -> None:
    """Pause the sandbox. Like a resume, this goes on if its caller leaves."""
    await rpcs.call.namespace.launches.run(_pause(rpcs, sandbox))


async def resume(rpcs: Rpcs, sandbox: pb.Sandbox, seconds: int) -> None:
    await rpcs.call.namespace.launches.run(_resume(rpcs, sandbox, seconds))


async def _pause(rpcs: Rpcs, sandbox: pb.Sandbox) -> None:
    stops = sandbox.lifecycle.on_timeout != _SUSPEND
    if stops:
        await _update(rpcs, sandbox, pb.Lifecycle(on_timeout=_SUSPEND))
    try:
        done = await rpcs.run(pb.SuspendSandboxRequest(**ref(sandbox)), pb.SuspendSandboxResponse)
    except RewarmError as error:
        # After UNAVAILABLE, the sandbox may still become suspended.
        if stops and not isinstance(error, Unavailable):
            await _keep_paused(rpcs, await _update(rpcs, sandbox, pb.Lifecycle(on_timeout=_STOP)))
        raise
    await _keep_paused(rpcs, done.sandbox)


async def _resume(rpcs: Rpcs, sandbox: pb.Sandbox, seconds: int) -> None:
    # A resume starts the old timeout again, which must not pass before the new one is set.
    if sandbox.lifecycle.timeout.seconds < START_TIMEOUT:
        await set_timeout(rpcs, sandbox, START_TIMEOUT)
    await rpcs.resuming().run(pb.ResumeSandboxRequest(**ref(sandbox)), pb.ResumeSandboxResponse)
    lifecycle = to_lifecycle(Options.of(sandbox), seconds)
    await _keep_paused(rpcs, await _update(rpcs, sandbox, lifecycle))


async def _keep_paused(rpcs: Rpcs, sandbox: pb.Sandbox) -> None:
    """Set `on_timeout` back to SUSPEND if the sandbox is suspended without it.

    That happens when a pause and a resume overlap. Both end with this, so the later one fixes it.
    """
    if is_suspended(sandbox) and sandbox.lifecycle.on_timeout != _SUSPEND:
        await _update(rpcs, sandbox, pb.Lifecycle(on_timeout=_SUSPEND))
