"""What creating, confirming and ending an enrollment changes.

An enrollment is never just deleted: the edit that ends it also writes its revocation.
"""

import copy

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition
from rewarm_server.access.caller import Caller
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.edit import Edit
from rewarm_server.thunder import names
from rewarm_server.thunder.api import Kind
from rewarm_server.v1.records_pb2 import EnrollmentRecord


def kind_of(enrollment: pb.Enrollment) -> Kind:
    return "client" if enrollment.sandbox_id else "host"


def key_of(enrollment: pb.Enrollment) -> str:
    return keys.enrollment(sandbox_id=enrollment.sandbox_id, machine_id=enrollment.machine_id)


def for_sandbox(
    fleet: Fleet, request: pb.CreateClientEnrollmentRequest, caller: Caller
) -> tuple[Edit, pb.Enrollment]:
    """What the sandbox is entitled to, and an edit that holds only for as long as it is."""
    edit, wanted = sandbox_owner(fleet, request.worker_id, request.sandbox_id, caller)
    reservation = fleet.reservation_on(request.worker_id, request.sandbox_id)
    if reservation is None:
        message = f'sandbox "{request.sandbox_id}" is not reserved on worker "{request.worker_id}"'
        raise FailedPrecondition("SANDBOX_NOT_RESERVED", message)
    gpus = reservation.resources
    if not (gpus.gpu_virtualized and gpus.gpu_type.strip() and gpus.gpu_count):
        raise FailedPrecondition(
            "NO_VIRTUAL_GPUS",
            f'sandbox "{request.sandbox_id}" must be reserved with gpu_virtualized, a gpu_type '
            "and a gpu_count",
        )
    wanted.gpu_type, wanted.gpu_count = gpus.gpu_type, gpus.gpu_count
    return edit, wanted


def sandbox_owner(
    fleet: Fleet, worker_id: str, sandbox_id: str, caller: Caller
) -> tuple[Edit, pb.Enrollment]:
    caller.check_worker(worker_id, None)
    worker = fleet.worker(worker_id)
    caller.check_worker(worker_id, worker.pool)
    held = fleet.reservation_on(worker_id, sandbox_id) or fleet.report(worker_id).sandboxes.get(
        sandbox_id
    )
    if not held:
        message = f'sandbox "{sandbox_id}" is not reserved on worker "{worker_id}"'
        raise FailedPrecondition("SANDBOX_NOT_RESERVED", message)
    edit = Edit(keys.WORKERS + worker_id, keys.REPORTS + worker_id, keys.RESERVATIONS + sandbox_id)
    return edit, pb.Enrollment(
        worker_id=worker_id,
        sandbox_id=sandbox_id,
        pool=worker.pool,
        gpu_type=held.resources.gpu_type,
        gpu_count=held.resources.gpu_count,
    )


def install(edit: Edit, fleet: Fleet, enrollment: pb.Enrollment) -> Edit:
    """Make this the owner's enrollment, in place of any other."""
    key = key_of(enrollment)
    end(edit, fleet, key)
    return edit.put(key, EnrollmentRecord(enrollment=enrollment))


def abandon(fleet: Fleet, enrollment: pb.Enrollment) -> Edit:
    """Its secret never left the server, though its record may have been written."""
    edit, key = Edit(), key_of(enrollment)
    if not end(edit, fleet, key, enrollment.enrollment_token_id):
        revoke(edit, EnrollmentRecord(enrollment=enrollment))
    return edit


def on_record(fleet: Fleet, claimed: pb.Enrollment) -> pb.Enrollment | None:
    """The owner's stored enrollment. Raises if the records alone rule out the claimed one."""
    record = fleet.thunder.records.get(key_of(claimed))
    stored = record.enrollment if record else None
    if _is_revoking(fleet, claimed):
        raise _revoked()
    # It has no member yet, and so Thunder's lists would not protect it.
    if (
        stored
        and stored.worker_id != claimed.worker_id
        and stored.state == pb.ENROLLMENT_STATE_ISSUED
    ):
        raise _revoked()
    return stored


def confirm(
    edit: Edit, fleet: Fleet, claimed: pb.Enrollment, outdated: pb.Enrollment | None
) -> pb.Enrollment:
    """`claimed` is all that is known if the store has lost the record, or has an `outdated` one."""
    key = key_of(claimed)
    edit.read(key, *_revocation_keys(claimed))
    current = on_record(fleet, claimed)
    old = fleet.thunder.records.get(key)
    if current and outdated and current.enrollment_token_id == outdated.enrollment_token_id:
        end(edit, fleet, key)
        old = None
    new = copy.copy(old) if old else EnrollmentRecord(enrollment=claimed, rebuilt=True)
    stored = new.enrollment
    if (
        stored.enrollment_token_id != claimed.enrollment_token_id
        or stored.worker_id != claimed.worker_id
        or stored.state == pb.ENROLLMENT_STATE_MISSING
    ):
        raise _revoked()
    if set(fleet.thunder.claims.get(claimed.member_id, ())) - {key}:
        raise FailedPrecondition("CLIENT_NOT_YOURS", "client_id belongs to another enrollment")
    stored.state = pb.ENROLLMENT_STATE_CONFIRMED
    stored.member_id = stored.member_id or claimed.member_id
    if new != old:
        edit.put(key, new)
    return stored


