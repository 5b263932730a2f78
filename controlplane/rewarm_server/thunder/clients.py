"""The status of sandboxes' clients, and the nodes that they must reach."""

import copy
from collections.abc import Mapping
from functools import cache, partial
from ipaddress import IPv4Address, IPv4Network

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm.errors import FailedPrecondition, InvalidArgument
from rewarm_server.access.caller import Caller
from rewarm_server.fleet import history, keys, zone_capacity
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.edit import Edit
from rewarm_server.thunder import enrollments, names
from rewarm_server.thunder.api import Member
from rewarm_server.thunder.enrollments import MAX_RECOVERIES, RECOVERY_SECONDS
from rewarm_server.thunder.errors import ThunderUnavailable
from rewarm_server.v1.records_pb2 import EnrollmentRecord, ZoneInventory

# After the store loses data, every agent confirms its node again well within this time.
_REBUILD_SECONDS = 120
# No node has an address that is reserved, link-local or multicast, or that of Azure's host agent.
_NOT_NODES = "0.0.0.0/8", "169.254.0.0/16", "192.0.0.0/24", "224.0.0.0/3", "168.63.129.16/32"
_REVOKED_BY_ADMIN = "it has no virtual GPUs, since an admin revoked its client"
_ENDED_ON_REQUEST = "it has no virtual GPUs, since it was released or its enrollment was deleted"
_REVOKED = "it has no virtual GPUs until it enrolls again, since its client was revoked at Thunder"
_NOT_REPLACED = "it has no virtual GPUs until its worker has replaced its revoked client"
_REVOKED_AGAIN = "it has no virtual GPUs, since its clients keep being revoked at Thunder"


def poll(
    fleet: Fleet, worker_id: str, caller: Caller, now: float
) -> pb.PollClientEnrollmentsResponse:
    caller.find_worker(fleet, worker_id)
    response = pb.PollClientEnrollmentsResponse(is_partial=now < fleet.gap_time + _REBUILD_SECONDS)
    for sandbox_id in sorted(fleet.capacity.sandbox_ids(worker_id)):
        if record := fleet.thunder.client_of(sandbox_id, worker_id):
            response.clients.add(
                sandbox_id=sandbox_id,
                enrollment_token_id=record.enrollment.enrollment_token_id,
                zone_id=record.enrollment.zone_id,
                problem=record.enrollment.problem,
                enroll_again=_should_enroll_again(record, now),
            )
    for zone_id in {client.zone_id for client in response.clients}:
        response.zones[zone_id].CopyFrom(pb.ZoneNodes(nodes=list_endpoints(fleet, zone_id)))
    return response


def list_endpoints(fleet: Fleet, zone_id: str) -> list[pb.NodeEndpoint]:
    thunder = fleet.thunder
    nodes = (thunder.records[key].enrollment for key in thunder.node_keys.get(zone_id, ()))
    endpoints = (node.endpoint for node in nodes if node.HasField("endpoint"))
    return sorted(endpoints, key=lambda endpoint: (endpoint.address, endpoint.first_port))


def check_endpoint(endpoint: pb.NodeEndpoint) -> None:
    """Refuse an address that no node can have, since workers open it to sandboxes."""
    try:
        address = IPv4Address(endpoint.address)
    except ValueError:
        raise InvalidArgument.of([("endpoint.address", "must be an IPv4 address")]) from None
    if any(address in IPv4Network(cidr) for cidr in _NOT_NODES):
        fault = f"is {address}, which is not the address of one machine on a routed network"
        raise InvalidArgument.of([("endpoint.address", fault)])


def revoke_predecessor(fleet: Fleet, edit: Edit, wanted: pb.Enrollment, now: float) -> Edit:
    """Revoke a sandbox's live client before it gets another, so that both never exceed the zone."""
    key = enrollments.key_of(wanted)
    record = fleet.thunder.records.get(key)
    if record and record.enrollment.state != pb.ENROLLMENT_STATE_MISSING:
        edit.put(key, enrollments.revoke_client(edit, fleet, key))
    elif (
        record and record.enrollment.worker_id == wanted.worker_id and not _may_recover(record, now)
    ):
        message = f"Thunder has revoked over {MAX_RECOVERIES} clients of this sandbox in an hour"
        raise FailedPrecondition("CLIENT_REVOKED", f"{message}; find out who revokes them")
    return edit.read(key)


