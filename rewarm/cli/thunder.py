"""rewarm thunder"""

from __future__ import annotations

from collections.abc import Sequence

from rewarm._values.text import count, enum_word, some
from rewarm.cli import output
from rewarm.cli.common import Common, noun
from rewarm.cli.lazy import errors, pb
from rewarm.cli.listing import PAGE_SIZE, ListFlags, Listing

app = noun("thunder")


@app.command(name="list")
def list_all(*, flags: ListFlags = ListFlags()) -> None:
    """Show each zone's GPUs, the enrollments, and the pending revocations.

    A watch follows the enrollments alone, and so never calls Thunder.

    $ rewarm thunder list
    """
    headers = ("OWNER", "STATE", "ZONE", "GPUS", "TOKEN ID", "LAST ERROR")
    listing = Listing("enrollments", headers, _row, _key)
    if flags.watch:
        listing.show(flags, lambda client: client.iter_enrollments(page_size=PAGE_SIZE))
        return
    with flags.connect() as client:
        enrollments = list(client.iter_enrollments(page_size=PAGE_SIZE))
        zones, failure = pb.ListZonesResponse(), None
        try:
            zones = client.with_options(timeout=10).list_zones()
        except errors.RewarmError as error:
            # When Thunder is failing, the pending revocations are what one has come to see.
            failure = error
    if flags.json:
        output.as_json(output.as_dict(zones) | {"enrollments": enrollments})
    else:
        if not failure:
            _show_zones(zones.zones)
        listing.print(enrollments)
        if pending := sum(each.state == pb.ENROLLMENT_STATE_REVOKING for each in enrollments):
            output.warn(f"{count(pending, 'revocation')} pending.")
    if failure:
        raise failure


def _show_zones(zones: Sequence[pb.Zone]) -> None:
    def gpus(zone: pb.Zone) -> str:
        types = sorted({*zone.gpus, *zone.gpus_in_use})
        return ", ".join(
            f"{zone.gpus_in_use.get(each, 0)}/{zone.gpus.get(each, 0)} {each}" for each in types
        )

    rows = (
        (
            each.name,
            each.zone_id,
            each.host_count,
            each.client_count,
            gpus(each),
            some(each.unaccounted_ids, 5),
        )
        for each in zones
    )
    output.table(
        ("ZONE", "ID", "HOSTS", "CLIENTS", "GPUS IN USE", "UNACCOUNTED"), rows, "No zones."
    )
    output.say("")


def _row(enrollment: pb.Enrollment) -> tuple[str, ...]:
    state = enum_word(pb.EnrollmentState, enrollment.state)
    gpus = f"{enrollment.gpu_count} {enrollment.gpu_type}" if enrollment.gpu_count else ""
    token_id = enrollment.enrollment_token_id
    return _owner(enrollment), state, enrollment.zone_id, gpus, token_id, enrollment.last_error


def _owner(enrollment: pb.Enrollment) -> str:
    if enrollment.sandbox_id:
        return f"sandbox {enrollment.sandbox_id} on {enrollment.worker_id}"
    return f"machine {enrollment.machine_id}"


def _key(enrollment: pb.Enrollment) -> tuple[str, ...]:
    """A stray that is being revoked may have no token, or no owner."""
    return _owner(enrollment), enrollment.enrollment_token_id, enrollment.member_id


@app.command
def check(*, common: Common = Common()) -> None:
    """Try the server's API token and its scopes against Thunder. Creates nothing.

    $ rewarm thunder check
    """
    with common.connect() as client:
        response = client.check_thunder()
    if common.json:
        output.as_json(response)
    else:
        output.table(
            ("SCOPE", "RESULT"), ((each.scope, each.problem or "ok") for each in response.checks)
        )
        output.warn("zones:create cannot be tried without making a zone.")
    if failed := sum(bool(each.problem) for each in response.checks):
        raise errors.FailedPrecondition(
            "CHECK_FAILED", f"{count(failed, 'check')} failed at {response.central_url}"
        )
