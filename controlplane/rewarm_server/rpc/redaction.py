"""Removes from a response what a viewer must not read: commands, and the output of programs."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message

from rewarm import v1 as pb
from rewarm_server.access.caller import Caller

HIDDEN = "(hidden from viewers)"
# In a reason or an event, these prefixes introduce a health check's output or a worker's error.
_QUOTED = re.compile(
    r'(\(unhealthy\): |on worker "[^"]*": |could not be saved: |cannot restore a standby: ).*',
    re.DOTALL,
)
# In these states the reason can be a launch's or a resume's error, with the command and its output.
_STATES_WITH_ERRORS = (
    pb.SANDBOX_STATE_FAILED,
    pb.SANDBOX_STATE_CHECKPOINTING,
    pb.SANDBOX_STATE_STOPPING,
)


def _hide(text: str) -> str:
    return text and HIDDEN


def _hide_quoted(text: str) -> str:
    return _QUOTED.sub(rf"\1{HIDDEN}", text)


def _redact_sandbox(sandbox: pb.Sandbox) -> None:
    sandbox.command_line = ""
    sandbox.cold_reason = _hide_quoted(sandbox.cold_reason)
    sandbox.warnings[:] = list(map(_hide_quoted, sandbox.warnings))
    if sandbox.state in _STATES_WITH_ERRORS:
        sandbox.state_reason = _hide(sandbox.state_reason)


def _redact_template(template: pb.Template) -> None:
    spec = template.spec
    for commands in (spec.command, spec.on_restore, template.setup, template.ready_command):
        del commands[:]
    template.warnings[:] = list(map(_hide_quoted, template.warnings))
    for variant in template.variants:
        variant.error, variant.output = _hide(variant.error), ""


def _redact_worker(worker: pb.Worker) -> None:
    if worker.state == pb.WORKER_STATE_UNHEALTHY:
        worker.state_reason = HIDDEN


def _redact_machine(machine: pb.Machine) -> None:
    machine.unhealthy_reason = _hide(machine.unhealthy_reason)
    # The error after the colon can quote the output of Thunder's installer.
    status, colon, error = machine.thunder_status.partition(": ")
    machine.thunder_status = status + colon + _hide(error)


def _redact_rejection(rejection: pb.Rejection) -> None:
    if rejection.reason == pb.REJECTION_REASON_UNHEALTHY:
        rejection.detail = HIDDEN


def _redact_impact(impact: pb.SandboxImpact) -> None:
    impact.reason = _hide_quoted(impact.reason)


def _redact_event(event: pb.Event) -> None:
    is_launch_error = event.kind in (pb.EVENT_KIND_RESTORE_FAILED, pb.EVENT_KIND_TEMPLATE_FAILED)
    event.detail = _hide(event.detail) if is_launch_error else _hide_quoted(event.detail)


_REDACTORS: dict[object, Callable[[Any], None]] = {
    pb.Sandbox.DESCRIPTOR: _redact_sandbox,
    pb.Template.DESCRIPTOR: _redact_template,
    pb.Worker.DESCRIPTOR: _redact_worker,
    pb.Machine.DESCRIPTOR: _redact_machine,
    pb.Rejection.DESCRIPTOR: _redact_rejection,
    pb.SandboxImpact.DESCRIPTOR: _redact_impact,
    pb.Event.DESCRIPTOR: _redact_event,
}


def redact(message: Message) -> None:
    """Redact a message and all messages nested in it, in place."""
    if redactor := _REDACTORS.get(message.DESCRIPTOR):
        redactor(message)
    for field, value in message.ListFields():
        if field.message_type and _needs_redaction(field.message_type):
            for nested in value if field.is_repeated else [value]:
                redact(nested)


@cache
def _needs_redaction(descriptor: Descriptor) -> bool:
    nested = (field.message_type for field in descriptor.fields if field.message_type)
    return descriptor in _REDACTORS or any(map(_needs_redaction, nested))


def redact_for(caller: Caller, response: Message) -> Message:
    """Return the response, redacted in place if the caller is a viewer."""
    if caller.role == pb.ROLE_VIEWER:
        redact(response)
    return response
