"""Retries, errors and name parsing for image pulls, shared by all drivers."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tenacity

from rewarm import v1 as pb
from rewarm._system import commands
from rewarm._values.addresses import Address
from rewarm._values.text import redact_secrets
from rewarm.errors import FailedPrecondition
from rewarm_worker.system import disk

_PULL_SECONDS, _RETRY_SECONDS = 3600, 600
_RATE_LIMITED = re.compile(r"too ?many ?requests|(status|code|http):? 429\b", re.IGNORECASE)
# These precede the registry's own error, where a full disk is the registry's and not the worker's.
_REGISTRY_ERROR = re.compile(r"reading (manifest|blob)|fetching blob")


async def run(
    command: Sequence[str], image: str, progress: pb.Progress, cwd: Path | None = None
) -> str:
    """Run a pull command and return its output. Retry with backoff on HTTP 429."""

    async def attempt() -> commands.CommandResult:
        progress.step = "pulling the image"
        return await commands.run(command, _PULL_SECONDS, cwd=cwd)

    def report_wait(_: tenacity.RetryCallState) -> None:
        progress.step = "waiting, since the registry limits the rate of pulls"

    outcome: commands.CommandResult = await tenacity.AsyncRetrying(
        retry=tenacity.retry_if_result(_was_rate_limited),
        wait=tenacity.wait_random_exponential(multiplier=1, min=0.5, max=60),
        stop=tenacity.stop_after_delay(_RETRY_SECONDS),
        before_sleep=report_wait,
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )(attempt)
    check_result(outcome, command[0], f"pull {image}")
    return outcome.stdout


def check_result(outcome: commands.CommandResult, program: str, task: str) -> None:
    if outcome.status == commands.NOT_FOUND:
        raise FailedPrecondition("HOST_UNFIT", f"images need {program} on the worker's PATH")
    if problem := outcome.describe_error(program):
        if not _REGISTRY_ERROR.search(problem):
            disk.check_not_full(problem, task)
        message = f"cannot {task}: {redact_secrets(problem)}"
        raise FailedPrecondition("IMAGE_PULL_FAILED", message)


def default_command(config: Mapping[str, Any]) -> list[str]:
    return [*(config.get("Entrypoint") or ()), *(config.get("Cmd") or ())]


def _was_rate_limited(outcome: commands.CommandResult) -> bool:
    return bool(outcome.status and _RATE_LIMITED.search(outcome.stderr))


def repository(image: str) -> str:
    """Return the image's name without its tag and digest."""
    return re.sub(r":[^:/]+$", "", image.partition("@")[0])


def is_on_loopback(image: str) -> bool:
    """Return whether the image's registry is on loopback, where TLS is optional as in Docker."""
    registry, slash, _ = image.partition("/")
    return bool(slash) and Address(registry.partition(":")[0], 0).is_loopback
