"""The event for a worker that registers with other runtimes than it had."""

from collections.abc import Sequence

from rewarm import compat
from rewarm import v1 as pb
from rewarm._values.text import some
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.fleet.state import Fleet


def describe(fleet: Fleet, old: Sequence[NamedRuntime], new: Worker) -> pb.Event | None:
    before, after = ({named.runtime for named in each} for each in (old, new.runtimes))
    was, default = old[0].runtime, new.default_runtime
    if before == after and was == default:
        return None
    others_gone = fleet.workers.lost | fleet.workers.named([new.id])
    orphaned = sorted(
        dropped.id
        for dropped in before - after
        if not any(kept.restores(dropped) for kept in after)
        and fleet.runtimes.warm(dropped).workers <= others_gone
    )
    attributes = set()
    for runtime in {was, *(before ^ after)}:
        attributes.update(compat.differing_keys(runtime.attributes, default.attributes))
    parts = [f"default {was.id} became {default.id}"] if was != default else []
    for verb, ids in (
        ("added", sorted(each.id for each in after - before - {default})),
        ("dropped", sorted(each.id for each in before - after)),
        ("no live worker is left to restore", orphaned),
    ):
        parts += [f"{verb} {some(ids, 5)}"] if ids else []
    return pb.Event(
        kind=pb.EVENT_KIND_RUNTIME_CHANGED,
        worker_id=new.id,
        pool=new.pool,
        attributes=sorted(attributes)[:32],
        detail="; ".join(parts),
        orphaned_runtime_ids=orphaned,
    )
