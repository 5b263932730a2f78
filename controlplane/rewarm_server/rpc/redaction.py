"""Takes out of an answer what a viewer must not read: commands, and what programs have printed."""

import contextlib
import inspect
import re
from collections.abc import AsyncIterator, Callable
from functools import cache
from typing import Any

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message

from rewarm import v1 as pb
from rewarm_server.rpc.call import Call

HIDDEN = "(hidden from viewers)"
# In a reason or an event, these lead to a worker's health, or to a launch's or checkpoint's error.
_QUOTED = re.compile(r'(\(unhealthy\): |on worker "[^"]*": |could not be saved: ).*', re.DOTALL)


def _hide(text: str) -> str:
    return text and HIDDEN


def _without_quote(text: str) -> str:
    return _QUOTED.sub(rf"\1{HIDDEN}", text)


def _sandbox(sandbox: pb.Sandbox) -> None:
    sandbox.command_line = ""
    sandbox.cold_reason = _without_quote(sandbox.cold_reason)
    if sandbox.state in (pb.SANDBOX_STATE_FAILED, pb.SANDBOX_STATE_CHECKPOINTING):
        # The error of a launch or of a resume can quote the command, and its last output.
        sandbox.state_reason = _hide(sandbox.state_reason)


def _worker(worker: pb.Worker) -> None:
    if worker.state == pb.WORKER_STATE_UNHEALTHY:
        worker.state_reason = HIDDEN


def _machine(machine: pb.Machine) -> None:
    machine.unhealthy_reason = _hide(machine.unhealthy_reason)
    # An error follows the colon, which can have the output of Thunder's installer.
    status, colon, error = machine.thunder_status.partition(": ")
    machine.thunder_status = status + colon + _hide(error)


def _rejection(rejection: pb.Rejection) -> None:
    if rejection.reason == pb.REJECTION_REASON_UNHEALTHY:
        rejection.detail = HIDDEN


def _event(event: pb.Event) -> None:
    is_launch_error = event.kind == pb.EVENT_KIND_RESTORE_FAILED
    event.detail = _hide(event.detail) if is_launch_error else _without_quote(event.detail)


_RULES: dict[object, Callable[[Any], None]] = {
    pb.Sandbox.DESCRIPTOR: _sandbox,
    pb.Worker.DESCRIPTOR: _worker,
    pb.Machine.DESCRIPTOR: _machine,
    pb.Rejection.DESCRIPTOR: _rejection,
    pb.Event.DESCRIPTOR: _event,
}


def redact(message: Message) -> None:
    """Apply the rules in place, wherever the message holds one of their types."""
    if rule := _RULES.get(message.DESCRIPTOR):
        rule(message)
    for field, value in message.ListFields():
        if field.message_type and _has_rules(field.message_type):
            for each in value if field.is_repeated else [value]:
                redact(each)


@cache
def _has_rules(kind: Descriptor) -> bool:
    inner = (each.message_type for each in kind.fields if each.message_type)
    return kind in _RULES or any(map(_has_rules, inner))


def for_viewers(handler: Callable[[Any, Call], Any]) -> Callable[[Any, Call], Any]:
    """Wrap a handler so that its answers to viewers are redacted."""

    async def unary(request: Message, call: Call) -> Message:
        redact(response := await handler(request, call))
        return response  # type: ignore[no-any-return]

    async def stream(request: Message, call: Call) -> AsyncIterator[Message]:
        async with contextlib.aclosing(handler(request, call)) as responses:
            async for response in responses:
                redact(response)
                yield response

    redacting = stream if inspect.isasyncgenfunction(handler) else unary

    def choose(request: Message, call: Call) -> Any:
        return (redacting if call.caller.role == pb.ROLE_VIEWER else handler)(request, call)

    return choose
