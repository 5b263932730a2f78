"""What callers ask of a sandbox, for its life to carry out."""

import asyncio

from rewarm import v1 as pb
from rewarm.errors import RewarmError


class StopOrder:
    def __init__(self) -> None:
        self.is_given = asyncio.Event()
        self.grace_is_up = asyncio.Event()
        self.reason = ""

    def give(self, grace: float, reason: str = "") -> None:
        """Of several, the first reason counts, and the grace that is up first."""
        self.reason = self.reason or reason
        self.is_given.set()
        if grace:
            asyncio.get_running_loop().call_later(grace, self.grace_is_up.set)
        else:
            self.grace_is_up.set()


class CheckpointOrder:
    def __init__(self, request: pb.CheckpointSandboxRequest) -> None:
        self.request = request
        self.is_answered = asyncio.Event()
        self.failure: RewarmError | None = None

    def answer(self, failure: RewarmError | None) -> None:
        """Only the first answer counts."""
        if not self.is_answered.is_set():
            self.failure = failure
            self.is_answered.set()
