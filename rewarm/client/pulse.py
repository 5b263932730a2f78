"""How a daemon stays in touch with a control plane that comes and goes."""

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
# Until the server has named its interval.
_FIRST_INTERVAL = 5.0


class Pulse:
    """Repeats a call, which gives the seconds until the next, and at once after a change."""

    def __init__(self, log: Any) -> None:
        self.accepted = asyncio.Event()
        """Set once the first call has succeeded."""
        self._log = log
        self._changed = asyncio.Event()
        self._interval = _FIRST_INTERVAL
        self._trouble = ""

    def hurry(self) -> None:
        self._changed.set()

    async def run(self, call: Callable[[], Awaitable[float]]) -> None:
        """Raises a `RewarmError` if the server refuses in a way that will not pass."""

        async def attempt() -> float:
            self._changed.clear()
            return await call()

        while True:
            self._interval = await tenacity.AsyncRetrying(
                retry=tenacity.retry_if_exception(self._may_pass),
                # Full jitter, so that a fleet returns from an outage spread over a whole interval.
                wait=tenacity.wait_random_exponential(multiplier=0.25, max=self._interval),
                before_sleep=self._note_trouble,
            )(attempt)
            self.accepted.set()
            if self._trouble:
                self._trouble = ""
                self._log.info("in touch with the control plane again")
            with contextlib.suppress(TimeoutError):
                # Jitter keeps daemons that booted together from staying in step.
                async with asyncio.timeout(self._interval * random.uniform(0.75, 1)):
                    await self._changed.wait()

    def _may_pass(self, error: BaseException) -> bool:
        if isinstance(error, Unauthenticated | SetupError):
            # At boot a bad token is a mistake. Later, someone may yet replace the token file.
            return self.accepted.is_set()
        if isinstance(error, FailedPrecondition):
            return error.reason == "INSTANCE_SUPERSEDED"
        final = InvalidArgument | PermissionDenied | ResourceExhausted
        return isinstance(error, RewarmError) and (
            error.reason == OVERLOADED or not isinstance(error, final)
        )

    def _note_trouble(self, state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        if (trouble := getattr(error, "reason", "SETUP")) != self._trouble:
            self._trouble = trouble
            self._log.warning("not accepted; will keep trying", reason=trouble, error=str(error))
