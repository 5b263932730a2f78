"""What commands read from files and flags."""

from __future__ import annotations

import contextlib
import re
import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from rewarm._app.flags import Bytes, Count, CpuMillis
from rewarm._setup_errors import SetupError, UsageError
from rewarm._values import units
from rewarm._values.ids import ID_PATTERN
from rewarm._values.text import quote
from rewarm.cli.lazy import clients, files, json_format, pb, times
from rewarm.cli.selectors import SelectorFlags

if TYPE_CHECKING:
    from google.protobuf.duration_pb2 import Duration
    from google.protobuf.timestamp_pb2 import Timestamp

STDIN = Path("-")
# `kubectl get -o name` puts the kind first, as in node/gpu-0.
_LISTED_ID = re.compile(rf"(?:[\w.]+/)?({ID_PATTERN})", re.ASCII)


def _check_not_flag(_: type, path: Path | None) -> None:
    """Reject a misspelt flag, which allowing a leading "-" would otherwise turn into a file."""
    if path != STDIN and str(path).startswith("-"):
        raise ValueError("That is not a flag of this command. If it is a file, give its full path.")


InputFile = Annotated[Path, Parameter(allow_leading_hyphen=True, validator=_check_not_flag)]
InputFiles = Annotated[tuple[InputFile, ...], Parameter(allow_leading_hyphen=True)]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class RuntimeFlags:
    runtime: InputFile | None = None
    """Use the SandboxRuntime in this JSON file, or - for standard input."""
    runtime_id: str | None = None
    """Use the runtime with this id, which a worker has or a snapshot needs."""
    like_worker: str | None = None
    """Use this worker's default runtime."""

    def resolve(self, client: clients.Client) -> pb.SandboxRuntime | None:
        if sum(map(bool, (self.runtime, self.runtime_id, self.like_worker))) > 1:
            raise UsageError("give only one of --runtime, --runtime-id and --like-worker")
        if self.runtime_id:
            return client.get_runtime(runtime_id=self.runtime_id).runtime
        if self.like_worker:
            return client.get_worker(worker_id=self.like_worker).worker.default_runtime
        return _parse_runtime(*read(self.runtime, "the runtime file")) if self.runtime else None


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class FilterFlags(SelectorFlags):
    cpu: CpuMillis = 0
    """The CPUs that must be free, such as 2, 0.5 or 500m."""
    memory: Bytes = 0
    """The memory that must be free, such as 512Mi or 2G."""
    gpus: Count = 0
    """The number of GPUs that must be free."""
    gpu_type: str = ""
    """The GPU model, such as l40s."""
    virtual_gpus: bool = False
    """Use Thunder's virtual GPUs instead of the worker's own."""

    def apply_to(self, request: pb.FindRestoreCandidatesRequest | pb.ReserveRequest) -> None:
        resources = request.resources
        resources.cpu_millis, resources.memory_bytes = self.cpu, self.memory
        resources.gpu_count, resources.gpu_type = self.gpus, self.gpu_type
        resources.gpu_virtualized = self.virtual_gpus
        self.apply_selectors(request)


def read(path: Path, what: str) -> tuple[str, str]:
    """Return the text of a file, or of standard input for "-", and its name for errors."""
    if path == STDIN:
        return files.read_stream(sys.stdin.buffer, "standard input"), "standard input"
    return files.read_text(path, what), f"{what} {path}"


def follows_double_dash(*words: str) -> bool:
    """Return whether the command line ends with -- and then exactly these words."""
    return sys.argv[-len(words) - 1 :] == ["--", *words]


def _parse_runtime(text: str, source: str) -> pb.SandboxRuntime:
    try:
        runtime = json_format.Parse(text, pb.SandboxRuntime())
    except json_format.ParseError as error:
        cause = " ".join(str(error).split())
        raise SetupError(f"{source} is not a SandboxRuntime in JSON: {cause}") from None
    runtime.sandbox_class = runtime.sandbox_class.strip().lower()
    return runtime


def parse_ids(text: str, source: str) -> list[str]:
    """Parse one id per line. Reject other text, so that an error is never taken for a list."""
    ids = set()
    for number, line in enumerate(text.splitlines(), 1):
        for item in re.split("[,;]", line.partition("#")[0]):
            if item := item.strip().strip("\"'").strip():
                if not (match := _LISTED_ID.fullmatch(item)):
                    raise SetupError(
                        f"line {number} of {source} is {quote(line)}, not one worker id; "
                        "list them as `kubectl get nodes -o name` or `sinfo -N -h -o %N` do"
                    )
                ids.add(match[1])
    # A header with no rows is an empty list.
    return sorted(ids) if ids - {"NAME", "NODELIST", "HOSTNAMES"} else []


def duration(seconds: float | None) -> Duration | None:
    return None if seconds is None else times.duration(seconds)


def parse_time(text: str | None, now: float) -> Timestamp | None:
    """Parse a time in RFC 3339, or a duration such as 90s, which means that long ago."""
    if text is None:
        return None
    if text.strip().isdigit():
        raise UsageError(f"{quote(text)} needs a unit, as in 90s, or must be a time in RFC 3339")
    if text.strip().lower() == "now":
        return times.timestamp(now)
    # The conversion to UTC fails for a time that a Timestamp cannot hold.
    with contextlib.suppress(ValueError, OverflowError):
        time = datetime.fromisoformat(text.strip().upper()).astimezone(UTC)
        return times.timestamp(time.timestamp())
    with contextlib.suppress(UsageError):
        return times.timestamp(
            max(0, now - units.parse_retention(text.strip().removesuffix(" ago")))
        )
    raise UsageError(
        f"{quote(text)} is neither a duration, such as 2h, nor a time, such as 2026-01-31T12:00:00Z"
    )
