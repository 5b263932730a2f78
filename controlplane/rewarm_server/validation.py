"""The one place where requests are checked: the protos' rules, then those that span entries."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, TypeVar

import protovalidate
from google.protobuf.message import DecodeError, Message

from rewarm import compat
from rewarm import v1 as pb
from rewarm._values.ids import ID_PATTERN, ID_RULE, is_id
from rewarm._values.text import quote
from rewarm.errors import InvalidArgument
from rewarm_server.fleet.runtimes import CACHED_RUNTIMES
from rewarm_server.sandboxes import specs
from rewarm_server.workers.registration import Heartbeat

Request = TypeVar("Request", bound=Message)
Fault = tuple[str, str]

_MAX_FAULTS = 12
_LARGE_REQUEST_BYTES = 32 * 1024
_PATTERNS = {
    f"^{ID_PATTERN}$": ID_RULE,
    "^[A-Za-z0-9][A-Za-z0-9._/-]{0,316}$": (
        'must be 1 to 317 letters, digits, ".", "_", "-" and "/", starting with a letter or digit'
    ),
    "^[A-Za-z_][A-Za-z0-9._-]{0,252}$": "must be a variable's name, such as API_KEY",
    "^[A-Za-z0-9][A-Za-z0-9._:/@+-]{0,511}$": "must be an image's name, such as python:3.13",
    "^[0-9a-f]{20}$": "must be a runtime id, of 20 hex digits",
    "^[0-9a-f]{16}$": "must be a token's id, of 16 hex digits, and not its secret",
}
_validator = protovalidate.Validator()


def parse(kind: type[Request], encoded: bytes) -> Request:
    try:
        request = kind.FromString(encoded)
    except DecodeError:
        raise InvalidArgument.of([("", f"the message is not a {kind.__name__}")]) from None
    # They would be stored and cached along with the rest, at any size.
    request.DiscardUnknownFields()
    # Listing a hundred thousand faults would hold up every other call for seconds.
    check(request, first_only=len(encoded) > _LARGE_REQUEST_BYTES)
    return request


def check(request: Message, *, first_only: bool = False) -> None:
    spanning = islice(_spanning_faults(request), _MAX_FAULTS + 1)
    faults = list(dict.fromkeys([*_rule_faults(request, first_only), *spanning]))
    if len(faults) > _MAX_FAULTS:
        faults[_MAX_FAULTS:] = [("", "and more")]
    if faults:
        raise InvalidArgument.of(faults)


def check_id(field: str, value: str) -> str:
    """For ids that arrive outside a message."""
    if not is_id(value):
        raise InvalidArgument.of([(field, ID_RULE)])
    return value


def _rule_faults(message: Message, first_only: bool) -> Iterator[Fault]:
    violations = _validator.collect_violations(message, fail_fast=first_only)
    return map(_describe, violations[: _MAX_FAULTS + 1])


def _describe(violation: Any) -> Fault:
    """Values are left out: a caller may have pasted a secret into the wrong field."""
    found, steps = violation.proto, []
    for element in found.field.elements if found.field else ():
        # A bad name in env can be a whole NAME=secret.
        at = element.subscript.value if element.subscript and element.field_name != "env" else None
        subscript = "" if at is None else f"[{quote(at) if isinstance(at, str) else at}]"
        steps.append(element.field_name + subscript)
    fault = found.message
    if found.rule_id == "string.pattern":
        fault = _PATTERNS.get(violation.rule_value, fault)
    return ".".join(steps), f"the key {fault}" if found.for_key else fault


def _spanning_faults(request: Message) -> Iterator[Fault]:
    for field, runtime in _runtimes(request):
        if faults := _runtime_faults(runtime):
            yield from _within(field, faults)
    match request:
        case pb.StreamHeartbeatsRequest() | pb.HeartbeatRequest() | pb.RegisterWorkerRequest():
            yield from _repeated_sandboxes(request)
        case pb.CreateSandboxRequest():
            yield from specs.faults(request)
        case pb.ExecSandboxRequest():
            yield from specs.command_faults("command", request.command)


def _runtimes(request: Message) -> Iterator[tuple[str, pb.SandboxRuntime]]:
    match request:
        case pb.FindRestoreCandidatesRequest() | pb.ReserveRequest() | pb.CreateSnapshotRequest():
            if request.HasField("runtime"):
                yield "runtime", request.runtime
        case pb.BatchFindRestoreCandidatesRequest():
            for index, query in enumerate(request.requests):
                if query.HasField("runtime"):
                    yield f"requests[{index}].runtime", query.runtime
        case pb.RegisterWorkerRequest():
            if request.HasField("default_runtime"):
                yield "default_runtime", request.default_runtime
            for index, runtime in enumerate(request.restorable_runtimes):
                yield f"restorable_runtimes[{index}]", runtime
        case pb.FindNeededRuntimesRequest():
            yield from ((f"runtimes[{at}]", each) for at, each in enumerate(request.runtimes))


def _within(field: str, faults: Iterable[Fault]) -> list[Fault]:
    return [(f"{field}.{inner}", fault) for inner, fault in faults]


def _runtime_faults(runtime: pb.SandboxRuntime) -> tuple[Fault, ...]:
    encoded = runtime.SerializeToString()
    # An oversized one must not be kept as a key of the cache.
    small = len(encoded) < 2 * compat.MAX_RUNTIME_BYTES
    return _cached_faults(encoded) if small else _cached_faults.__wrapped__(encoded)


@lru_cache(CACHED_RUNTIMES)
def _cached_faults(encoded: bytes) -> tuple[Fault, ...]:
    runtime = pb.SandboxRuntime.FromString(encoded)
    spanning = islice(compat.violations(runtime.compat_version), _MAX_FAULTS + 1)
    first_only = len(encoded) > _LARGE_REQUEST_BYTES
    return *_rule_faults(runtime, first_only), *_within("compat_version", spanning)


def _repeated_sandboxes(request: pb.RegisterWorkerRequest | Heartbeat) -> Iterator[Fault]:
    seen = set()
    for index, sandbox in enumerate(request.sandboxes):
        if sandbox.sandbox_id in seen:
            yield f"sandboxes[{index}].sandbox_id", "is repeated; ids must be unique"
        seen.add(sandbox.sandbox_id)
