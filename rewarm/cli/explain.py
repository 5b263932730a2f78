"""rewarm explain"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import NamedTuple

from rewarm._app.program import Exit
from rewarm._setup_errors import UsageError
from rewarm._values.text import count
from rewarm.cli import output
from rewarm.cli.common import Common
from rewarm.cli.lazy import clients, compat, pb
from rewarm.cli.output import Cell, Styled


class Comparison(NamedTuple):
    key: str
    snapshot: str
    worker: str
    matches: bool


def explain(
    snapshot_id: str = "", worker_id: str = "", /, *, template: str = "", common: Common = Common()
) -> None:
    """Show a snapshot's or a template's runtime and a worker's side by side.

    It exits with 3 if that worker cannot restore it now.

    $ rewarm explain web-warm gpu-3
    $ rewarm explain --template py gpu-3

    Args:
        snapshot_id: The snapshot's id. Leave it out with --template.
        worker_id: The worker's id.
        template: Compare the template's variant that fits the worker, or else its closest one.
    """
    if template:
        snapshot_id, worker_id = worker_id, snapshot_id
    if not worker_id or bool(snapshot_id) == bool(template):
        raise UsageError("give a snapshot and a worker, or --template and a worker")
    client = common.connect()
    snapshot = None if template else client.get_snapshot(snapshot_id=snapshot_id).snapshot
    worker = client.get_worker(worker_id=worker_id).worker
    # The server decides, since it also knows about blocks, states, holders and capacity.
    if snapshot:
        response = client.find_restore_candidates(
            snapshot_id=snapshot_id, worker_id=worker_id, resources=snapshot.resources
        )
    else:
        response = client.find_restore_candidates(template_id=template, worker_id=worker_id)
        snapshot = _find_variant(client, template, worker, response)
    verdict = _verdict(response, worker, template or snapshot_id)
    if snapshot:
        _show(snapshot, worker, response, json=common.json)
    elif common.json:
        output.print_json({"fits": False, "rejection": next(iter(response.rejections), None)})
    if not common.json:
        output.echo(*verdict)
    if not response.candidates:
        sys.exit(Exit.ANSWER_IS_NO)


def _find_variant(
    client: clients.Client,
    template_id: str,
    worker: pb.Worker,
    response: pb.FindRestoreCandidatesResponse,
) -> pb.Snapshot | None:
    """Return the snapshot that the worker would restore, or else the closest ready variant's."""
    template = client.get_template(template_id=template_id).template
    snapshot_ids = [candidate.snapshot_id for candidate in response.candidates] or [
        variant.snapshot_id
        for variant in template.variants
        if variant.state == pb.VARIANT_STATE_READY and variant.version == template.serving_version
    ]

    def distance(snapshot: pb.Snapshot) -> tuple[int, ...]:
        miss = compat.mismatch(snapshot.runtime, _nearest(snapshot.runtime, worker, set()))
        return (1, *miss.distance) if miss else (0,)

    snapshots = (client.get_snapshot(snapshot_id=key).snapshot for key in snapshot_ids)
    return min(snapshots, key=distance, default=None)


def _show(
    snapshot: pb.Snapshot,
    worker: pb.Worker,
    response: pb.FindRestoreCandidatesResponse,
    *,
    json: bool,
) -> None:
    chosen = {candidate.runtime_id for candidate in response.candidates}
    offered = _nearest(snapshot.runtime, worker, chosen)
    need, have = map(compat.Runtime.from_proto, (snapshot.runtime, offered))
    comparisons = list(compare(need, have))
    if json:
        output.print_json(
            {
                "fits": bool(response.candidates),
                "rejection": next(iter(response.rejections), None),
                "snapshot": {"runtime_id": need.id, "runtime": snapshot.runtime},
                "worker": {"runtime_id": have.id, "runtime": offered},
                "comparisons": [comparison._asdict() for comparison in comparisons],
            }
        )
    else:
        role = "default" if have.id == worker.default_runtime_id else "restorable"
        rows: list[tuple[Cell, ...]] = [
            ("runtime", " ", need.id, f"{have.id} ({role})"),
            ("name", " ", snapshot.runtime.name, offered.name),
            *(_row(comparison, need, have) for comparison in comparisons),
        ]
        headers = (" ", "MATCH", f"SNAPSHOT {snapshot.snapshot_id}", f"WORKER {worker.worker_id}")
        output.table(headers, rows, wrap=2)
        output.echo()


def compare(need: compat.Runtime, have: compat.Runtime) -> Iterator[Comparison]:
    """Compare the class, the schema version and each attribute of two runtimes."""
    for key in ("sandbox_class", "schema_version"):
        needed, offered = getattr(need, key), getattr(have, key)
        yield Comparison(key, needed, offered, needed == offered)
    for key in sorted({key for key, _ in (*need.attributes, *have.attributes)}):
        needed, offered = need.attribute(key), have.attribute(key)
        is_set = _is_feature_set(key, need, have)
        matches = need.cpu_features <= have.cpu_features if is_set else needed == offered
        yield Comparison(key, needed, offered, matches)


def _nearest(need: pb.SandboxRuntime, worker: pb.Worker, chosen: set[str]) -> pb.SandboxRuntime:
    """Return the runtime that the server chose, or else one that matches, or the closest."""

    def distance(runtime: pb.SandboxRuntime) -> tuple[int, ...]:
        miss = compat.mismatch(need, runtime)
        return (2, *miss.distance) if miss else (compat.runtime_id(runtime) not in chosen,)

    return min((worker.default_runtime, *worker.restorable_runtimes), key=distance)


def _is_feature_set(key: str, need: compat.Runtime, have: compat.Runtime) -> bool:
    return key == compat.CPU_FEATURES and bool(need.cpu_features and have.cpu_features)


def _row(item: Comparison, need: compat.Runtime, have: compat.Runtime) -> tuple[Cell, ...]:
    needed, offered = item.snapshot, item.worker
    if _is_feature_set(item.key, need, have):
        # Show only the missing features, since a hundred names would hide them.
        needed = count(len(need.cpu_features), "feature")
        missing = " ".join(sorted(need.cpu_features - have.cpu_features))
        extra = len(have.cpu_features - need.cpu_features)
        offered = f"all of those, and {extra} more" if extra else "the same"
        offered = f"lacks {missing}" if missing else offered
    return item.key, Styled("yes", "good") if item.matches else Styled("NO", "bad"), needed, offered


def _verdict(
    response: pb.FindRestoreCandidatesResponse, worker: pb.Worker, snapshot_id: str
) -> tuple[Cell, str]:
    if response.candidates:
        return Styled("Fits:", "good"), f"{worker.worker_id} can restore {snapshot_id} warm."
    reasons = (f"({output.format_reason(item)}): {item.detail}" for item in response.rejections)
    return Styled("Does not fit", "bad"), next(reasons, "(gone): the worker has just left")