def check_revocations(fleet: Fleet, client: pb.Enrollment) -> None:
    """Raise while ended clients that Thunder has yet to revoke still use the GPUs for this one."""
    gpus = client.zone_id, client.gpu_type
    if fleet.thunder.revoking_gpus[gpus] > max(0, zone_capacity.count_free(fleet, *gpus)):
        cause = "has yet to revoke the clients that had these GPUs; see `rewarm thunder list`"
        raise ThunderUnavailable(cause)


def check_overbooking(fleet: Fleet, client: pb.Enrollment) -> None:
    """Raise while a new client could exceed its zone in a way that admission has not ruled out.

    A purge or a loss of the store deletes reservations, and a loss can leave clients unaccounted.
    """
    if not zone_capacity.is_trusted(fleet):
        raise ThunderUnavailable("has yet to list the zone's clients")
    zone = fleet.thunder.zones.get(client.zone_id, ZoneInventory())
    is_admitted = fleet.reservation_on(client.worker_id, client.sandbox_id)
    if is_admitted and not zone.unaccounted_gpus.get(client.gpu_type):
        return
    online = zone_capacity.count_gpus(zone, lambda _: True).get(client.gpu_type, 0)
    if (held := zone_capacity.count_held(fleet, client.zone_id, client.gpu_type)) > online:
        cause = f"has {online} {client.gpu_type} in this zone, whose sandboxes and clients need"
        raise ThunderUnavailable(f"{cause} {held}; see `rewarm thunder list`")


def find_lost_predecessors(fleet: Fleet, client: pb.Enrollment) -> list[str]:
    """Return the ids of the unaccounted clients that are named for this sandbox and worker."""
    zone = fleet.thunder.zones.get(client.zone_id, ZoneInventory()).zone
    origin = names.parse_origin(names.member(client))
    return [it.member_id for it in zone.unaccounted if names.parse_origin(it.name) == origin]


def revoke_for_admin(fleet: Fleet, key: str, now: float) -> tuple[Edit, str]:
    """Record that an admin revokes the member of this record, if any. Return its sandbox's id."""
    if not key.startswith(keys.ENROLLMENTS):
        return Edit(), ""
    if machine_id := fleet.thunder.records[key].enrollment.machine_id:
        message = f'that is the node of machine "{machine_id}", whose agent would enroll it again'
        advice = "drain the machine, stop its agent, and run `rewarm machine delete`"
        raise FailedPrecondition("NODE_HAS_OWNER", f"{message}; {advice}")
    kept = enrollments.revoke_client(edit := Edit(), fleet, key)
    kept.is_revoked_on_request = True
    return _set_problem(edit, kept, _REVOKED_BY_ADMIN, now), kept.enrollment.sandbox_id


def delete(
    fleet: Fleet, request: pb.DeleteClientEnrollmentRequest, caller: Caller, now: float
) -> tuple[Edit, bool]:
    edit, deleted = enrollments.delete_client(fleet, request, caller)
    if deleted:
        owner = request.worker_id, request.sandbox_id
        keep_revoked(edit, fleet, *owner, now, may_enroll=request.allow_new_enrollment)
    return edit, deleted


def keep_revoked(
    edit: Edit, fleet: Fleet, worker_id: str, sandbox_id: str, now: float, *, may_enroll: bool
) -> None:
    """Keep the record of a client that the edit ends, while rewarm-worker runs its sandbox.

    The record shows that the sandbox has no client, and says whether the worker may replace it.
    """
    worker, record = fleet.workers.get(worker_id), fleet.thunder.client_of(sandbox_id, worker_id)
    if not (record and worker and protocol.THUNDER_NODES in worker.capabilities):
        return
    # The record is deleted when the sandbox leaves the report.
    edit.read(keys.REPORTS + worker_id)
    if sandbox_id in fleet.report(worker_id).sandboxes:
        kept = enrollments.revoke_client(edit, fleet, key := enrollments.key_of(record.enrollment))
        if may_enroll or kept.is_revoked_on_request:
            edit.put(key, kept)
        else:
            kept.is_revoked_on_request = True
            _set_problem(edit, kept, _ENDED_ON_REQUEST, now)


