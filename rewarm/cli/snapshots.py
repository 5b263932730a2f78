"""rewarm snapshot"""

from __future__ import annotations

from itertools import islice

from rewarm._app.flags import Count, Pairs, Retention, Size, Words
from rewarm._setup_errors import SetupError
from rewarm._values import units
from rewarm._values.text import count, format_list
from rewarm.cli import inputs, output
from rewarm.cli.common import Common, noun
from rewarm.cli.inputs import RuntimeFlags
from rewarm.cli.lazy import clients, pb
from rewarm.cli.listing import PAGE_SIZE, ListFlags, Listing

app = noun("snapshot")


@app.command
def create(
    snapshot_id: str,
    /,
    *,
    worker: str = "",
    sandbox: str = "",
    runtime_flags: RuntimeFlags = RuntimeFlags(),
    holder: Words = (),
    local_only: bool = False,
    size: Size = 0,
    location: str = "",
    label: Pairs = (),
    ttl: Retention | None = None,
    common: Common = Common(),
) -> None:
    """Record a snapshot that a worker of your own has taken.

    Its runtime is that of --worker or --sandbox, or the one that you name. To take a snapshot of
    one of Rewarm's sandboxes, use `rewarm sandbox checkpoint`.

    $ rewarm snapshot create web-warm --worker gpu-3 --size 160Mi --ttl 7d
    $ rewarm snapshot create imported --runtime runtime.json

    Args:
        snapshot_id: The id to give the new snapshot.
        worker: The worker that took it.
        sandbox: The sandbox that it was taken of, whose runtime the snapshot then needs.
        holder: Another worker that holds a copy. Repeatable.
        local_only: Restore it only on the workers that hold a copy.
        size: The snapshot's size, such as 160Mi.
        location: The location of the snapshot's files.
        label: A label for the snapshot. Repeatable.
        ttl: How long to keep the snapshot, with a unit, such as 7d. Default: for ever.
    """
    client = common.connect()
    response = client.create_snapshot(
        snapshot_id=snapshot_id,
        worker_id=worker,
        sandbox_id=sandbox,
        runtime=runtime_flags.resolve(client),
        holder_worker_ids=holder,
        local_only=local_only,
        size_bytes=size,
        location=location,
        labels=units.parse_pairs("--label", label),
        ttl=inputs.duration(ttl),
    )
    line = f"Snapshot {snapshot_id} needs runtime {response.snapshot.runtime_id}."
    output.result(response, line + output.describe_expiry(response.snapshot), json=common.json)


@app.command
def get(snapshot_id: str, /, *, common: Common = Common()) -> None:
    """Show one snapshot, with its runtime.

    $ rewarm snapshot get web-warm

    Args:
        snapshot_id: The snapshot's id.
    """
    response = common.connect().get_snapshot(snapshot_id=snapshot_id)
    snapshot = response.snapshot
    values = [
        ("snapshot", snapshot.snapshot_id),
        ("size", units.format_bytes(snapshot.size_bytes)),
        ("stored", units.format_bytes(snapshot.stored_bytes) if snapshot.stored_bytes else ""),
        ("location", snapshot.location),
        ("holders", _holders(snapshot, 1000)),
        ("taken by", snapshot.worker_id),
        ("taken of", snapshot.sandbox_id),
        ("labels", output.format_labels(snapshot.labels)),
        ("created", output.format_time(snapshot.create_time)),
        ("expires", output.format_time(snapshot.expire_time)),
        ("runtime", snapshot.runtime_id),
        *output.runtime_fields(snapshot.runtime),
    ]
    output.details(response, values, json=common.json)


@app.command(name="list")
def list_snapshots(
    *,
    runtime_id: str = "",
    label: Pairs = (),
    limit: Count = 10_000,
    flags: ListFlags = ListFlags(),
) -> None:
    """List snapshots.

    $ rewarm snapshot list --runtime-id 3f9a0c1d2e4b5a697887 --limit 0

    Args:
        runtime_id: List only snapshots that need this runtime.
        label: List only snapshots with this label. Repeatable.
        limit: The maximum number of snapshots to list, or 0 for all.
    """
    labels = units.parse_pairs("--label", label)

    def fetch(client: clients.Client) -> list[pb.Snapshot]:
        snapshots = client.iter_snapshots(runtime_id=runtime_id, labels=labels, page_size=PAGE_SIZE)
        listed = list(islice(snapshots, limit or None))
        if next(snapshots, None):
            if flags.watch:
                # A snapshot that a new one pushed past the limit would be shown as removed.
                raise SetupError(f"there are more than {limit:,} to watch; raise --limit")
            output.warn(f"Only the first {limit:,} are listed; --limit 0 lists all.")
        return listed

    headers = ("SNAPSHOT", "RUNTIME", "SIZE", "HOLDERS", "CREATED", "EXPIRES")
    Listing("snapshots", headers, _row, lambda item: item.snapshot_id).show(flags, fetch)


@app.command
def delete(snapshot_id: str, /, *, common: Common = Common()) -> None:
    """Remove a snapshot from the catalogue, and delete its files if rewarm-worker took it.

    $ rewarm snapshot delete web-warm

    Args:
        snapshot_id: The snapshot's id.
    """
    response = common.connect().delete_snapshot(snapshot_id=snapshot_id)
    line = f"Deleted snapshot {snapshot_id}." if response.deleted else f"No snapshot {snapshot_id}."
    output.result(response, line, json=common.json)


@app.command
def holders(
    snapshot_id: str,
    /,
    *,
    add: Words = (),
    remove: Words = (),
    common: Common = Common(),
) -> None:
    """Record which workers hold a copy of a snapshot.

    $ rewarm snapshot holders web-warm --add gpu-4 --remove gpu-3

    Args:
        snapshot_id: The snapshot's id.
        add: A worker that has gained a copy. Repeatable.
        remove: A worker that has lost its copy. Repeatable.
    """
    response = common.connect().update_snapshot_holders(
        snapshot_id=snapshot_id, add_worker_ids=add, remove_worker_ids=remove
    )
    line = f"Holders of {snapshot_id}: {_holders(response.snapshot, 20) or 'none'}."
    output.result(response, line, json=common.json)


@app.command
def reindex(*, common: Common = Common()) -> None:
    """Rebuild the snapshot catalogue, as after a loss of Redis.

    This adds each snapshot whose manifest a worker can read, and removes those whose files are
    marked as deleted.

    $ rewarm snapshot reindex
    """
    response = common.connect().with_options(timeout=clients.SLOW_TIMEOUT).reindex_snapshots()
    added, workers = count(response.added_count, "snapshot"), count(response.worker_count, "worker")
    line = f"Entered {added} and removed {response.removed_count:,}, from {workers}."
    output.result(response, line, json=common.json)
    for problem in response.problems:
        output.warn(problem)
    if response.problems:
        raise SetupError("the catalogue may still be incomplete")


def _row(snapshot: pb.Snapshot) -> tuple[str, ...]:
    size = units.format_bytes(snapshot.size_bytes)
    times = output.format_time(snapshot.create_time), output.format_time(snapshot.expire_time)
    return snapshot.snapshot_id, snapshot.runtime_id, size, _holders(snapshot, 3), *times


def _holders(snapshot: pb.Snapshot, limit: int) -> str:
    names = format_list(snapshot.holder_worker_ids, limit)
    return f"{names or 'none'} (local only)" if snapshot.local_only else names
