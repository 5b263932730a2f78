"""One log line for each change that an admin asks for."""

import sys

import structlog
from google.protobuf.message import Message

from rewarm import v1 as pb
from rewarm._values.text import shorten, some
from rewarm_server.access.caller import ANONYMOUS, Caller
from rewarm_server.rpc.rules import RULES

# Only these are logged, so no secret can be, and nothing bulky.
_FIELDS = {
    *("worker_id", "pool", "name", "sandbox_id", "snapshot_id", "sandbox_class", "reason"),
    *("hostname_template", "dry_run", "attribute", "key", "value", "outcome"),
    *("machine_id", "enrollment_token_id", "thunder_zone"),
    *("role", "subject_id", "token", "token_id", "reservation"),
    *("add_worker_ids", "remove_worker_ids", "deleted_worker_ids"),
    *("deleted", "released", "resumed", "revoked", "unblocked"),
}
_ROUTINE = ("Heartbeat", "StreamHeartbeats", "ReportMachine")
# A logger of its own, which no --log-level silences.
_log = structlog.wrap_logger(
    structlog.PrintLogger(sys.stderr), wrapper_class=structlog.make_filtering_bound_logger("info")
)


def is_audited(caller: Caller, rpc: str) -> bool:
    rule = RULES[rpc]
    if caller.role != pb.ROLE_ADMIN or not rule.writes or rpc in _ROUTINE:
        return False
    # Under --no-auth, workers and schedulers count as admins too; leave their routine out.
    return caller is not ANONYMOUS or not rule.roles or rpc.startswith("Delete")


def record(
    caller: Caller, namespace: str, peer: str, request: Message, response: Message | None, code: str
) -> None:
    _log.info(
        "audit",
        rpc=request.DESCRIPTOR.name.removesuffix("Request"),
        token_id=caller.token_id,
        namespace=namespace,
        peer=peer,
        request=_summary(request),
        response=_summary(response) if response else None,
        code=code,
    )


def _summary(message: Message) -> dict[str, object]:
    summary: dict[str, object] = {}
    for field, value in message.ListFields():
        if field.name not in _FIELDS:
            continue
        if field.is_repeated:
            value = some(value, 100)
        elif field.message_type:
            value = _summary(value)
        elif field.enum_type:
            value = field.enum_type.values_by_number[value].name
        summary[field.name] = shorten(value, 4096) if isinstance(value, str) else value
    return summary
