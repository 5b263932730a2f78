"""Validates a sandbox spec across its fields, and fills in its defaults."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from ipaddress import IPv4Network
from pathlib import PurePosixPath

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._values import sandboxes
from rewarm._values.text import quote
from rewarm_server.sandboxes import lifecycles

# A field's path, and the rule that its value breaks.
Fault = tuple[str, str]

MAX_TEXT_BYTES = 2**20
MAX_METADATA_BYTES = 8 * 2**10
# Linux limits each argument and environment variable to 128 KiB.
MAX_STRING_BYTES = 128 * 2**10 - 256
# Below these limits, the kernel refuses the CPU quota and no runtime can start.
MIN_CPU_MILLIS, MIN_MEMORY_BYTES = 10, 16 * 2**20
_RESTORE_FIELDS = ("resources", "cpu_millis", "memory_bytes", "egress", "env", "on_restore")


def faults(request: pb.CreateSandboxRequest) -> Iterator[Fault]:
    spec, resources = request.spec, request.spec.resources
    for field, minimum in (("cpu_millis", MIN_CPU_MILLIS), ("memory_bytes", MIN_MEMORY_BYTES)):
        if 0 < getattr(resources, field) < minimum:
            yield f"spec.resources.{field}", f"must be at least {minimum}"
    if spec.sandbox_class == "microvm":
        yield from sandboxes.microvm_faults(resources)
    yield from _egress_faults("spec.egress", spec.egress)
    yield from _settings_faults(request)
    has_physical_gpus = resources.gpu_count and not resources.gpu_virtualized
    if lifecycles.can_suspend(request.lifecycle) and (
        spec.sandbox_class == "container" or has_physical_gpus
    ):
        yield "lifecycle", "cannot suspend a container or a sandbox with physical GPUs"
    if request.lifecycle.allow_reboot and spec.sandbox_class in ("container", "microvm"):
        yield "lifecycle.allow_reboot", "applies only to the class gvisor"
    if spec.on_restore:
        yield from command_faults("spec.on_restore", spec.on_restore, spec.env.values())
    if request.snapshot_id and request.template_id:
        yield "template_id", "must be empty if snapshot_id is set"
    if request.snapshot_id or request.template_id:
        yield from _restore_faults(spec, "snapshot" if request.snapshot_id else "template")
    elif not request.HasField("spec"):
        yield "spec", "give a spec, a snapshot_id or a template_id"
    else:
        yield from _spec_faults(spec)


def update_faults(request: pb.UpdateSandboxRequest) -> Iterator[Fault]:
    yield from _egress_faults("egress", request.egress)
    yield from _settings_faults(request)
    if request.metadata and request.clear_metadata:
        yield "clear_metadata", "must be false if metadata is given"
    has_message = request.HasField("lifecycle") or request.HasField("egress")
    if not (has_message or request.lifecycle_fields or request.metadata or request.clear_metadata):
        yield "", "give lifecycle, metadata, clear_metadata or egress"


def command_faults(field: str, command: Sequence[str], env: Iterable[str] = ()) -> Iterator[Fault]:
    if command and not command[0]:
        yield f"{field}[0]", "must name a program"
    for index, argument in enumerate(command):
        yield from string_faults(f"{field}[{index}]", argument)
    if _text_bytes([*command, *env]) > MAX_TEXT_BYTES:
        yield field, "takes more than 1 MiB, together with any env"


def env_faults(field: str, env: Mapping[str, str]) -> Iterator[Fault]:
    for name, value in env.items():
        yield from string_faults(f"{field}.{name}" if name.isidentifier() else field, value)


def resources_for(request: pb.CreateSandboxRequest, inherited: pb.Resources) -> pb.Resources:
    resources = copy(inherited)
    resources.MergeFrom(request.spec.resources)
    resources.cpu_millis = resources.cpu_millis or sandboxes.DEFAULT_CPU_MILLIS
    resources.memory_bytes = resources.memory_bytes or sandboxes.DEFAULT_MEMORY_BYTES
    return resources


def capabilities(request: pb.CreateSandboxRequest) -> list[str]:
    """Return the capabilities that a worker needs to enforce this request's spec."""
    spec = request.spec
    needs = {
        protocol.INIT: bool(
            spec.no_command or spec.on_restore or (request.snapshot_id and spec.env)
        ),
        protocol.EGRESS: spec.network or spec.ports or spec.HasField("egress"),
        protocol.HANDOVERS: bool(request.lifecycle.ListFields()),
        # Release 0.1 registers no capabilities, and mounts for both of its classes.
        protocol.MOUNTS: bool(spec.mounts) and spec.sandbox_class == "microvm",
        protocol.PROCESS_LIMITS: bool(spec.max_processes),
        protocol.TEMPLATES: bool(request.template_id),
        protocol.REBOOTS: request.lifecycle.allow_reboot,
        protocol.SHARED_MOUNTS: any(mount.shared for mount in spec.mounts),
    }
    return [capability for capability, is_needed in needs.items() if is_needed]


