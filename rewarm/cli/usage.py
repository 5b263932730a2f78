"""rewarm thunder usage"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from cyclopts import Parameter

from rewarm._setup_errors import UsageError
from rewarm._values.text import count, quote, split_list
from rewarm.cli import inputs, output
from rewarm.cli.common import Common
from rewarm.cli.lazy import pb

# These are the token ids of admin.token, and of every caller of a server without authentication.
_ROOT_IDS = ("root", "anonymous")


def usage(
    *,
    since: str | None = None,
    until: str | None = None,
    by: Annotated[tuple[str, ...], Parameter(consume_multiple=True, metavar="GROUPING")] = (),
    common: Common = Common(),
) -> None:
    """Show the GPU-hours that sandboxes have held, the largest first.

    The root admin sees every namespace, unless --namespace names one.

    $ rewarm thunder usage --since 7d --by pool
    $ rewarm thunder usage --since 2026-01-01T00:00Z --until 2026-02-01T00:00Z --by metadata team

    Args:
        since: Count from this time, or from this long ago, such as 7d. Default: all that is kept.
        until: Count up to this time, or up to this long ago. Default: now.
        by: Group by pool, gpu-type or metadata KEY, or by several of these. Default: gpu-type.
    """
    request = parse_groupings(by or ["gpu-type"])
    client = common.connect()
    caller = client.get_caller()
    # The server's clock dates the usage, and this machine's may differ.
    now = caller.server_time.ToNanoseconds() / 1e9
    period = pb.GetGpuUsageRequest(
        since_time=inputs.parse_time(since, now), until_time=inputs.parse_time(until, now)
    )
    if period.since_time.seconds > now:
        raise UsageError(f"--since is in the future: {output.format_time(period.since_time)}")
    request.MergeFrom(period)
    request.all_namespaces = caller.token.token_id in _ROOT_IDS and not common.namespace
    response = client.get_gpu_usage(request)
    if common.json:
        output.print_json(response)
    else:
        _print_usage(request, response)
    start = response.since_time
    # The server has cut the period short if its start is later than --since. Without --since, that
    # shows only as an empty period.
    if start.seconds > period.since_time.seconds if since else start == response.until_time:
        output.warn("Warning: the period begins before the oldest usage that the server keeps.")


def parse_groupings(arguments: Sequence[str]) -> pb.GetGpuUsageRequest:
    request = pb.GetGpuUsageRequest()
    words = (word for argument in arguments for word in split_list(argument))
    for word in words:
        match word.lower().replace("_", "-"):
            case "pool":
                request.group_by_pool = True
            case "gpu-type":
                request.group_by_gpu_type = True
            case "metadata":
                if not (key := next(words, "")):
                    raise UsageError("--by metadata needs a key, as in --by metadata team")
                request.group_by_metadata.append(key)
            case _:
                rule = f"--by takes pool, gpu-type or metadata KEY, not {quote(word)}"
                advice = "; put metadata before each key" if request.group_by_metadata else ""
                raise UsageError(rule + advice)
    return request


def _print_usage(request: pb.GetGpuUsageRequest, response: pb.GetGpuUsageResponse) -> None:
    shown = {
        "NAMESPACE": request.all_namespaces,
        "POOL": request.group_by_pool,
        "GPU TYPE": request.group_by_gpu_type,
        "GPU-HOURS": True,
        "METADATA": bool(request.group_by_metadata),
    }

    def row(group: pb.GpuUsageGroup) -> list[str]:
        hours = _format_hours(group.gpu_seconds)
        metadata = output.format_labels(group.metadata) or "(none)"
        cells = group.namespace, group.pool, group.gpu_type, hours, metadata
        return [cell for cell, is_shown in zip(cells, shown.values(), strict=True) if is_shown]

    headers = [header for header, is_shown in shown.items() if is_shown]
    since, until = map(output.format_time, (response.since_time, response.until_time))
    output.table(headers, map(row, response.groups), f"No GPU usage from {since} to {until}.")
    if response.omitted_group_count:
        output.warn(f"Left out: {count(response.omitted_group_count, 'smaller group')}.")
    if response.groups:
        total = _format_hours(response.gpu_seconds)
        output.warn(f"{total} GPU-hours in all, from {since} to {until}.")
    if response.provisional_count:
        enrollments = count(response.provisional_count, "enrollment")
        output.warn(f"Provisional for {enrollments}: live, or not yet compared with Thunder.")


def _format_hours(gpu_seconds: float) -> str:
    return f"{gpu_seconds / 3600:,.4f}"
