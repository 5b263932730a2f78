"""What `thunder status` says, and what to do about it."""

import enum
import json
from dataclasses import dataclass

from rewarm.commands import NOT_FOUND, Outcome

# Reinstalling spends a token and cuts off the node's clients, so it comes last.
BAD_LOOKS, RESTARTS, STARTING_LOOKS = 3, 2, 30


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


def next_step(status: Status, so_far: Patience) -> tuple[Step, Patience]:
    if status is Status.HEALTHY:
        return Step.CONFIRM, Patience()
    if status is Status.ABSENT:
        return Step.ENROLL, Patience()
    if so_far.bad_looks + 1 < (STARTING_LOOKS if status is Status.STARTING else BAD_LOOKS):
        return Step.WAIT, Patience(so_far.bad_looks + 1, so_far.restarts)
    if so_far.restarts < RESTARTS:
        return Step.RESTART, Patience(0, so_far.restarts + 1)
    return Step.ENROLL, Patience()
