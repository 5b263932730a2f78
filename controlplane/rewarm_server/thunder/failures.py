"""How a call to Thunder fails, and the retries for what may pass."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import tenacity

from rewarm.errors import FailedPrecondition, Unavailable

T = TypeVar("T")


class ThunderUnavailable(Unavailable):
    """A fault that may pass."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__("THUNDER_UNAVAILABLE", f"Thunder {cause}")
        self.retry_after = retry_after


class Rejected(FailedPrecondition):
    """Thunder accepted the API token, and refused the request."""

    def __init__(self, action: str, status: int) -> None:
        super().__init__("THUNDER_REJECTED", f"Thunder refused to {action} (HTTP {status})")
        self.status = status


async def with_retries(seconds: float, attempt: Callable[[], Awaitable[T]]) -> T:
    """Retry what may pass, with jitter, and give up with the last cause when the time is up."""
    backoff = tenacity.wait_random_exponential(multiplier=0.2, max=4)
    last = ThunderUnavailable(f"did not answer within {seconds:.1f} s")

    def wait(state: tenacity.RetryCallState) -> float:
        nonlocal last
        if state.outcome and isinstance(error := state.outcome.exception(), ThunderUnavailable):
            last = error
        return last.retry_after + backoff(state)

    async def once() -> T:
        return await attempt()

    try:
        async with asyncio.timeout(seconds):
            retry = tenacity.retry_if_exception_type(ThunderUnavailable)
            return await tenacity.AsyncRetrying(retry=retry, wait=wait)(once)
    except TimeoutError:
        raise last from None
