"""Edits that create, confirm and end enrollments.

An enrollment is never just deleted: the edit that ends it also stores its pending revocation.
"""

import copy

from rewarm import v1 as pb
from rewarm._values.sandboxes import has_ended, is_suspended
from rewarm.errors import FailedPrecondition
from rewarm_server.access.caller import Caller
from rewarm_server.fleet import keys, zone_capacity
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.edit import Edit
from rewarm_server.thunder import names
from rewarm_server.thunder.api import Kind
from rewarm_server.v1.records_pb2 import EnrollmentRecord

# A launch replaces at most this many revoked clients in an hour, in case someone revokes each one.
MAX_RECOVERIES, RECOVERY_SECONDS = 3, 3600


def kind_of(enrollment: pb.Enrollment) -> Kind:
    return "client" if enrollment.sandbox_id else "host"


def key_of(enrollment: pb.Enrollment) -> str:
    return keys.enrollment(sandbox_id=enrollment.sandbox_id, machine_id=enrollment.machine_id)


def sandbox_entitlement(
    fleet: Fleet, request: pb.CreateClientEnrollmentRequest, caller: Caller
) -> tuple[Edit, pb.Enrollment]:
    """Return what a sandbox is entitled to, and an edit that commits only while that holds."""
    edit, wanted = sandbox_owner(fleet, request.worker_id, request.sandbox_id, caller)
    client = fleet.thunder.client_of(request.sandbox_id, request.worker_id)
    edit.read(key_of(wanted))
    if client and client.is_revoked_on_request:
        message = f'the client of sandbox "{request.sandbox_id}" was revoked on request'
        raise FailedPrecondition("CLIENT_REVOKED", f"{message}; start it again to enroll it")
    reservation = fleet.reservation_on(request.worker_id, request.sandbox_id)
    if not (placed := reservation or _find_own_launch(edit, fleet, request)):
        raise _not_reserved_error(request.worker_id, request.sandbox_id)
    gpus = placed.resources
    wanted.gpu_type, wanted.gpu_count = gpus.gpu_type, gpus.gpu_count
    if not (gpus.gpu_virtualized and gpus.gpu_type.strip() and gpus.gpu_count):
        rule = "must be reserved with gpu_virtualized, a gpu_type and a gpu_count"
        raise FailedPrecondition("NO_VIRTUAL_GPUS", f'sandbox "{request.sandbox_id}" {rule}')
    return edit, wanted


def sandbox_owner(
    fleet: Fleet, worker_id: str, sandbox_id: str, caller: Caller
) -> tuple[Edit, pb.Enrollment]:
    worker = caller.find_worker(fleet, worker_id)
    reported = fleet.report(worker_id).sandboxes
    if not (sandbox := fleet.reservation_on(worker_id, sandbox_id) or reported.get(sandbox_id)):
        raise _not_reserved_error(worker_id, sandbox_id)
    edit = Edit(keys.WORKERS + worker_id, keys.REPORTS + worker_id, keys.RESERVATIONS + sandbox_id)
    return edit, pb.Enrollment(
        worker_id=worker_id,
        sandbox_id=sandbox_id,
        pool=worker.pool,
        gpu_type=sandbox.resources.gpu_type,
        gpu_count=sandbox.resources.gpu_count,
    )


def install(edit: Edit, fleet: Fleet, enrollment: pb.Enrollment, now: float) -> Edit:
    """Store an owner's enrollment, and end the one that it replaces."""
    key, new = key_of(enrollment), EnrollmentRecord(enrollment=enrollment)
    if old := fleet.thunder.client_of(enrollment.sandbox_id, enrollment.worker_id):
        is_recovery = old.enrollment.state == pb.ENROLLMENT_STATE_MISSING
        new.recovery_times[:] = [*old.recovery_times, *[now] * is_recovery][-MAX_RECOVERIES:]
        # The problem stays until the new client is confirmed.
        new.enrollment.problem = old.enrollment.problem
    end(edit, fleet, key)
    return edit.put(key, new)


def revoke_client(edit: Edit, fleet: Fleet, key: str) -> EnrollmentRecord:
    """Revoke a sandbox's client, and return the record to keep so that the sandbox shows it."""
    kept = copy.copy(fleet.thunder.records[key])
    if kept.enrollment.state != pb.ENROLLMENT_STATE_REVOKED:
        _add_revocation(edit, kept)
    kept.enrollment.state, kept.enrollment.member_id = pb.ENROLLMENT_STATE_REVOKED, ""
    return kept


