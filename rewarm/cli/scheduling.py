"""rewarm candidates, reserve, release and report-restore"""

from __future__ import annotations

from typing import Annotated, Literal

from cyclopts import Parameter, validators

from rewarm._app.flags import Count, SandboxClass, Seconds
from rewarm._setup_errors import UsageError
from rewarm._values.text import some
from rewarm.cli import inputs, output
from rewarm.cli.common import Common
from rewarm.cli.inputs import Filters, RuntimeChoice
from rewarm.cli.lazy import errors, pb


def candidates(
    *snapshot_ids: str,
    snapshot: tuple[str, ...] = (),
    choice: RuntimeChoice = RuntimeChoice(),
    filters: Filters = Filters(),
    limit: Annotated[Count, Parameter(validator=validators.Number(gte=1))] = 10,
    explain: bool = False,
    common: Common = Common(),
) -> None:
    """Find the workers that can warm-restore a snapshot or runtime.

    Room counts only as far as --cpu, --memory and --gpus ask for it.

    $ rewarm candidates web-warm --explain
    $ rewarm candidates --like-worker gpu-3 --cpu 0.5 --memory 2G

    Args:
        snapshot_ids: The snapshots. Several are asked about in one batch.
        snapshot: The same, as a flag. Repeatable.
        limit: The most candidates for each.
        explain: Say why not, even when some workers fit.
    """
    snapshot_ids += snapshot
    with common.connect() as client:
        runtime = choice.resolve(client)
        if not snapshot_ids and runtime is None:
            raise UsageError("name a snapshot, or give --runtime, --runtime-id or --like-worker")
        requests = [
            pb.FindRestoreCandidatesRequest(
                snapshot_id=each, runtime=runtime, limit=limit, explain=explain
            )
            for each in snapshot_ids or [""]
        ]
        for request in requests:
            filters.apply_to(request)
        if len(requests) == 1:
            answer = client.find_restore_candidates(requests[0])
            if common.json:
                output.as_json(answer)
            else:
                _show(answer)
            return
        batch = client.batch_find_restore_candidates(requests=requests)
    results = dict(zip(snapshot_ids, batch.results, strict=True))
    if common.json:
        output.as_json(batch)
    else:
        for snapshot_id, result in results.items():
            output.say(f"{snapshot_id}: {result.error.message}".rstrip())
            if not result.HasField("error"):
                _show(result)
            output.say("")
    if failed := [key for key, result in results.items() if result.HasField("error")]:
        reason = results[failed[0]].error.reason
        kind = errors.NotFound if reason == "SNAPSHOT_NOT_FOUND" else errors.ResourceExhausted
        raise kind(reason, f"no answer for {some(failed, 10)}")


def _show(answer: pb.FindRestoreCandidatesResponse | pb.QueryResult) -> None:
    rows = ((each.worker_id, each.address, each.runtime_id) for each in answer.candidates)
    output.table(("WORKER", "ADDRESS", "RUNTIME"), rows, "No candidates.")
    if answer.rejections:
        output.say("")
        output.rejections(answer.rejections)


def reserve(
    sandbox_id: str,
    /,
    *,
    snapshot: str = "",
    choice: RuntimeChoice = RuntimeChoice(),
    filters: Filters = Filters(),
    worker: str = "",
    sandbox_class: SandboxClass | None = None,
    allow_cold_start: bool = False,
    ttl: Seconds | None = None,
    common: Common = Common(),
) -> None:
    """Pick a worker for a sandbox, and hold room on it.

    $ rewarm reserve web --snapshot web-warm --memory 512Mi --ttl 90s

    Args:
        snapshot: The snapshot to restore. With nothing to restore, the start is cold.
        worker: This worker, or none.
        sandbox_class: The class of a cold start.
        allow_cold_start: Start cold if no worker can restore it now.
        ttl: How long to hold the room until the worker reports the sandbox. Default: 60s.
    """
    with common.connect() as client:
        request = pb.ReserveRequest(
            sandbox_id=sandbox_id,
            snapshot_id=snapshot,
            runtime=choice.resolve(client),
            worker_id=worker,
            sandbox_class=sandbox_class or "",
            allow_cold_start=allow_cold_start,
            ttl=inputs.duration(ttl),
        )
        filters.apply_to(request)
        response = client.reserve(request)
    held = response.reservation
    how = f"cold, because {held.cold_reason}" if held.cold_reason else "warm"
    line = f"Reserved {sandbox_id} on {held.worker_id} with runtime {held.runtime_id}: {how}."
    output.result(response, line, json=common.json)


def release(sandbox_id: str, /, *, common: Common = Common()) -> None:
    """End a sandbox's reservation.

    $ rewarm release web
    """
    with common.connect() as client:
        response = client.release(sandbox_id=sandbox_id)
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
    """Record how a reserved sandbox's restore went.

    $ rewarm report-restore web failed --detail "the image is missing"

    Args:
        worker: Where it was tried, in case the reservation has ended.
        detail: What went wrong.
    """
    value = pb.RestoreOutcome.Value(f"RESTORE_OUTCOME_{outcome.upper().replace('-', '_')}")
    with common.connect() as client:
        response = client.report_restore(
            sandbox_id=sandbox_id, outcome=value, detail=detail, worker_id=worker
        )
    output.result(
        response, f"Recorded that {sandbox_id} {outcome.replace('-', ' ')}.", json=common.json
    )
