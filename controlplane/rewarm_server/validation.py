"""Validates every request: first by the protos' rules, then by rules that span several fields."""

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
from rewarm_server.sandboxes.specs import Fault
from rewarm_server.templates import versions
from rewarm_server.workers.registration import Heartbeat

Request = TypeVar("Request", bound=Message)

_MAX_FAULTS = 12
_LARGE_REQUEST_BYTES = 32 * 1024
_MAX_CHUNK_BYTES = 4 * 2**20
_TIMESTAMP_SECONDS = range(-62_135_596_800, 253_402_300_800)
_SYMLINK_WITH_DATA = "data", "must be empty if symlink_target is set"
_PATTERN_MESSAGES = {
    "^[A-Za-z0-9_][A-Za-z0-9._$-]{0,63}(:[A-Za-z0-9_][A-Za-z0-9._$-]{0,63})?$": (
        'must be a name or a number, with an optional ":GROUP", such as 1000:1000'
    ),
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


def parse(request_type: type[Request], encoded: bytes) -> Request:
    request = _decode(request_type, encoded)
    # Listing a hundred thousand faults would block every other call for seconds.
    check(request, first_only=len(encoded) > _LARGE_REQUEST_BYTES)
    return request


def parse_chunk(first: pb.WriteFileRequest, encoded: bytes) -> bytes:
    """Return the data of a later message of WriteFile. The full validator would slow a transfer."""
    request = _decode(pb.WriteFileRequest, encoded)
    data = request.data
    request.ClearField("data")
    faults = [
        (field.name, "must be unset or unchanged after the first message")
        for field, value in request.ListFields()
        if value != getattr(first, field.name)
        or (field.has_presence and not first.HasField(field.name))  # type: ignore[arg-type]
    ]
    if len(data) > _MAX_CHUNK_BYTES:
        faults.append(("data", f"must be at most {_MAX_CHUNK_BYTES} bytes"))
    if data and first.symlink_target:
        faults.append(_SYMLINK_WITH_DATA)
    if faults:
        raise InvalidArgument.of(faults)
    return data


def _decode(request_type: type[Request], encoded: bytes) -> Request:
    try:
        request = request_type.FromString(encoded)
    except DecodeError:
        raise InvalidArgument.of([("", f"the message is not a {request_type.__name__}")]) from None
    # Unknown fields of any size would otherwise be stored and cached with the rest.
    request.DiscardUnknownFields()
    return request


def check(request: Message, *, first_only: bool = False) -> None:
    cross_field = islice(_cross_field_faults(request), _MAX_FAULTS + 1)
    faults = list(dict.fromkeys([*_proto_faults(request, first_only), *cross_field]))
    if len(faults) > _MAX_FAULTS:
        faults[_MAX_FAULTS:] = [("", "and more")]
    if faults:
        raise InvalidArgument.of(faults)


def check_id(field: str, value: str) -> str:
    """Return `value`, or raise if it is not an id. This checks ids that are not in a message."""
    if not is_id(value):
        raise InvalidArgument.of([(field, ID_RULE)])
    return value


def _proto_faults(message: Message, first_only: bool) -> Iterator[Fault]:
    violations = _validator.collect_violations(message, fail_fast=first_only)
    return map(_describe, violations[: _MAX_FAULTS + 1])


def _describe(violation: Any) -> Fault:
    """Return a violation's field and rule. The value is omitted, since it may be a secret."""
    proto, path = violation.proto, []
    for element in proto.field.elements if proto.field else ():
        # Omit the keys of env, since an invalid one can be a whole NAME=secret.
        key = element.subscript.value if element.subscript and element.field_name != "env" else None
        subscript = "" if key is None else f"[{quote(key) if isinstance(key, str) else key}]"
        path.append(element.field_name + subscript)
    rule = proto.message
    if proto.rule_id == "string.pattern":
        rule = _PATTERN_MESSAGES.get(violation.rule_value, rule)
    return ".".join(path), f"the key {rule}" if proto.for_key else rule


def _cross_field_faults(request: Message) -> Iterator[Fault]:  # noqa: C901
    for field, runtime in _runtime_fields(request):
        if faults := _runtime_faults(runtime):
            yield from _prefix_fields(field, faults)
    match request:
        case pb.FindRestoreCandidatesRequest() | pb.ReserveRequest():
            # Match these frequent requests first, since trying each later case takes time.
            pass
        case pb.RegisterWorkerRequest():
            if not request.HasField("default_runtime"):
                yield "default_runtime", "value is required"
            yield from _duplicate_sandbox_faults(request)
        case pb.StreamHeartbeatsRequest() | pb.HeartbeatRequest():
            yield from _duplicate_sandbox_faults(request)
        case pb.CreateSandboxRequest():
            yield from specs.faults(request)
        case pb.ApplyTemplateRequest():
            yield from _prefix_fields("template", versions.faults(request.template))
        case pb.UpdateSandboxRequest():
            yield from specs.update_faults(request)
        case pb.ExecSandboxRequest() | pb.StartProcessRequest():
            yield from specs.command_faults("command", request.command, request.env.values())
            yield from specs.env_faults("env", request.env)
            yield from _nul_faults(request, "working_dir")
        case pb.WriteFileRequest():
            yield from _first_write_faults(request)
        case pb.MoveFileRequest():
            yield from _nul_faults(request, "path", "new_path")
        case (
            pb.ReadFileRequest()
            | pb.ListFilesRequest()
            | pb.StatFileRequest()
            | pb.MakeDirectoryRequest()
            | pb.RemoveFileRequest()
        ):
            yield from _nul_faults(request, "path")


def _nul_faults(request: Message, *fields: str) -> list[Fault]:
    return [
        (field, "must not contain a NUL") for field in fields if "\0" in getattr(request, field)
    ]


def _first_write_faults(request: pb.WriteFileRequest) -> Iterator[Fault]:
    for field in ("sandbox_id", "path"):
        if not getattr(request, field):
            yield field, "is required in the first message"
    yield from _nul_faults(request, "path", "symlink_target")
    if request.symlink_target and request.data:
        yield _SYMLINK_WITH_DATA
    time = request.modify_time
    if not (0 <= time.nanos < 10**9 and time.seconds in _TIMESTAMP_SECONDS):
        yield "modify_time", "must be a valid timestamp, in the years 1 to 9999"


def _runtime_fields(request: Message) -> Iterator[tuple[str, pb.SandboxRuntime]]:
    match request:
        case pb.FindRestoreCandidatesRequest() | pb.ReserveRequest() | pb.CreateSnapshotRequest():
            if request.HasField("runtime"):
                yield "runtime", request.runtime
        case pb.BatchFindRestoreCandidatesRequest() | pb.BatchReserveRequest():
            batch: Iterable[pb.FindRestoreCandidatesRequest | pb.ReserveRequest] = request.requests
            for index, query in enumerate(batch):
                if query.HasField("runtime"):
                    yield f"requests[{index}].runtime", query.runtime
        case pb.RegisterWorkerRequest():
            if request.HasField("default_runtime"):
                yield "default_runtime", request.default_runtime
            for index, runtime in enumerate(request.restorable_runtimes):
                yield f"restorable_runtimes[{index}]", runtime
        case pb.FindNeededRuntimesRequest():
            yield from ((f"runtimes[{i}]", runtime) for i, runtime in enumerate(request.runtimes))


def _prefix_fields(field: str, faults: Iterable[Fault]) -> list[Fault]:
    return [(f"{field}.{inner}".removesuffix("."), fault) for inner, fault in faults]


def _runtime_faults(runtime: pb.SandboxRuntime) -> tuple[Fault, ...]:
    encoded = runtime.SerializeToString()
    # An oversized runtime must not become a cache key.
    is_small = len(encoded) < 2 * compat.MAX_RUNTIME_BYTES
    return _cached_faults(encoded) if is_small else _cached_faults.__wrapped__(encoded)


@lru_cache(CACHED_RUNTIMES)
def _cached_faults(encoded: bytes) -> tuple[Fault, ...]:
    runtime = pb.SandboxRuntime.FromString(encoded)
    cross_field = islice(compat.violations(runtime.compat_version), _MAX_FAULTS + 1)
    first_only = len(encoded) > _LARGE_REQUEST_BYTES
    return *_proto_faults(runtime, first_only), *_prefix_fields("compat_version", cross_field)


def _duplicate_sandbox_faults(request: pb.RegisterWorkerRequest | Heartbeat) -> Iterator[Fault]:
    seen = set()
    for index, sandbox in enumerate(request.sandboxes):
        if sandbox.sandbox_id in seen:
            yield f"sandboxes[{index}].sandbox_id", "is repeated; ids must be unique"
        seen.add(sandbox.sandbox_id)
