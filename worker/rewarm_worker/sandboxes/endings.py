"""How a sandbox has ended, from what is known of it. No I/O."""

import signal

from rewarm import v1 as pb
from rewarm._values.units import format_bytes
from rewarm.errors import RewarmError


def verdict(
    *,
    failure: RewarmError | None,
    was_checkpointed: bool,
    stop_reason: str | None,
    has_started: bool,
    code: int | None,
    exceeded_bytes: int,
) -> pb.Sandbox:
    """Its state, reason and exit code.

    `stop_reason` is None unless a stop was asked for. `exceeded_bytes` is a limit that it was
    killed for.
    """
    if failure:
        return pb.Sandbox(state=pb.SANDBOX_STATE_FAILED, state_reason=str(failure))
    if was_checkpointed:
        return pb.Sandbox(state=pb.SANDBOX_STATE_CHECKPOINTED)
    if stop_reason is not None:
        if not has_started:
            reason = stop_reason or "it was stopped before it started"
            return pb.Sandbox(state=pb.SANDBOX_STATE_STOPPED, state_reason=reason)
        return pb.Sandbox(state=pb.SANDBOX_STATE_STOPPED, state_reason=stop_reason, exit_code=code)
    if exceeded_bytes and code != 0:
        return pb.Sandbox(
            state=pb.SANDBOX_STATE_OUT_OF_MEMORY,
            state_reason=f"it was killed for passing its limit of {format_bytes(exceeded_bytes)}",
            # Newer builds of runsc exit with a plain 1.
            exit_code=128 + signal.SIGKILL,
        )
    if code is None:
        reason = "its exit code is unknown: its shim was killed, or the host went down"
        return pb.Sandbox(state=pb.SANDBOX_STATE_EXITED, state_reason=reason)
    return pb.Sandbox(state=pb.SANDBOX_STATE_EXITED, exit_code=code)