def learn_gpus(fleet: Fleet, matched: Mapping[str, Member]) -> list[Edit]:
    """Return edits that copy GPU types and counts from Thunder's list to records that lack them."""
    edits = []
    for key, member in matched.items():
        record = fleet.thunder.records[key]
        if member.kind == "client" and member.gpu_count and not record.enrollment.gpu_count:
            new = copy.copy(record)
            new.enrollment.gpu_type, new.enrollment.gpu_count = member.gpu_type, member.gpu_count
            edits.append(Edit().put(key, new))
    return edits


def update_problems(fleet: Fleet, now: float) -> list[Edit]:
    """Return the edits that set or clear clients' problems, each with its event."""
    edits, zone_problem = [], cache(partial(_find_zone_problem, fleet))
    for record in fleet.thunder.records.values():
        client = record.enrollment
        if client.state == pb.ENROLLMENT_STATE_MISSING and client.sandbox_id:
            problem = _REVOKED if _may_recover(record, now) else _REVOKED_AGAIN
        elif client.state == pb.ENROLLMENT_STATE_CONFIRMED and client.gpu_count:
            problem = zone_problem(client.zone_id, client.gpu_type)
        elif not client.problem and _runs_without_client(fleet, client):
            problem = _NOT_REPLACED
        else:
            continue
        if problem != client.problem:
            edits.append(_set_problem(Edit(), copy.copy(record), problem, now))
    return edits


def clear_revocation_problem(edit: Edit, fleet: Fleet, client: pb.Enrollment, now: float) -> None:
    """Clear the sandbox's problem when the replacement of its revoked client is confirmed."""
    key = enrollments.key_of(client)
    if client.problem in (_REVOKED, _REVOKED_AGAIN, _NOT_REPLACED):
        client.problem = _find_zone_problem(fleet, client.zone_id, client.gpu_type)
        record = copy.copy(fleet.thunder.records[key])
        record.enrollment.CopyFrom(client)
        _set_problem(edit, record, client.problem, now)


def _runs_without_client(fleet: Fleet, client: pb.Enrollment) -> bool:
    """Return whether a sandbox is running with no replacement for its revoked client yet."""
    if client.state not in (pb.ENROLLMENT_STATE_REVOKED, pb.ENROLLMENT_STATE_ISSUED):
        return False
    record = fleet.sandboxes.get(client.sandbox_id)
    wanted = client.worker_id, pb.SANDBOX_STATE_RUNNING
    return record is not None and (record.sandbox.worker_id, record.sandbox.state) == wanted


def _find_zone_problem(fleet: Fleet, zone_id: str, gpu_type: str) -> str:
    """Return why a zone's clients may lack GPUs. Cordoned and drained nodes still serve them."""
    zone = fleet.thunder.zones.get(zone_id)
    if zone is None or (zone.zone.list_error and not zone.nodes):
        return ""
    online = zone_capacity.count_gpus(zone, lambda _: True).get(gpu_type, 0)
    if not online:
        return f"it has no virtual GPUs, since its zone has no {gpu_type} node online"
    # Thunder does not say which node serves which client, so every client is warned.
    if zone.zone.gpus_in_use.get(gpu_type, 0) > online:
        return f"it may lack virtual GPUs, since its zone has fewer {gpu_type} online than in use"
    return ""


def _set_problem(edit: Edit, record: EnrollmentRecord, problem: str, now: float) -> Edit:
    client = record.enrollment
    client.problem = problem
    event = pb.Event(
        kind=pb.EVENT_KIND_GPUS_LOST if problem else pb.EVENT_KIND_GPUS_RECOVERED,
        worker_id=client.worker_id,
        pool=client.pool,
        sandbox_id=client.sandbox_id,
        detail=problem or "it can use its virtual GPUs again; what they held may be lost",
    )
    history.record(edit, now, event)
    return edit.put(enrollments.key_of(client), record)


def _may_recover(record: EnrollmentRecord, now: float) -> bool:
    return sum(now - time < RECOVERY_SECONDS for time in record.recovery_times) < MAX_RECOVERIES


def _should_enroll_again(record: EnrollmentRecord, now: float) -> bool:
    if record.enrollment.state == pb.ENROLLMENT_STATE_REVOKED:
        # The worker may not know, if the response to its own request was lost.
        return not record.is_revoked_on_request
    return record.enrollment.state == pb.ENROLLMENT_STATE_MISSING and _may_recover(record, now)
