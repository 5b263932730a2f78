"""The loop that keeps a daemon reporting to the control plane, through outages."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable
from typing import Any

import tenacity

from rewarm.errors import (
    OVERLOADED,
    FailedPrecondition,
    InvalidArgument,
    PermissionDenied,
    ResourceExhausted,
    RewarmError,
    SetupError,
    Unauthenticated,
)

CALL_TIMEOUT = 5.0
# This applies until the server has sent its own interval.
_FIRST_INTERVAL = 5.0


class HeartbeatLoop:
    """Repeats a call that returns the seconds until the next one. `wake` repeats it at once."""

    def __init__(self, log: Any) -> None:
        self.accepted = asyncio.Event()
        """Set once the first call has succeeded."""
        self._log = log
        self._changed = asyncio.Event()
        self._interval = _FIRST_INTERVAL
        self._failure_reason = ""

    def wake(self) -> None:
        self._changed.set()

    async def run(self, call: Callable[[], Awaitable[float]]) -> None:
        """Loop until cancelled. Raise a `RewarmError` if the server refuses permanently."""

        async def attempt() -> float:
            self._changed.clear()
            task = asyncio.current_task()
            assert task
            cancellations = task.cancelling()
            try:
                return await call()
            finally:
                # An error during the call's clean-up could hide a cancellation, and be retried.
                if task.cancelling() > cancellations:
                    raise asyncio.CancelledError

        while True:
            self._interval = await tenacity.AsyncRetrying(
                retry=tenacity.retry_if_exception(self._is_transient),
                # Full jitter spreads a fleet's return from an outage over a whole interval.
                wait=tenacity.wait_random_exponential(multiplier=0.25, max=self._interval),
                before_sleep=self._log_failure,
            )(attempt)
            self.accepted.set()
            if self._failure_reason:
                self._failure_reason = ""
                self._log.info("reconnected to the control plane")
            with contextlib.suppress(TimeoutError):
                # Jitter keeps daemons that booted together from staying in step.
                async with asyncio.timeout(self._interval * random.uniform(0.75, 1)):
                    await self._changed.wait()

    def _is_transient(self, error: BaseException) -> bool:
        if isinstance(error, Unauthenticated | SetupError):
            # At boot a bad token is a mistake. Later, someone may still replace the token file.
            return self.accepted.is_set()
        if isinstance(error, FailedPrecondition):
            return error.reason == "INSTANCE_SUPERSEDED"
        if isinstance(error, InvalidArgument | PermissionDenied | ResourceExhausted):
            return error.reason == OVERLOADED
        return isinstance(error, RewarmError)

    def _log_failure(self, state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        if (reason := getattr(error, "reason", "SETUP")) != self._failure_reason:
            self._failure_reason = reason
            self._log.warning("report failed; retrying", reason=reason, error=str(error))
