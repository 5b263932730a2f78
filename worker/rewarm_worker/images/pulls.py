"""Runs the programs that pull images, and decides which of their failures to retry."""

import asyncio
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import tenacity

from rewarm import v1 as pb
from rewarm._system import commands, tasks
from rewarm._values.text import redact_secrets
from rewarm.errors import FailedPrecondition
from rewarm_worker.system import disk

# An engine shows no progress, so only its whole pull has a timeout.
_ENGINE_SECONDS, _SKOPEO_SECONDS = 3600, 24 * 3600
# A registry that is a cache can be silent for minutes while it fetches a layer itself.
_STALL_SECONDS, _STALL_ATTEMPTS = 300, 3
_STALLED = commands.CommandResult(None, "", "the registry has stopped sending data")
# These precede the registry's own error, where a full disk is the registry's and not the worker's.
_REGISTRY_ERROR = re.compile(r"reading (manifest|blob)|fetching blob")
_MIRRORS_ERRORS = re.compile(r"\(Mirrors also failed: .*\]\): ", re.DOTALL)
# skopeo blames the image's name for any failure to open it, such as a missing tag or a bad login.
_LOG_LINE = re.compile(r'time="\S+" level=\w+ msg="(?:Error parsing image name \S+ )?(.*)"')


class _Outage(NamedTuple):
    pattern: str
    """How skopeo, podman and Docker report it."""
    wait_seconds: float
    """How long the waits between retries may total."""
    step: str


_OUTAGES = (
    _Outage(
        r"too ?many ?requests|(status|code|http|registry):? 429\b",
        600,
        "waiting, since the registry limits the rate of pulls",
    ),
    _Outage(
        r"(status|code|http|registry):? (408|5\d\d)\b|connection reset|broken pipe|(: |unexpected )"
        r"EOF\b|stream error|GOAWAY|server closed|handshake timeout|connection broken",
        30,
        "waiting, since the registry has failed",
    ),
    # A mistyped registry gives these errors too, so they are retried only briefly.
    _Outage(r"dial tcp|i/o timeout", 3, "waiting, since the registry is unreachable"),
)


async def run(
    command: Sequence[str],
    image: str,
    progress: pb.Progress,
    cwd: Path | None = None,
    *,
    shows_progress: bool = True,
) -> str:
    """Run a pull command and return its output. Retry with backoff while the registry is down.

    If `shows_progress`, an attempt has stalled when `progress.done_bytes` stops changing.
    """

    async def attempt() -> commands.CommandResult:
        progress.step = "pulling the image"
        if not shows_progress:
            return await commands.run(command, _ENGINE_SECONDS, cwd=cwd)
        pull = asyncio.ensure_future(commands.run(command, _SKOPEO_SECONDS, cwd=cwd))
        await tasks.race(pull, _wait_for_stall(progress))
        return _STALLED if pull.cancelled() else pull.result()

    def should_retry(state: tenacity.RetryCallState) -> bool:
        assert state.outcome
        outcome = state.outcome.result()
        if outcome is _STALLED:
            return state.attempt_number < _STALL_ATTEMPTS
        outage = _find_outage(outcome.stderr) if outcome.status else None
        if outage is None or state.idle_for >= outage.wait_seconds:
            return False
        progress.step = outage.step
        return True

    wait = tenacity.wait_random_exponential(multiplier=0.5, min=0.25, max=30)
    retrying = tenacity.AsyncRetrying(retry=should_retry, wait=wait)
    outcome: commands.CommandResult = await retrying(attempt)
    check_result(outcome, command[0], f"pull {image}")
    return outcome.stdout


def check_result(outcome: commands.CommandResult, program: str, task: str) -> None:
    if outcome.status == commands.NOT_FOUND:
        raise FailedPrecondition("HOST_UNFIT", f"images need {program} on the worker's PATH")
    stderr = _LOG_LINE.sub(lambda line: line[1].replace('\\"', '"'), outcome.stderr)
    if problem := outcome._replace(stderr=stderr).describe_error(program):
        if not _REGISTRY_ERROR.search(problem):
            disk.check_not_full(problem, task)
        raise pull_error(task, redact_secrets(problem))


def pull_error(task: str, problem: str) -> FailedPrecondition:
    return FailedPrecondition("IMAGE_PULL_FAILED", f"cannot {task}: {problem}")


def is_registry_down(outcome: commands.CommandResult) -> bool:
    """Return whether a command failed for lack of an answer from the registry itself."""
    own_error = _MIRRORS_ERRORS.sub("", outcome.stderr)
    return outcome.status is None or bool(outcome.status and _find_outage(own_error))


async def _wait_for_stall(progress: pb.Progress) -> None:
    polls, quiet_polls = 10, 0
    while quiet_polls < polls:
        before = progress.done_bytes
        await asyncio.sleep(_STALL_SECONDS / polls)
        quiet_polls = quiet_polls + 1 if progress.done_bytes == before else 0


def _find_outage(error: str) -> _Outage | None:
    return next((each for each in _OUTAGES if re.search(each.pattern, error, re.IGNORECASE)), None)
