"""Sandbox defaults and limits that the server, the worker and the client share."""

from collections.abc import Iterator

from google.protobuf.field_mask_pb2 import FieldMask

from rewarm import v1 as pb
from rewarm.errors import NotFound

DEFAULT_CLASS = "gvisor"
DEFAULT_CPU_MILLIS, DEFAULT_MEMORY_BYTES = 500, 512 * 2**20
MIN_MICROVM_BYTES, MAX_MICROVM_MILLIS = 256 * 2**20, 128_000
DEFAULT_SHM_BYTES = 64 * 2**20
DEFAULT_MAX_PROCESSES = 2048
DEFAULT_GRACE_SECONDS = 10.0
# An ended sandbox's logs and exit code are kept this long, for at most this many per worker.
RETENTION_SECONDS, MAX_RETAINED = 86_400, 1000
_SETTINGS = FieldMask(paths=["metadata", "lifecycle", "timeout_time", "egress", "update_time"])


def has_ended(sandbox: pb.Sandbox) -> bool:
    return sandbox.state >= pb.SANDBOX_STATE_EXITED and not is_suspended(sandbox)


def is_suspended(sandbox: pb.Sandbox) -> bool:
    return sandbox.state == pb.SANDBOX_STATE_SUSPENDED


def copy_settings(source: pb.Sandbox, target: pb.Sandbox) -> None:
    """Copy the fields that UpdateSandbox changes."""
    _SETTINGS.MergeMessage(source, target, replace_message_field=True, replace_repeated_field=True)


def output_length(piece: pb.StreamLogsResponse) -> int:
    """Return how many bytes of a command's output this piece of its log stands for."""
    return len(piece.stdout) + len(piece.stderr) + piece.lost_bytes


def check_uid(sandbox: pb.Sandbox, uid: str) -> None:
    """Raise if the caller gave a uid, and another sandbox has since taken the id."""
    if uid not in ("", sandbox.uid):
        raise NotFound(
            "SANDBOX_REPLACED",
            f'another sandbox has taken the id "{sandbox.sandbox_id}"; get it by id to use it',
        )


def describe_gpu_connection(node: str) -> str:
    return (
        f"it has a connection to the GPU node {node}, and Thunder cannot save a GPU's state; "
        "wait for the process that uses the GPU, or end it"
    )


def microvm_faults(resources: pb.Resources) -> Iterator[tuple[str, str]]:
    """Yield (field, rule) for each amount that is outside a microVM's limits."""
    if 0 < resources.memory_bytes < MIN_MICROVM_BYTES:
        yield "spec.resources.memory_bytes", f"must be at least {MIN_MICROVM_BYTES} for a microVM"
    if resources.cpu_millis > MAX_MICROVM_MILLIS:
        yield "spec.resources.cpu_millis", f"may be at most {MAX_MICROVM_MILLIS} for a microVM"
