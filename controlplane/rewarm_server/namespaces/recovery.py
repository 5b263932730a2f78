"""What a replica writes back when the store has lost it: revocations, blocks and pending stops.

Each function compares the view from before a reload with the one after it. A reload can also follow
a mere gap in the log, and several replicas can write back at once, so no edit may do harm then.
"""

from collections.abc import Iterator
from itertools import chain

from rewarm._values.sandboxes import DEFAULT_GRACE_SECONDS, has_ended
from rewarm_server.access import directory
from rewarm_server.access.directory import Directory
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.sandboxes import ownership, records
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import BlocksRecord, StopRecord


def of_directory(old: Directory, new: Directory, now: float) -> list[Edit]:
    return [
        directory.put_revocation(namespace, token_id, record, now)
        for namespace, known in old.revocations.items()
        for token_id, record in known.items()
        if token_id not in new.revocations.get(namespace, ()) and not 0 < record.expire_time <= now
    ]


def of_fleet(old: Fleet, new: Fleet, now: float) -> list[Edit]:
    return [*_blocks(old, new), *_stop_times(old, new, now), *_stops(old, new)]


def _blocks(old: Fleet, new: Fleet) -> Iterator[Edit]:
    if old.blocks_change_time > new.blocks_change_time:
        blocks, change_time = old.runtimes.blocks.values(), old.blocks_change_time
        yield Edit().put(keys.BLOCKS, BlocksRecord(blocks=blocks, change_time=change_time))


def _stop_times(old: Fleet, new: Fleet, now: float) -> Iterator[Edit]:
    """Only where a launch may still run: its stop is pending, or no worker has reported one."""
    for sandbox_id in old.sandboxes.ids_after(""):
        known = old.sandboxes.get(sandbox_id)
        if not known or (known.sandbox.worker_id and not any(old.stops.of_sandbox(sandbox_id))):
            continue
        record = new.sandboxes.get(sandbox_id) or records.unknown(sandbox_id, now)
        if known.stop_time > record.stop_time:
            record.stop_time = known.stop_time
            edit, launch = ownership.put_stopped(Edit(), record), record.sandbox
            # Its worker may have reported it since the loss.
            is_due = records.is_stopped(record, launch) and not has_ended(launch)
            if is_due and not old.stops.of_launch(launch):
                stop = StopRecord(
                    sandbox=launch, grace_seconds=DEFAULT_GRACE_SECONDS, is_final=True
                )
                ownership.put_stop(edit, stop)
            yield edit


def _stops(old: Fleet, new: Fleet) -> Iterator[Edit]:
    """A stop that only a rival caused may have been lifted since, so reports decide that anew."""
    for key in chain.from_iterable(old.stops.by_worker.values()):
        stop, kept = old.stops.get(key), new.stops.get(key)
        if stop and stop.is_final and not (kept and kept.is_final):
            yield ownership.put_stop(Edit(), stop)
