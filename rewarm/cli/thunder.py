"""rewarm thunder"""

from __future__ import annotations

from rewarm._values.text import count, format_enum, format_list
from rewarm.cli import output
from rewarm.cli.common import Common, noun
from rewarm.cli.lazy import errors, pb
from rewarm.cli.listing import PAGE_SIZE, ListFlags, Listing

app = noun("thunder")
_ZONE_HEADERS = ("ZONE", "ID", "HOSTS", "CLIENTS", "GPUS IN USE", "UNACCOUNTED")


@app.command(name="list")
def list_all(*, flags: ListFlags = ListFlags()) -> None:
    """Show each zone's GPUs, the enrollments, and the pending revocations.

    --watch shows only the enrollments, and never calls Thunder.

    $ rewarm thunder list
    """
    headers = ("OWNER", "STATE", "ZONE", "GPUS", "TOKEN ID", "LAST ERROR")
    listing = Listing("enrollments", headers, _row, _key)
    if flags.watch:
        listing.show(flags, lambda client: client.iter_enrollments(page_size=PAGE_SIZE))
        return
    client = flags.connect()
    enrollments = list(client.iter_enrollments(page_size=PAGE_SIZE))
    zones, failure = pb.ListZonesResponse(), None
    try:
        zones = client.with_options(timeout=10).list_zones()
    except errors.RewarmError as error:
        # Still list the enrollments: pending revocations matter most when Thunder is failing.
        failure = error
    if flags.json:
        output.print_json(output.to_dict(zones) | {"enrollments": enrollments})
    else:
        if not failure:
            output.table(_ZONE_HEADERS, map(_zone_row, zones.zones), "No zones.")
            output.echo()
        listing.print(enrollments)
        if pending := sum(item.state == pb.ENROLLMENT_STATE_REVOKING for item in enrollments):
            output.warn(f"{count(pending, 'revocation')} pending.")
    if failure:
        raise failure


def _zone_row(zone: pb.Zone) -> tuple[output.Cell, ...]:
    gpus = ", ".join(
        f"{zone.gpus_in_use.get(model, 0)}/{zone.gpus.get(model, 0)} {model}"
        for model in sorted({*zone.gpus, *zone.gpus_in_use})
    )
    unaccounted = format_list(zone.unaccounted_ids, 5)
    return zone.name, zone.zone_id, zone.host_count, zone.client_count, gpus, unaccounted


def _row(enrollment: pb.Enrollment) -> tuple[str, ...]:
    state = format_enum(pb.EnrollmentState, enrollment.state)
    gpus = f"{enrollment.gpu_count} {enrollment.gpu_type}" if enrollment.gpu_count else ""
    token_id = enrollment.enrollment_token_id
    return _owner(enrollment), state, enrollment.zone_id, gpus, token_id, enrollment.last_error


def _owner(enrollment: pb.Enrollment) -> str:
    if enrollment.sandbox_id:
        return f"sandbox {enrollment.sandbox_id} on {enrollment.worker_id}"
    return f"machine {enrollment.machine_id}"


def _key(enrollment: pb.Enrollment) -> tuple[str, ...]:
    """Identify an enrollment. An orphan that is being revoked may lack a token or an owner."""
    return _owner(enrollment), enrollment.enrollment_token_id, enrollment.member_id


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
