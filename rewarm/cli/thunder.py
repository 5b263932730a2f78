"""rewarm thunder"""

import json
from collections.abc import Sequence

from cyclopts import App

from rewarm import v1 as pb
from rewarm.cli import output
from rewarm.cli.common import Common
from rewarm.errors import FailedPrecondition, RewarmError
from rewarm.text import count, enum_word, some

app = App("thunder", help="See virtual GPUs, and check the settings for them.")


@app.command(name="list")
def list_all(*, common: Common = Common()) -> None:
    """Show each zone's GPUs, the enrollments, and the pending revocations."""
    with common.connect() as client:
        enrollments = list(client.iter_enrollments(page_size=1000))
        zones, failure = pb.ListZonesResponse(), None
        try:
            zones = client.with_options(timeout=10).list_zones()
        except RewarmError as error:
            # When Thunder is failing, the pending revocations are what one has come to see.
            failure = error
    if common.json:
        listed = output.as_dict(pb.ListEnrollmentsResponse(enrollments=enrollments))
        print(json.dumps(output.as_dict(zones) | {"enrollments": listed["enrollments"]}, indent=2))
    else:
        if not failure:
            _show_zones(zones.zones)
        _show_enrollments(enrollments)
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


def _show_enrollments(enrollments: Sequence[pb.Enrollment]) -> None:
    rows = (
        (
            f"sandbox {each.sandbox_id} on {each.worker_id}"
            if each.sandbox_id
            else f"machine {each.machine_id}",
            enum_word(pb.EnrollmentState.Name(each.state), "ENROLLMENT_STATE_"),
            each.zone_id,
            f"{each.gpu_count} {each.gpu_type}" if each.gpu_count else "",
            each.enrollment_token_id,
            each.last_error,
        )
        for each in enrollments
    )
    output.table(
        ("OWNER", "STATE", "ZONE", "GPUS", "TOKEN ID", "LAST ERROR"), rows, "No enrollments."
    )
    if pending := sum(each.state == pb.ENROLLMENT_STATE_REVOKING for each in enrollments):
        output.warn(f"{count(pending, 'revocation')} pending.")


@app.command
def check(*, common: Common = Common()) -> None:
    """Try the server's API token and its scopes against Thunder. Creates nothing."""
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
        raise FailedPrecondition(
            "CHECK_FAILED", f"{count(failed, 'check')} failed at {response.central_url}"
        )
