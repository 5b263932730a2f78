"""A sandbox's record: how it is shown, what its worker's reports change, and when it goes.

The record only mirrors what its worker says, so a lost store rebuilds it from the next report.
"""

from rewarm import v1 as pb
from rewarm.errors import NotFound
from rewarm.sandboxes import KEPT_SECONDS, has_ended
from rewarm.times import seconds
from rewarm_server.fleet import keys
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import SandboxRecord


def find(fleet: Fleet, sandbox_id: str) -> pb.Sandbox:
    if record := fleet.sandboxes.get(sandbox_id):
        return shown(fleet, record.sandbox)
    raise NotFound("SANDBOX_NOT_FOUND", f'sandbox "{sandbox_id}" is unknown')


def shown(fleet: Fleet, sandbox: pb.Sandbox) -> pb.Sandbox:
    """Adds what its worker cannot say itself."""
    if has_ended(sandbox):
        return sandbox
    if not is_live(fleet, sandbox):
        sandbox.state = pb.SANDBOX_STATE_LOST
        sandbox.state_reason = f'worker "{sandbox.worker_id}" is gone, or does not report it'
    elif (worker := fleet.workers.get(sandbox.worker_id)) and worker.lost_time:
        sandbox.warnings.append("its worker is LOST, so this is only the last that was heard")
    return sandbox


def is_live(fleet: Fleet, sandbox: pb.Sandbox) -> bool:
    return not has_ended(sandbox) and bool(
        fleet.reservation_on(sandbox.worker_id, sandbox.sandbox_id)
        or sandbox.sandbox_id in fleet.report(sandbox.worker_id).sandboxes
    )


def put(edit: Edit, record: SandboxRecord) -> Edit:
    key = keys.SANDBOXES + record.sandbox.sandbox_id
    return edit.put(key, record).lease(key, KEPT_SECONDS)


def update(edit: Edit, fleet: Fleet, worker: Worker, reported: pb.Sandbox) -> None:
    new = SandboxRecord(sandbox=reported)
    new.sandbox.worker_id = worker.id
    new.sandbox.ClearField("progress")
    edit.read(keys.SANDBOXES + reported.sandbox_id)
    old = fleet.sandboxes.get(reported.sandbox_id)
    if old and (old.sandbox.worker_id, old.sandbox.launch_id) == (worker.id, reported.launch_id):
        new.request_digest, new.request_id = old.request_digest, old.request_id
    elif old and not _displaces(fleet, worker, reported, old.sandbox):
        return
    if new != old:
        put(edit, new)


def expire(fleet: Fleet, record: SandboxRecord) -> Edit:
    key = keys.SANDBOXES + record.sandbox.sandbox_id
    return Edit().lease(key, KEPT_SECONDS) if is_live(fleet, record.sandbox) else Edit().delete(key)


def _displaces(fleet: Fleet, worker: Worker, new: pb.Sandbox, old: pb.Sandbox) -> bool:
    """Of two launches under one id: a live one, the earlier of two live, the later of two ended."""
    earlier = seconds(new.create_time) < seconds(old.create_time)
    if not is_live(fleet, old):
        return not (has_ended(new) and earlier)
    # A worker's word about time counts only within its pool, which is the trust boundary.
    holder = fleet.workers.get(old.worker_id)
    return earlier and not has_ended(new) and holder is not None and holder.pool == worker.pool
