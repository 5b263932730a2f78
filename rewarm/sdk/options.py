"""The keywords that several of the SDK's methods take, and the requests that they become."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, TypedDict

from rewarm import v1 as pb
from rewarm._values import units
from rewarm._values.messages import build
from rewarm.client.clients import AsyncClient, Client
from rewarm.sdk.arguments import AnyPath, to_command, to_duration, to_path, to_strings
from rewarm.sdk.references import SandboxRef

SandboxClass = Literal["gvisor", "microvm", "container"]

_TIMEOUT_ACTIONS = {
    None: pb.TIMEOUT_ACTION_UNSPECIFIED,
    "stop": pb.TIMEOUT_ACTION_STOP,
    "suspend": pb.TIMEOUT_ACTION_SUSPEND,
}


class LifecycleOptions(TypedDict, total=False):
    timeout: float | None
    """The seconds from now until the sandbox is stopped, or suspended. Default: no limit."""
    on_timeout: Literal["stop", "suspend"]
    """What happens at the timeout. Default: stop. A resume restarts a timeout that suspends."""
    idle_timeout: float | None
    """The seconds that the sandbox may be idle before it is suspended. Default: no limit."""
    allow_reboot: bool
    """Whether it may start again with only its files, once its runtime is retired. Default: no."""


class UpdateOptions(LifecycleOptions, total=False):
    metadata: Mapping[str, str] | None
    """Replaces all of the metadata."""
    egress: pb.Egress | None
    """Replaces both lists of egress rules."""


class SpecOptions(TypedDict, total=False):
    env: Mapping[str, str]
    """Variables to add, each treated as a secret. After a restore, only new processes get them."""
    cpu: float | str
    """The CPUs: 2, 0.5 or "500m". Default: 0.5, or the snapshot's."""
    memory: int | str
    """The memory, in bytes or as "2Gi". Default: 512Mi, or the snapshot's."""
    gpus: int
    """The number of GPUs. A restore keeps those of its snapshot, and takes no GPU keywords."""
    gpu_type: str
    """The GPU model, such as "l40s"."""
    virtual_gpus: bool
    """Use Thunder's virtual GPUs."""
    pool: str
    """Use only this pool's workers."""
    spec: pb.SandboxSpec
    """Any other part of the spec, such as mounts or egress. The keywords are added to it."""
    client: Client | AsyncClient | None
    """A Client for Sandbox, or an AsyncClient for AsyncSandbox. Default: the CLI's connection."""


class LaunchOptions(SpecOptions, LifecycleOptions, total=False):
    sandbox_id: str
    """The sandbox's id. Default: a new one."""
    metadata: Mapping[str, str]
    """Keys and values by which `list` finds the sandbox. They must not be secrets."""
    labels: Mapping[str, str]
    """Use only workers that have these labels."""
    worker_id: str
    """Use only this worker."""
    exclude_worker_ids: Iterable[str]
    """Use none of these workers."""


class ProcessOptions(TypedDict, total=False):
    env: Mapping[str, str]
    """Variables to add to the sandbox's, each treated as a secret."""
    working_dir: AnyPath
    """The working directory. Default: the sandbox's."""
    user: str | int
    """USER or USER:GROUP, by name or number. Default: the image's user."""
    timeout: float | None
    """The seconds until the command is killed, with its children. Default: no limit."""


def to_launch_request(options: LaunchOptions, **fields: Any) -> pb.CreateSandboxRequest:
    """Build a request from the caller's keywords, and from `fields` of the request itself."""
    check_keywords(options, LaunchOptions)
    request = build(
        pb.CreateSandboxRequest,
        sandbox_id=options.get("sandbox_id", ""),
        spec=options.get("spec"),
        metadata=options.get("metadata"),
        lifecycle=_to_lifecycle(options),
        pool=options.get("pool", ""),
        labels=options.get("labels"),
        worker_id=options.get("worker_id", ""),
        exclude_worker_ids=to_strings("exclude_worker_ids", options.get("exclude_worker_ids", ())),
        **fields,
    )
    if env := options.get("env"):
        request.spec.MergeFrom(build(pb.SandboxSpec, env=env))
    if cpu := options.get("cpu"):
        text = cpu if isinstance(cpu, str) else f"{cpu:f}"
        request.spec.resources.cpu_millis = units.parse_cpu_millis(text)
    if memory := options.get("memory"):
        request.spec.resources.memory_bytes = units.parse_bytes(str(memory))
    gpus = build(
        pb.Resources,
        gpu_count=options.get("gpus", 0),
        gpu_type=options.get("gpu_type", ""),
        gpu_virtualized=options.get("virtual_gpus", False),
    )
    if gpus.ListFields():
        request.spec.resources.MergeFrom(gpus)
    return request


def fill_spec(
    spec: pb.SandboxSpec,
    command: Iterable[AnyPath],
    *,
    image: str,
    rootfs: AnyPath,
    sandbox_class: SandboxClass | None,
    working_dir: AnyPath,
    network: bool,
    ports: Iterable[int],
    on_restore: Iterable[AnyPath],
) -> None:
    """Add the arguments that describe a new sandbox, or a template's, to `spec`."""
    described = build(
        pb.SandboxSpec,
        image=image,
        rootfs=os.path.abspath(to_path("rootfs", rootfs)) if rootfs else "",  # noqa: PTH100
        sandbox_class=sandbox_class or "",
        command=to_command(command),
        working_dir=to_path("working_dir", working_dir or ""),
        network=network,
        ports=[*ports] if isinstance(ports, Iterator) else ports,
        on_restore=to_strings("on_restore", on_restore),
    )
    spec.MergeFrom(described)
    spec.no_command = not spec.command


def to_update_request(ref: SandboxRef, options: UpdateOptions) -> pb.UpdateSandboxRequest:
    check_keywords(options, UpdateOptions)
    fields = {name for name in options if name in LifecycleOptions.__annotations__}
    if options.get("timeout", 0) is None:
        fields.add("on_timeout")
    return build(
        pb.UpdateSandboxRequest,
        **ref,
        lifecycle=_to_lifecycle(options),
        lifecycle_fields=sorted(fields),
        metadata=options.get("metadata"),
        clear_metadata="metadata" in options and not options["metadata"],
        egress=(options["egress"] or pb.Egress()) if "egress" in options else None,
    )


def _to_lifecycle(options: LifecycleOptions) -> pb.Lifecycle | None:
    if (action := options.get("on_timeout")) not in _TIMEOUT_ACTIONS:
        raise ValueError(f'on_timeout must be "stop" or "suspend", not {action!r}')
    lifecycle = pb.Lifecycle(
        timeout=to_duration("timeout", options.get("timeout")),
        on_timeout=_TIMEOUT_ACTIONS[action],
        idle_timeout=to_duration("idle_timeout", options.get("idle_timeout")),
        allow_reboot=options.get("allow_reboot", False),
    )
    return lifecycle if lifecycle.ListFields() else None


def check_keywords(options: Mapping[str, object], known: type) -> None:
    """Raise for an unknown keyword, which `**options` would otherwise ignore."""
    if unknown := sorted(options.keys() - known.__annotations__.keys()):
        names = ", ".join(known.__annotations__)
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}; the options are {names}")