def delete_client(
    fleet: Fleet, request: pb.DeleteClientEnrollmentRequest, caller: Caller
) -> tuple[Edit, bool]:
    worker = fleet.workers.get(request.worker_id)
    caller.check_worker(request.worker_id, worker.pool if worker else None)
    edit = Edit(keys.WORKERS + request.worker_id)
    named = pb.Enrollment(
        worker_id=request.worker_id,
        sandbox_id=request.sandbox_id,
        enrollment_token_id=request.enrollment_token_id,
    )
    ended = end_client(edit, fleet, named.worker_id, named.sandbox_id, named.enrollment_token_id)
    if not ended and (worker or _needs_no_pool(caller)):
        _revoke_by_name(edit, fleet, named)
    return edit, ended


def delete_node(
    fleet: Fleet, request: pb.DeleteNodeEnrollmentRequest, caller: Caller
) -> tuple[Edit, bool]:
    key = keys.enrollment(machine_id=request.machine_id)
    edit = Edit(key, keys.MACHINES + request.machine_id)
    record, known = fleet.thunder.records.get(key), fleet.machines.get(request.machine_id)
    pool = record.enrollment.pool if record else known.machine.pool if known else None
    caller.check_machine(request.machine_id, request.pool or None)
    if pool and request.pool not in ("", pool):
        return edit, False
    caller.check_machine(request.machine_id, pool)
    token_id = request.enrollment_token_id
    ended = end(edit, fleet, key, token_id)
    if not ended and (pool or _needs_no_pool(caller)):
        named = pb.Enrollment(machine_id=request.machine_id, enrollment_token_id=token_id)
        _revoke_by_name(edit, fleet, named)
    return edit, ended


def end_client(
    edit: Edit, fleet: Fleet, worker_id: str, sandbox_id: str, token_id: str = ""
) -> bool:
    """The same sandbox id on another worker is someone else's."""
    key = keys.enrollment(sandbox_id=sandbox_id)
    record = fleet.thunder.records.get(key)
    edit.read(key)
    return bool(record and record.enrollment.worker_id == worker_id) and end(
        edit, fleet, key, token_id
    )


def end(edit: Edit, fleet: Fleet, key: str, token_id: str = "") -> bool:
    """End an owner's enrollment, unless it has another token than the one named."""
    edit.read(key)
    record = fleet.thunder.records.get(key)
    if record is None or token_id not in ("", record.enrollment.enrollment_token_id):
        return False
    revoke(edit.delete(key), record)
    return True


def revoke(edit: Edit, record: EnrollmentRecord) -> Edit:
    pending = copy.copy(record)
    pending.enrollment.state = pb.ENROLLMENT_STATE_REVOKING
    return edit.put(keys.revocation(pending.enrollment.enrollment_token_id), pending)


def _revoke_by_name(edit: Edit, fleet: Fleet, named: pb.Enrollment) -> None:
    """For a token whose record the store may have lost. It has no zone, which marks it as such.

    The token id may be anyone's, so only the name counts, which holds the owner's id as well.
    """
    by_token, by_name = _revocation_keys(named)
    if named.enrollment_token_id and not _is_revoking(fleet, named):
        pending = EnrollmentRecord(enrollment=named, rebuilt=True)
        pending.enrollment.state = pb.ENROLLMENT_STATE_REVOKING
        edit.read(by_token).put(by_name, pending)


def _needs_no_pool(caller: Caller) -> bool:
    """Whether its right to speak for an owner is plain even when the owner's pool is unknown."""
    return bool(caller.subject_id or not caller.pool)


def _revocation_keys(enrollment: pb.Enrollment) -> tuple[str, str]:
    """By token, and by name: one owner's word must not displace another's revocation."""
    by_token = keys.revocation(enrollment.enrollment_token_id)
    return by_token, keys.revocation(names.member(enrollment))


def _is_revoking(fleet: Fleet, enrollment: pb.Enrollment) -> bool:
    return not fleet.thunder.revoking.isdisjoint(_revocation_keys(enrollment))


def _revoked() -> FailedPrecondition:
    message = "this enrollment has been replaced or revoked; create a new one"
    return FailedPrecondition("ENROLLMENT_REVOKED", message)
