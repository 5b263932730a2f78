"""What `thunder status` says, and what to do about it."""

import enum
import json
from dataclasses import dataclass, replace

from rewarm._system.commands import NOT_FOUND, Outcome

# Reinstalling spends a token and cuts off the node's clients, so it comes last.
BAD_LOOKS, RESTARTS, STARTING_LOOKS = 3, 2, 30
FIRST_HOLD_OFF, MOST_HOLD_OFF = 10, 360


class Status(enum.Enum):
    HEALTHY = "healthy"
    ABSENT = "not enrolled"
    STARTING = "starting"
    STOPPED = "stopped"
    UNREADABLE = "giving no readable status"


class Step(enum.Enum):
    CONFIRM = enum.auto()
    WAIT = enum.auto()
    RESTART = enum.auto()
    ENROLL = enum.auto()


def parse(outcome: Outcome) -> Status:
    """The exit status tells only whether it is installed: a valid answer can come with any."""
    if outcome.status == NOT_FOUND:
        return Status.ABSENT
    try:
        said = json.loads(outcome.stdout)
        config, api, service = (said.get(key) or {} for key in ("config", "localApi", "service"))
        enrolled = config.get("authTokenConfigured")
        # A node in a transient systemd unit works, and yet never calls itself healthy.
        if said.get("healthy") is True or (enrolled and api.get("healthy")):
            return Status.HEALTHY
        if service.get("active") in ("activating", "deactivating", "reloading"):
            return Status.STARTING
    except (ValueError, AttributeError):
        return Status.UNREADABLE
    if enrolled is None:
        return Status.UNREADABLE
    return Status.STOPPED if enrolled else Status.ABSENT


@dataclass(frozen=True)
class Patience:
    bad_looks: int = 0
    restarts: int = 0
    hold_off: int = 0
    """The bad looks before another install. It doubles with each one that does not help."""


def next_step(status: Status, so_far: Patience, *, is_ours: bool) -> tuple[Step, Patience]:
    if status is Status.HEALTHY:
        return Step.CONFIRM, Patience()
    waiting = replace(so_far, bad_looks=so_far.bad_looks + 1)
    if status is not Status.ABSENT:
        if not is_ours:
            return Step.WAIT, so_far
        if waiting.bad_looks < (STARTING_LOOKS if status is Status.STARTING else BAD_LOOKS):
            return Step.WAIT, waiting
        if so_far.restarts < RESTARTS:
            return Step.RESTART, replace(so_far, bad_looks=0, restarts=so_far.restarts + 1)
    if waiting.bad_looks < so_far.hold_off:
        return Step.WAIT, waiting
    return Step.ENROLL, Patience(hold_off=min(2 * so_far.hold_off or FIRST_HOLD_OFF, MOST_HOLD_OFF))
