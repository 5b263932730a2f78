"""The audit log: one line for each change that an admin requests."""

import sys
from collections.abc import Awaitable, Callable
from typing import Any

import structlog
from google.protobuf.message import Message

from rewarm import v1 as pb
from rewarm._values.text import format_list, shorten
from rewarm.errors import RewarmError
from rewarm_server.access.caller import ANONYMOUS, Caller
from rewarm_server.rpc.call import Call
from rewarm_server.rpc.rules import RULES

# Only these fields are logged, which keeps out secrets and large values.
_LOGGED_FIELDS = {
    *("worker_id", "pool", "name", "sandbox_id", "snapshot_id", "sandbox_class", "reason"),
    *("hostname_template", "dry_run", "attribute", "key", "value", "outcome"),
    *("template", "template_id", "version", "image_digest", "rebuild"),
    *("machine_id", "enrollment_token_id", "member_id", "thunder_zone"),
    *("role", "subject_id", "token", "token_id", "reservation", "requests", "results", "error"),
    *("process", "process_id", "signal", "path", "new_path", "user", "recursive", "removed"),
    "port",
    *("add_worker_ids", "remove_worker_ids", "deleted_worker_ids"),
    *("deleted", "released", "resumed", "revoked", "unblocked"),
}
_ROUTINE_RPCS = ("Heartbeat", "StreamHeartbeats", "ReportMachine")
# This logger is separate, so that --log-level cannot silence it.
_log = structlog.wrap_logger(
    structlog.PrintLogger(sys.stderr), wrapper_class=structlog.make_filtering_bound_logger("info")
)


def is_audited(caller: Caller, rpc: str) -> bool:
    rule = RULES[rpc]
    if caller.role != pb.ROLE_ADMIN or not rule.writes or rpc in _ROUTINE_RPCS:
        return False
    # Under --no-auth, workers and schedulers are admins too. Skip their routine calls.
    return caller is not ANONYMOUS or not rule.roles or rpc.startswith("Delete")


async def run(
    handler: Callable[[Any, Call], Awaitable[Message]], request: Message, call: Call, peer: str
) -> Message:
    """Run a handler and log the outcome, even if cancelled: it may still have taken effect."""
    response, code = None, "UNKNOWN"
    try:
        response, code = await handler(request, call), "OK"
        return response
    except RewarmError as error:
        code = error.code.name
        raise
    finally:
        record(call, peer, request, response, code)


def record(call: Call, peer: str, request: Message, response: Message | None, code: str) -> None:
    _log.info(
        "audit",
        rpc=request.DESCRIPTOR.name.removesuffix("Request"),
        token_id=call.caller.token_id,
        namespace=call.namespace.name,
        peer=peer,
        request=_summarise(request),
        response=_summarise(response) if response else None,
        code=code,
    )


def _summarise(message: Message) -> dict[str, object]:
    summary: dict[str, object] = {}
    for field, value in message.ListFields():
        if field.name not in _LOGGED_FIELDS:
            continue
        if field.is_repeated and field.message_type:
            more = [f"and {len(value) - 100} more"] if len(value) > 100 else []
            value = [*map(_summarise, value[:100]), *more]
        elif field.is_repeated:
            value = format_list(value, 100)
        elif field.message_type:
            value = _summarise(value)
        elif field.enum_type:
            value = field.enum_type.values_by_number[value].name
        summary[field.name] = shorten(value, 4096) if isinstance(value, str) else value
    return summary