def abandon(fleet: Fleet, enrollment: pb.Enrollment) -> Edit:
    """Revoke a token whose secret never left the server, whether or not its record was stored."""
    edit, key = Edit(), key_of(enrollment)
    if not end(edit, fleet, key, enrollment.enrollment_token_id):
        _add_revocation(edit, EnrollmentRecord(enrollment=enrollment))
    return edit


def check_claim(fleet: Fleet, claimed: pb.Enrollment) -> pb.Enrollment | None:
    """Raise if the store rules out the claimed enrollment, else return the owner's stored one."""
    record = fleet.thunder.records.get(key_of(claimed))
    stored = record.enrollment if record else None
    # Another worker's unconfirmed enrollment has no member yet, so no listing would protect it.
    is_issued = stored and stored.state == pb.ENROLLMENT_STATE_ISSUED
    is_taken = stored and is_issued and stored.worker_id != claimed.worker_id
    if is_taken or _is_revoking(fleet, claimed):
        raise _revoked_error()
    return stored


def confirm(
    edit: Edit, fleet: Fleet, claimed: pb.Enrollment, outdated: pb.Enrollment | None
) -> pb.Enrollment:
    """Confirm an enrollment. Rebuild it from `claimed` if its record is lost or `outdated`."""
    key = key_of(claimed)
    edit.read(key, *_revocation_keys(claimed))
    current = check_claim(fleet, claimed)
    old = fleet.thunder.records.get(key)
    if current and outdated and current.enrollment_token_id == outdated.enrollment_token_id:
        end(edit, fleet, key)
        old = None
    new = copy.copy(old) if old else EnrollmentRecord(enrollment=claimed, rebuilt=True)
    stored = new.enrollment
    if (
        stored.enrollment_token_id != claimed.enrollment_token_id
        or stored.worker_id != claimed.worker_id
        or stored.state in (pb.ENROLLMENT_STATE_MISSING, pb.ENROLLMENT_STATE_REVOKED)
    ):
        raise _revoked_error()
    if set(fleet.thunder.keys_by_member.get(claimed.member_id, ())) - {key}:
        raise FailedPrecondition("CLIENT_NOT_YOURS", "client_id belongs to another enrollment")
    stored.state = pb.ENROLLMENT_STATE_CONFIRMED
    stored.member_id = stored.member_id or claimed.member_id
    if claimed.HasField("endpoint"):
        stored.endpoint.CopyFrom(claimed.endpoint)
    if new != old:
        edit.put(key, new)
    return stored


def delete_client(
    fleet: Fleet, request: pb.DeleteClientEnrollmentRequest, caller: Caller
) -> tuple[Edit, bool]:
    worker_id, sandbox_id = request.worker_id, request.sandbox_id
    token_id = request.enrollment_token_id
    worker = fleet.workers.get(worker_id)
    caller.check_worker(worker_id, worker.pool if worker else None)
    edit = Edit(keys.WORKERS + worker_id)
    # A requested revocation lasts as long as the launch, even through a checkpoint.
    if (client := fleet.thunder.client_of(sandbox_id, worker_id)) and client.is_revoked_on_request:
        return edit.read(key_of(client.enrollment)), False
    ended = end_client(edit, fleet, worker_id, sandbox_id, token_id)
    if not ended and (worker or _is_pool_independent(caller)):
        owner = pb.Enrollment(worker_id=worker_id, sandbox_id=sandbox_id)
        _revoke_by_name(edit, fleet, owner, token_id)
    return edit, ended


def delete_node(
    fleet: Fleet, request: pb.DeleteNodeEnrollmentRequest, caller: Caller
) -> tuple[Edit, bool]:
    key = keys.enrollment(machine_id=request.machine_id)
    edit = Edit(key, keys.MACHINES + request.machine_id)
    record, machine = fleet.thunder.records.get(key), fleet.machines.get(request.machine_id)
    pool = record.enrollment.pool if record else machine.machine.pool if machine else None
    caller.check_machine(request.machine_id, request.pool or None)
    if pool and request.pool not in ("", pool):
        return edit, False
    caller.check_machine(request.machine_id, pool)
    token_id = request.enrollment_token_id
    if request.only_if_unused:
        _check_node_is_unused(fleet, request.machine_id)
    ended = end(edit, fleet, key, token_id)
    if not ended and (pool or _is_pool_independent(caller)):
        _revoke_by_name(edit, fleet, pb.Enrollment(machine_id=request.machine_id), token_id)
    return edit, ended