def digest(request: pb.CreateSandboxRequest) -> bytes:
    """Hash the request to recognise retries. Only the worker compares env, which may be secret."""
    redacted = copy(request)
    redacted.request_id = ""
    for name in redacted.spec.env:
        redacted.spec.env[name] = ""
    return hashlib.sha256(redacted.SerializeToString(deterministic=True)).digest()[:16]


def _settings_faults(request: pb.CreateSandboxRequest | pb.UpdateSandboxRequest) -> Iterator[Fault]:
    if _text_bytes([*request.metadata, *request.metadata.values()]) > MAX_METADATA_BYTES:
        yield "metadata", "takes more than 8 KiB, with keys and values together"
    if isinstance(request, pb.UpdateSandboxRequest) and request.lifecycle_fields:
        return  # The sandbox may have a timeout already.
    lifecycle = request.lifecycle
    if lifecycle.on_timeout == pb.TIMEOUT_ACTION_SUSPEND and not lifecycle.HasField("timeout"):
        yield "lifecycle.timeout", "is required with on_timeout"


def _restore_faults(spec: pb.SandboxSpec, origin: str) -> Iterator[Fault]:
    yield from env_faults("spec.env", spec.env)
    if _text_bytes(spec.env.values()) > MAX_TEXT_BYTES:
        yield "spec.env", "takes more than 1 MiB"
    rule = f"comes from the {origin}; a restore sets only CPU, memory, egress, env and on_restore"
    for prefix, message in (("spec", spec), ("spec.resources", spec.resources)):
        for descriptor, _ in message.ListFields():
            if descriptor.name not in _RESTORE_FIELDS:
                yield f"{prefix}.{descriptor.name}", rule


def _spec_faults(spec: pb.SandboxSpec) -> Iterator[Fault]:
    if bool(spec.image) == bool(spec.rootfs):
        yield "spec", "give either image or rootfs"
    if spec.rootfs and not (spec.command or spec.no_command):
        yield "spec.command", "is required with rootfs, unless no_command is set"
    if spec.command and spec.no_command:
        yield "spec.command", "must be empty if no_command is set"
    yield from command_faults("spec.command", spec.command, spec.env.values())
    yield from env_faults("spec.env", spec.env)
    for field in ("rootfs", "working_dir"):
        if path := getattr(spec, field):
            yield from _path_faults(f"spec.{field}", path)
    yield from _mount_faults(spec.mounts)
    resources = spec.resources
    if (resources.gpu_type or resources.gpu_virtualized) and not resources.gpu_count:
        yield "spec.resources.gpu_count", "is required with gpu_type or gpu_virtualized"
    if resources.gpu_virtualized and not resources.gpu_type.strip():
        yield "spec.resources.gpu_type", "is required with gpu_virtualized"


def _egress_faults(path: str, egress: pb.Egress) -> Iterator[Fault]:
    for field in ("allow", "deny"):
        for index, text in enumerate(getattr(egress, field)):
            if problem := _range_problem(text):
                yield f"{path}.{field}[{index}]", f"{quote(text)} {problem}"


def _range_problem(text: str) -> str:
    try:
        network = IPv4Network(text, strict=False)
    except ValueError:
        return "must be an IPv4 range, such as 10.1.0.0/16; names and IPv6 are not supported"
    if str(network) not in (text, f"{text}/32"):
        return f"must be a range's first address and its prefix length, as in {network}"
    return ""


def _mount_faults(mounts: Sequence[pb.Mount]) -> Iterator[Fault]:
    taken = {PurePosixPath("/")}
    for index, mount in enumerate(mounts):
        yield from _path_faults(f"spec.mounts[{index}].source", mount.source)
        yield from _path_faults(field := f"spec.mounts[{index}].target", mount.target)
        target = PurePosixPath("/", mount.target.lstrip("/"))
        if target in taken or target.parts[1] in ("proc", "sys", "dev"):
            yield field, "is taken: by the root, /proc, /sys, /dev or another mount"
        taken.add(target)


def _path_faults(field: str, path: str) -> Iterator[Fault]:
    if not path.startswith("/") or ".." in path.split("/") or not path.isprintable():
        yield field, 'must be an absolute path without ".." or control characters'


def _text_bytes(texts: Iterable[str]) -> int:
    return sum(len(text.encode()) for text in texts)


def string_faults(field: str, text: str) -> Iterator[Fault]:
    if "\0" in text:
        yield field, "must not contain a NUL"
    if len(text.encode()) > MAX_STRING_BYTES:
        yield field, f"must be at most {MAX_STRING_BYTES:,} bytes"
