"""rewarm thunder"""

from __future__ import annotations

import time
from collections.abc import Sequence

from rewarm._values.text import count, format_enum, format_list
from rewarm._values.units import format_seconds
from rewarm.cli import output
from rewarm.cli.common import Common, noun
from rewarm.cli.lazy import errors, pb
from rewarm.cli.listing import PAGE_SIZE, ListFlags, Listing
from rewarm.cli.usage import usage

app = noun("thunder")
app.command(usage)
_ZONE_HEADERS = ("ZONE", "ID", "HOSTS", "CLIENTS", "GPUS IN USE", "CAPACITY", "UNACCOUNTED")
_UNACCOUNTED_HEADERS = ("UNACCOUNTED", "KIND", "NAME", "ZONE", "GPUS", "AGE")


@app.command(name="list")
def list_all(*, flags: ListFlags = ListFlags()) -> None:
    """Show Thunder's zones and their capacity, and Rewarm's enrollments.

    This also lists unaccounted members: the clients and nodes that Rewarm has no record of.
    --watch shows only the enrollments, and never calls Thunder.

    $ rewarm thunder list
    """
    headers = ("OWNER", "STATE", "ZONE", "GPUS", "TOKEN ID", "MEMBER ID", "LAST ERROR")
    listing = Listing("enrollments", headers, _row, _key)
    if flags.watch:
        listing.show(flags, lambda client: client.iter_enrollments(page_size=PAGE_SIZE))
        return
    client = flags.connect()
    enrollments = list(client.iter_enrollments(page_size=PAGE_SIZE))
    zones = pb.ListZonesResponse()
    failure: errors.RewarmError | None = None
    try:
        zones = client.with_options(timeout=10).list_zones()
    except errors.RewarmError as error:
        # Still list the enrollments: pending revocations matter most when Thunder is failing.
        failure = error
    if flags.json:
        output.print_json(output.to_dict(zones) | {"enrollments": enrollments})
    else:
        if not failure:
            _print_zones(zones.zones)
        listing.print(enrollments)
        if pending := sum(item.state == pb.ENROLLMENT_STATE_REVOKING for item in enrollments):
            output.warn(f"{count(pending, 'revocation')} pending.")
    if failure:
        raise failure
    if stale := next((zone for zone in zones.zones if zone.list_error), None):
        since = output.format_time(stale.list_error_time)
        message = f"{stale.list_error}; Rewarm uses the lists from before {since}"
        raise errors.Unavailable("THUNDER_UNAVAILABLE", message)


def _print_zones(zones: Sequence[pb.Zone]) -> None:
    output.table(_ZONE_HEADERS, map(_zone_row, zones), "No zones.")
    output.echo()
    if rows := [_unaccounted_row(zone, member) for zone in zones for member in zone.unaccounted]:
        output.table(_UNACCOUNTED_HEADERS, rows)
        output.echo()


def _zone_row(zone: pb.Zone) -> tuple[output.Cell, ...]:
    gpus = ", ".join(
        f"{zone.gpus_in_use.get(model, 0)}/{zone.gpus.get(model, 0)} {model}"
        for model in sorted({*zone.gpus, *zone.gpus_in_use})
    )
    free = ", ".join(f"{it.free} of {it.capacity} {it.gpu_type} free" for it in zone.capacities)
    unaccounted = format_list(zone.unaccounted_ids, 5)
    return zone.name, zone.zone_id, zone.host_count, zone.client_count, gpus, free, unaccounted


def _unaccounted_row(zone: pb.Zone, member: pb.UnaccountedMember) -> tuple[str, ...]:
    kind = "node" if member.is_node else "client"
    gpus = output.format_gpus(member)
    age = max(0, int(time.time()) - member.create_time.seconds)
    unit = next((unit for unit in (86_400, 3600, 60) if age >= 2 * unit), 1)
    return member.member_id, kind, member.name, zone.zone_id, gpus, format_seconds(age - age % unit)


def _row(enrollment: pb.Enrollment) -> tuple[str, ...]:
    state = format_enum(pb.EnrollmentState, enrollment.state)
    gpus = output.format_gpus(enrollment)
    ids = enrollment.enrollment_token_id, enrollment.member_id
    error = enrollment.last_error or enrollment.problem
    return _owner(enrollment), state, enrollment.zone_id, gpus, *ids, error


def _owner(enrollment: pb.Enrollment) -> str:
    if enrollment.sandbox_id:
        return f"sandbox {enrollment.sandbox_id} on {enrollment.worker_id}"
    return f"machine {enrollment.machine_id}"


def _key(enrollment: pb.Enrollment) -> tuple[str, ...]:
    """Identify an enrollment. An orphan that is being revoked may lack a token or an owner."""
    return _owner(enrollment), enrollment.enrollment_token_id, enrollment.member_id


@app.command
def revoke(member_id: str, /, *, common: Common = Common()) -> None:
    """Revoke a client, or an unaccounted node. This cannot be undone.

    A sandbox whose client is revoked keeps running without its GPUs, and is not enrolled again.

    $ rewarm thunder revoke c-55

    Args:
        member_id: The client's or node's id at Thunder, from `rewarm thunder list`.
    """
    response = common.connect().revoke_member(member_id=member_id)
    owner = f", the client of sandbox {response.sandbox_id}" if response.sandbox_id else ""
    output.result(response, f"Revoked {member_id}{owner}.", json=common.json)


@app.command
def check(*, common: Common = Common()) -> None:
    """Check the server's API token and its scopes against Thunder. This creates nothing.

    $ rewarm thunder check
    """
    response = common.connect().check_thunder()
    if common.json:
        output.print_json(response)
    else:
        rows = ((item.scope, item.problem or "ok") for item in response.checks)
        output.table(("SCOPE", "RESULT"), rows)
        output.warn("zones:create cannot be checked without creating a zone.")
    if failed := sum(bool(item.problem) for item in response.checks):
        message = f"{count(failed, 'check')} failed at {response.central_url}"
        raise errors.FailedPrecondition("CHECK_FAILED", message)