def end_client(
    edit: Edit, fleet: Fleet, worker_id: str, sandbox_id: str, token_id: str = ""
) -> bool:
    """End a sandbox's enrollment, unless it belongs to the same sandbox id on another worker."""
    key = keys.enrollment(sandbox_id=sandbox_id)
    record = fleet.thunder.records.get(key)
    edit.read(key)
    is_on_worker = record is not None and record.enrollment.worker_id == worker_id
    return is_on_worker and end(edit, fleet, key, token_id)


def end(edit: Edit, fleet: Fleet, key: str, token_id: str = "") -> bool:
    """End an owner's enrollment, unless `token_id` names another. Return whether it ended."""
    edit.read(key)
    record = fleet.thunder.records.get(key)
    if record is None or token_id not in ("", record.enrollment.enrollment_token_id):
        return False
    edit.delete(key)
    if record.enrollment.state != pb.ENROLLMENT_STATE_REVOKED:
        _add_revocation(edit, record)
    return True


def _find_own_launch(
    edit: Edit, fleet: Fleet, request: pb.CreateClientEnrollmentRequest
) -> pb.Sandbox | None:
    """Return the sandbox's current launch, if the control plane has placed it on this worker.

    A launch has no reservation after a move that has failed, or after a loss of the store.
    """
    edit.read(keys.SANDBOXES + request.sandbox_id)
    record = fleet.sandboxes.get(request.sandbox_id)
    if record is None or (launch := record.sandbox).worker_id != request.worker_id:
        return None
    is_over = has_ended(launch) or is_suspended(launch)
    return launch if fleet.launch_ids.is_signed(launch) and not is_over else None


def _check_node_is_unused(fleet: Fleet, machine_id: str) -> None:
    """Raise if the node may be serving a client. Thunder does not say which node serves which."""
    record = fleet.thunder.records.get(keys.enrollment(machine_id=machine_id))
    if record is None:
        message = "the store has no enrollment of this node, so its clients are unknown"
        raise FailedPrecondition("NODE_IN_USE", message)
    is_drained = machine_id in fleet.thunder.machine_drains
    for row in zone_capacity.describe(fleet, record.enrollment.zone_id):
        if row.held > (row.capacity if is_drained else 0):
            advice = "wait for fewer" if is_drained else "run `rewarm machine drain`"
            message = f"the node's zone has clients that hold {row.held} {row.gpu_type}"
            raise FailedPrecondition("NODE_IN_USE", f"{message}; to remove the node, {advice}")


def _add_revocation(edit: Edit, record: EnrollmentRecord) -> Edit:
    pending = copy.copy(record)
    pending.has_no_member = record.enrollment.state == pb.ENROLLMENT_STATE_MISSING
    pending.enrollment.state, pending.enrollment.problem = pb.ENROLLMENT_STATE_REVOKING, ""
    return edit.put(keys.revocation(pending.enrollment.enrollment_token_id), pending).essential()


def _revoke_by_name(edit: Edit, fleet: Fleet, owner: pb.Enrollment, token_id: str) -> None:
    """Store a revocation for a token whose record may be lost. An empty zone marks this case.

    The token id may be anyone's, so the member is matched by its name, which covers the owner's id.
    """
    owner.enrollment_token_id, owner.state = token_id, pb.ENROLLMENT_STATE_REVOKING
    if token_id and not _is_revoking(fleet, owner):
        by_token, by_name = _revocation_keys(owner)
        record = EnrollmentRecord(enrollment=owner, rebuilt=True)
        edit.read(by_token).put(by_name, record).essential()


def _is_pool_independent(caller: Caller) -> bool:
    """Return whether the caller may act for an owner whose pool is unknown."""
    return bool(caller.subject_id or not caller.pool)


def _revocation_keys(enrollment: pb.Enrollment) -> tuple[str, str]:
    """Return the keys by token and by name, so that no owner can overwrite another's revocation."""
    by_token = keys.revocation(enrollment.enrollment_token_id)
    return by_token, keys.revocation(names.member(enrollment))


def _is_revoking(fleet: Fleet, enrollment: pb.Enrollment) -> bool:
    return not fleet.thunder.revoking.isdisjoint(_revocation_keys(enrollment))


def _not_reserved_error(worker_id: str, sandbox_id: str) -> FailedPrecondition:
    message = f'sandbox "{sandbox_id}" is not reserved on worker "{worker_id}"'
    return FailedPrecondition("SANDBOX_NOT_RESERVED", message)


def _revoked_error() -> FailedPrecondition:
    message = "this enrollment has been replaced or revoked; create a new one"
    return FailedPrecondition("ENROLLMENT_REVOKED", message)
