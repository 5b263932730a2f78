"""rewarm candidates, reserve, release and report-restore"""

from __future__ import annotations

from typing import Annotated, Literal

from cyclopts import Parameter, validators

from rewarm._app.flags import Count, SandboxClass, Seconds, Words
from rewarm._setup_errors import UsageError
from rewarm._values.text import format_list, parse_enum
from rewarm.cli import inputs, output
from rewarm.cli.common import Common
from rewarm.cli.inputs import FilterFlags, RuntimeFlags
from rewarm.cli.lazy import errors, pb


def candidates(
    *snapshot_ids: str,
    snapshot: Words = (),
    template: str = "",
    runtime_flags: RuntimeFlags = RuntimeFlags(),
    filters: FilterFlags = FilterFlags(),
    limit: Annotated[Count, Parameter(validator=validators.Number(gte=1))] = 10,
    explain: bool = False,
    common: Common = Common(),
) -> None:
    """Find the workers that can warm-restore a snapshot, a template or a runtime.

    Free capacity counts only for a template, or with --cpu, --memory or --gpus.

    $ rewarm candidates web-warm --explain
    $ rewarm candidates --like-worker gpu-3 --cpu 0.5 --memory 2G

    Args:
        snapshot_ids: The snapshots. Several are queried in one batch.
        snapshot: A snapshot, as an alternative to the argument. Repeatable.
        template: A template, in place of a snapshot.
        limit: The maximum number of candidates to list for each snapshot.
        explain: Show why workers were rejected, even if some fit.
    """
    snapshot_ids += snapshot
    client = common.connect()
    runtime = runtime_flags.resolve(client)
    if not (snapshot_ids or template) and runtime is None:
        raise UsageError(
            "name a snapshot, or give --template, --runtime, --runtime-id or --like-worker"
        )
    requests = [
        pb.FindRestoreCandidatesRequest(
            snapshot_id=snapshot_id, runtime=runtime, limit=limit, explain=explain
        )
        for snapshot_id in snapshot_ids or [""]
    ]
    for request in requests:
        if template:
            request.template_id = template
        filters.apply_to(request)
    if len(requests) == 1:
        response = client.find_restore_candidates(requests[0])
        if common.json:
            output.print_json(response)
        else:
            _print_candidates(response)
        return
    batch = client.batch_find_restore_candidates(requests=requests)
    results = dict(zip(snapshot_ids, batch.results, strict=True))
    if common.json:
        output.print_json(batch)
    else:
        for snapshot_id, result in results.items():
            output.echo(f"{snapshot_id}: {result.error.message}".rstrip())
            if not result.HasField("error"):
                _print_candidates(result)
            output.echo()
    if failed := [key for key, result in results.items() if result.HasField("error")]:
        reason = results[failed[0]].error.reason
        kind = errors.NotFound if reason == "SNAPSHOT_NOT_FOUND" else errors.ResourceExhausted
        raise kind(reason, f"no result for {format_list(failed, 10)}")


def _print_candidates(response: pb.FindRestoreCandidatesResponse | pb.QueryResult) -> None:
    columns = 4 if any(item.snapshot_id for item in response.candidates) else 3
    rows = (
        (item.worker_id, item.address, item.runtime_id, item.snapshot_id)[:columns]
        for item in response.candidates
    )
    output.table(("WORKER", "ADDRESS", "RUNTIME", "SNAPSHOT")[:columns], rows, "No candidates.")
    if response.rejections:
        output.echo()
        output.rejections(response.rejections)


def reserve(
    sandbox_id: str,
    /,
    *,
    snapshot: str = "",
    template: str = "",
    runtime_flags: RuntimeFlags = RuntimeFlags(),
    filters: FilterFlags = FilterFlags(),
    worker: str = "",
    sandbox_class: SandboxClass | None = None,
    allow_cold_start: bool = False,
    ttl: Seconds | None = None,
    common: Common = Common(),
) -> None:
    """Pick a worker for a sandbox, and reserve capacity on it.

    $ rewarm reserve web --snapshot web-warm --memory 512Mi --ttl 90s

    Args:
        sandbox_id: The sandbox to reserve capacity for.
        snapshot: The snapshot to restore. With no snapshot, template or runtime, the start is cold.
        template: The template to start, which also gives the default resources.
        worker: Use this worker, or fail.
        sandbox_class: The sandbox class for a cold start.
        allow_cold_start: Start cold if no worker can restore it now.
        ttl: How long to hold the capacity until the worker reports the sandbox. Default: 60s.
    """
    client = common.connect()
    request = pb.ReserveRequest(
        sandbox_id=sandbox_id,
        snapshot_id=snapshot,
        runtime=runtime_flags.resolve(client),
        worker_id=worker,
        sandbox_class=sandbox_class or "",
        allow_cold_start=allow_cold_start,
        ttl=inputs.duration(ttl),
    )
    if template:
        request.template_id = template
    filters.apply_to(request)
    response = client.reserve(request)
    reservation = response.reservation
    start = f"cold, because {reservation.cold_reason}" if reservation.cold_reason else "warm"
    start += f", from {reservation.snapshot_id}" if template and reservation.snapshot_id else ""
    placement = f"{reservation.worker_id} with runtime {reservation.runtime_id}"
    output.result(response, f"Reserved {sandbox_id} on {placement}: {start}.", json=common.json)


def release(sandbox_id: str, /, *, common: Common = Common()) -> None:
    """Release a sandbox's reservation.

    $ rewarm release web

    Args:
        sandbox_id: The sandbox whose reservation to release.
    """
    response = common.connect().release(sandbox_id=sandbox_id)
    line = f"Released {sandbox_id}." if response.released else f"No reservation for {sandbox_id}."
    output.result(response, line, json=common.json)


def report_restore(
    sandbox_id: str,
    outcome: Literal["succeeded", "failed", "started-cold"],
    /,
    *,
    worker: str = "",
    detail: str = "",
    common: Common = Common(),
) -> None:
    """Record the outcome of a reserved sandbox's restore.

    $ rewarm report-restore web failed --detail "the image is missing"

    Args:
        sandbox_id: The sandbox's id.
        outcome: How the restore ended.
        worker: The worker that tried it, in case the reservation has ended.
        detail: What went wrong.
    """
    value = parse_enum(pb.RestoreOutcome, outcome)
    response = common.connect().report_restore(
        sandbox_id=sandbox_id, outcome=value, detail=detail, worker_id=worker
    )
    line = f"Recorded that {sandbox_id} {outcome.replace('-', ' ')}."
    output.result(response, line, json=common.json)
