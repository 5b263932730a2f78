"""Errors from calls to Thunder, and retries for the transient ones."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import tenacity

from rewarm.errors import FailedPrecondition, Unavailable

T = TypeVar("T")


class ThunderUnavailable(Unavailable):
    """A transient failure."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__("THUNDER_UNAVAILABLE", f"Thunder {cause}")
        self.retry_after = retry_after


class ThunderRejected(FailedPrecondition):
    """Thunder accepted the API token, but rejected the request."""

    def __init__(self, action: str, status: int) -> None:
        super().__init__("THUNDER_REJECTED", f"Thunder refused to {action} (HTTP {status})")
        self.status = status


async def with_retries(seconds: float, attempt: Callable[[], Awaitable[T]]) -> T:
    """Retry transient failures with jitter. After `seconds`, raise the last one."""
    backoff = tenacity.wait_random_exponential(multiplier=0.2, max=4)
    last = ThunderUnavailable(f"did not answer within {seconds:.1f} s")

    def wait(state: tenacity.RetryCallState) -> float:
        nonlocal last
        if state.outcome and isinstance(error := state.outcome.exception(), ThunderUnavailable):
            last = error
        return last.retry_after + backoff(state)

    # tenacity awaits only coroutine functions, and `attempt` may be a lambda.
    async def once() -> T:
        return await attempt()

    retry = tenacity.retry_if_exception_type(ThunderUnavailable)
    try:
        async with asyncio.timeout(seconds):
            return await tenacity.AsyncRetrying(retry=retry, wait=wait)(once)
    except TimeoutError:
        raise last from None
