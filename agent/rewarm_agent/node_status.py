"""Parsing `thunder status`, and deciding what to do about it."""

import enum
import json
from dataclasses import dataclass, replace

from rewarm._system.commands import NOT_FOUND, CommandResult

# Reinstalling spends a token and cuts off the node's clients, so it comes last.
MAX_FAILED_POLLS, MAX_RESTARTS, MAX_STARTING_POLLS = 3, 2, 30
MIN_INSTALL_DELAY, MAX_INSTALL_DELAY = 10, 360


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


def parse(result: CommandResult) -> Status:
    """Parse the status. The exit code shows only whether Thunder is installed."""
    if result.status == NOT_FOUND:
        return Status.ABSENT
    try:
        report = json.loads(result.stdout)
        config, api, service = (report.get(key) or {} for key in ("config", "localApi", "service"))
        enrolled = config.get("authTokenConfigured")
        # A node in a transient systemd unit works, but never reports itself healthy.
        if report.get("healthy") is True or (enrolled and api.get("healthy")):
            return Status.HEALTHY
        if service.get("active") in ("activating", "deactivating", "reloading"):
            return Status.STARTING
    except (ValueError, AttributeError):
        return Status.UNREADABLE
    if enrolled is None:
        return Status.UNREADABLE
    return Status.STOPPED if enrolled else Status.ABSENT


@dataclass(frozen=True)
class RestartBackoff:
    failed_polls: int = 0
    restarts: int = 0
    install_delay: int = 0
    """The failed polls before another install. It doubles with each install that does not help."""


def next_step(
    status: Status, backoff: RestartBackoff, *, is_ours: bool
) -> tuple[Step, RestartBackoff]:
    """Decide what to do after one poll: wait first, then restart, and reinstall only at the end."""
    if status is Status.HEALTHY:
        return Step.CONFIRM, RestartBackoff()
    waiting = replace(backoff, failed_polls=backoff.failed_polls + 1)
    if status is not Status.ABSENT:
        if not is_ours:
            return Step.WAIT, backoff
        limit = MAX_STARTING_POLLS if status is Status.STARTING else MAX_FAILED_POLLS
        if waiting.failed_polls < limit:
            return Step.WAIT, waiting
        if backoff.restarts < MAX_RESTARTS:
            return Step.RESTART, replace(backoff, failed_polls=0, restarts=backoff.restarts + 1)
    if waiting.failed_polls < backoff.install_delay:
        return Step.WAIT, waiting
    delay = min(2 * backoff.install_delay or MIN_INSTALL_DELAY, MAX_INSTALL_DELAY)
    return Step.ENROLL, RestartBackoff(install_delay=delay)
