"""The handlers of ThunderService."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition, RewarmError
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.machines import reports as machines
from rewarm_server.rpc.call import Call
from rewarm_server.rpc.paging import Pager
from rewarm_server.store.edit import Edit
from rewarm_server.thunder import enrollments, names, reaper
from rewarm_server.thunder.broker import Broker
from rewarm_server.thunder.failures import Rejected, persistently

_MOST_PATIENCE = 30.0
_NO_SUCH_ID = "rewarm-check"


async def create_client_enrollment(
    request: pb.CreateClientEnrollmentRequest, call: Call
) -> pb.CreateClientEnrollmentResponse:
    broker = _broker(call)
    entitlement = partial(enrollments.for_sandbox, request=request, caller=call.caller)
    enrollment, secret = await broker.enroll(entitlement, _patience(call))
    return pb.CreateClientEnrollmentResponse(
        enrollment_token=secret,
        enrollment_token_id=enrollment.enrollment_token_id,
        central_url=broker.account.api.url,
        expire_time=enrollment.expire_time,
        display_name=names.member(enrollment),
    )


async def create_node_enrollment(
    request: pb.CreateNodeEnrollmentRequest, call: Call
) -> pb.CreateNodeEnrollmentResponse:
    broker = _broker(call)
    entitlement = partial(_machine_owner, request.machine_id, request.pool, call)
    enrollment, secret = await broker.enroll(entitlement, _patience(call))
    return pb.CreateNodeEnrollmentResponse(
        enrollment_token=secret,
        enrollment_token_id=enrollment.enrollment_token_id,
        central_url=broker.account.api.url,
        expire_time=enrollment.expire_time,
        display_name=names.member(enrollment),
        zone_name=broker.zones.name_for(request.pool),
    )


async def delete_client_enrollment(
    request: pb.DeleteClientEnrollmentRequest, call: Call
) -> pb.DeleteClientEnrollmentResponse:
    _broker(call)
    deleted = await call.mirror.transact(
        lambda fleet: enrollments.delete_client(fleet, request, call.caller)
    )
    return pb.DeleteClientEnrollmentResponse(deleted=deleted)


async def delete_node_enrollment(
    request: pb.DeleteNodeEnrollmentRequest, call: Call
) -> pb.DeleteNodeEnrollmentResponse:
    _broker(call)
    deleted = await call.mirror.transact(
        lambda fleet: enrollments.delete_node(fleet, request, call.caller)
    )
    return pb.DeleteNodeEnrollmentResponse(deleted=deleted)


async def confirm_enrollment(
    request: pb.ConfirmEnrollmentRequest, call: Call
) -> pb.ConfirmEnrollmentResponse:
    broker = _broker(call)

    def owner(fleet: Fleet) -> tuple[Edit, pb.Enrollment]:
        if request.machine_id:
            return _machine_owner(request.machine_id, request.pool, call, fleet)
        return enrollments.sandbox_owner(fleet, request.worker_id, request.sandbox_id, call.caller)

    fleet = await call.mirror.latest()
    _, claimed = owner(fleet)
    claimed.enrollment_token_id, claimed.member_id = request.enrollment_token_id, request.client_id
    claimed.gpu_type = broker.account.gpu_type(claimed.gpu_type)
    stored, zone = enrollments.on_record(fleet, claimed), None
    if stored and stored.enrollment_token_id == claimed.enrollment_token_id:
        claimed.zone_id = stored.zone_id
    else:
        zone = await persistently(_patience(call), lambda: broker.locate(claimed, stored))
        claimed.zone_id = zone.id

    def decide(fleet: Fleet) -> tuple[Edit, pb.Enrollment]:
        edit, _ = owner(fleet)
        if zone and not fleet.thunder.zone_ids.get(zone.name):
            edit.put(keys.ZONES + zone.name, zone.id.encode())
        return edit, enrollments.confirm(edit, fleet, claimed, stored if zone else None)

    return pb.ConfirmEnrollmentResponse(enrollment=await call.mirror.transact(decide))


async def list_enrollments(
    request: pb.ListEnrollmentsRequest, call: Call
) -> pb.ListEnrollmentsResponse:
    _broker(call)
    pager = Pager(request, call.namespace.name)
    page, token = pager.take_sorted((await call.mirror.latest()).thunder.records)
    return pb.ListEnrollmentsResponse(
        enrollments=[each.enrollment for each in page], next_page_token=token
    )


async def list_zones(request: pb.ListZonesRequest, call: Call) -> pb.ListZonesResponse:
    survey = await _broker(call).reaper.survey(_patience(call))
    fleet = await call.mirror.latest()
    zones = (reaper.describe(fleet, zone, members, survey) for zone, members in survey)
    return pb.ListZonesResponse(zones=sorted(zones, key=lambda zone: zone.name))


async def check_thunder(request: pb.CheckThunderRequest, call: Call) -> pb.CheckThunderResponse:
    """Each call but the first names something that does not exist, and so changes nothing."""
    api, patience = _broker(call).account.api, min(_patience(call), 5)

    async def check(scope: str, probe: Callable[[], Awaitable[object]]) -> pb.ScopeCheck:
        try:
            await persistently(patience, probe)
        except RewarmError as error:
            if scope == "zones:read" or not isinstance(error, Rejected):
                return pb.ScopeCheck(scope=scope, problem=str(error))
        return pb.ScopeCheck(scope=scope)

    checks = await asyncio.gather(
        check("zones:read", api.zones),
        check("client_enrollment_tokens:create", lambda: api.mint(_NO_SUCH_ID, 1, "t4", 1)),
        check("server_enrollment_tokens:create", lambda: api.mint(_NO_SUCH_ID, 1)),
        check("clients:read", lambda: api.members("client", _NO_SUCH_ID)),
        check("hosts:read", lambda: api.members("host", _NO_SUCH_ID)),
        check("clients:revoke", lambda: api.revoke("client", _NO_SUCH_ID)),
        check("hosts:revoke", lambda: api.revoke("host", _NO_SUCH_ID)),
    )
    return pb.CheckThunderResponse(central_url=api.url, checks=checks)


def _broker(call: Call) -> Broker:
    if call.namespace.broker is None:
        message = "Thunder is not configured: start the server with THUNDER_API_TOKEN"
        raise FailedPrecondition("THUNDER_NOT_CONFIGURED", message)
    return call.namespace.broker


def _patience(call: Call) -> float:
    """Short of the caller's deadline, so that it hears the cause rather than a timeout."""
    remaining = call.time_remaining()
    return _MOST_PATIENCE if remaining is None else min(_MOST_PATIENCE, remaining * 0.9)


def _machine_owner(
    machine_id: str, pool: str, call: Call, fleet: Fleet
) -> tuple[Edit, pb.Enrollment]:
    edit = machines.sign_of_life(fleet, machine_id, pool, call.caller, call.namespace.terms.lease)
    return edit, pb.Enrollment(machine_id=machine_id, pool=pool)
