"""Timeouts, pause and resume.

E2B's timeout does not run during a pause, but Rewarm's stops even a suspended sandbox. So from
before a pause until after the resume, the timeout's action is to suspend. A crash in between loses
no sandbox.
"""

from rewarm import v1 as pb
from rewarm._values.sandboxes import is_suspended
from rewarm._values.times import duration
from rewarm.errors import RewarmError, Unavailable
from rewarm_server.gateway.e2b.calls import Rpcs
from rewarm_server.gateway.e2b.identity import Options, ref

DEFAULT_TIMEOUT, MAX_TIMEOUT = 300, 365 * 86_400
# E2B's timeout counts from when the sandbox runs, so a shorter one is set only then.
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
    """Hold the timeout again if a pause and a resume have crossed. The later of the two sees it."""
    if is_suspended(sandbox) and sandbox.lifecycle.on_timeout != _SUSPEND:
        await _update(rpcs, sandbox, pb.Lifecycle(on_timeout=_SUSPEND))
