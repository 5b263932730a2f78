"""The flags that describe a sandbox."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from rewarm._app.flags import Bytes, Count, CpuMillis, Pairs, Ports, SandboxClass, Seconds, Words
from rewarm._setup_errors import UsageError
from rewarm._values import units
from rewarm._values.text import parse_enum, quote
from rewarm.cli import inputs
from rewarm.cli.env import parse_env, parse_variables
from rewarm.cli.lazy import pb
from rewarm.cli.selectors import SelectorFlags


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SpecFlags:
    image: str = ""
    """An OCI image, such as python:3.13."""
    rootfs: Path | None = None
    """A root folder to use instead of an image. It must be under the worker's --allow-path."""
    sandbox_class: SandboxClass | None = None
    """How the sandbox is isolated. Only a worker of this class can run it. Default: gvisor."""
    no_command: bool = False
    """Run no command, not even the image's own, and stay up until stopped."""
    mount: tuple[str, ...] = ()
    """Mount a worker's path: SOURCE:TARGET. Add :ro, or :shared for several writers. Repeatable."""
    workdir: Annotated[str, Parameter(alias="-w")] = ""
    """The command's working directory."""
    shm_size: Bytes = 0
    """The size of /dev/shm. Default: 64Mi."""
    max_processes: Count = 0
    """The maximum number of processes and threads. Default: 2048."""
    network: bool = False
    """Give the sandbox access to the public internet."""
    port: Ports = ()
    """Publish this TCP port. This works without --network. Repeatable."""
    gpus: Count = 0
    """The number of GPUs."""
    gpu_type: str = ""
    """The GPU model, such as l40s."""
    virtual_gpus: bool = False
    """Use Thunder's virtual GPUs instead of the worker's own."""

    def spec(self, command: Sequence[str]) -> pb.SandboxSpec:
        return pb.SandboxSpec(
            image=self.image,
            rootfs=os.path.abspath(self.rootfs) if self.rootfs else "",  # noqa: PTH100
            command=command,
            sandbox_class=self.sandbox_class or "gvisor",
            no_command=self.no_command,
            resources=pb.Resources(
                gpu_count=self.gpus, gpu_type=self.gpu_type, gpu_virtualized=self.virtual_gpus
            ),
            mounts=map(_parse_mount, self.mount),
            shm_size_bytes=self.shm_size,
            max_processes=self.max_processes,
            working_dir=self.workdir,
            network=self.network,
            ports=dict.fromkeys(self.port),
        )


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class EnvFlags:
    env: Annotated[tuple[str, ...], Parameter(alias="-e")] = ()
    """Set NAME=VALUE. For a secret, give only NAME to pass on your own variable. Repeatable."""
    env_file: inputs.InputFiles = ()
    """A file of NAME=VALUE lines, or - for standard input. Repeatable."""
    on_restore: str = ""
    """A shell command to run in the sandbox after each restore."""

    def apply_to(self, request: pb.CreateSandboxRequest) -> None:
        env: dict[str, str] = {}
        for path in self.env_file:
            env |= parse_env(*inputs.read(path, "the env file"))
        if env := env | parse_variables(self.env):
            request.spec.env.update(env)
        if self.on_restore:
            request.spec.on_restore[:] = "sh", "-c", self.on_restore


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class LaunchFlags(EnvFlags):
    metadata: Pairs = ()
    """A pair by which `rewarm sandbox list` can find the sandbox. Repeatable."""

    def apply_to(self, request: pb.CreateSandboxRequest) -> None:
        super().apply_to(request)
        request.metadata.update(units.parse_pairs("--metadata", self.metadata))


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ResourceFlags:
    cpu: CpuMillis = 0
    """The sandbox's CPUs, such as 2, 0.5 or 500m. Default: 0.5."""
    memory: Bytes = 0
    """The sandbox's memory, such as 512Mi or 2G. Default: 512Mi."""

    def apply_to(self, request: pb.CreateSandboxRequest) -> None:
        if self.cpu:
            request.spec.resources.cpu_millis = self.cpu
        if self.memory:
            request.spec.resources.memory_bytes = self.memory


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class EgressFlags:
    allow_egress: Words = ()
    """Allow connections to this IPv4 range, such as 10.1.0.0/16. Repeatable."""
    deny_egress: Words = ()
    """Deny connections to this IPv4 range. The longest matching prefix wins. Repeatable."""

    def apply_to(self, request: pb.CreateSandboxRequest) -> None:
        if self.allow_egress or self.deny_egress:
            request.spec.egress.CopyFrom(pb.Egress(allow=self.allow_egress, deny=self.deny_egress))


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class LifecycleFlags:
    timeout: Seconds | None = None
    """Stop or suspend the sandbox this long from now. Default: never."""
    on_timeout: Literal["stop", "suspend"] | None = None
    """What happens at the timeout. Default: stop."""
    idle_timeout: Seconds | None = None
    """Suspend the sandbox once it has been idle for this long. Default: never."""
    allow_reboot: bool = False
    """If its runtime is retired, reboot it on another. It keeps its files, but not its memory."""

    def to_lifecycle(self) -> pb.Lifecycle:
        return pb.Lifecycle(
            timeout=inputs.duration(self.timeout),
            on_timeout=parse_enum(pb.TimeoutAction, self.on_timeout),
            idle_timeout=inputs.duration(self.idle_timeout),
            allow_reboot=self.allow_reboot,
        )

    def apply_to(self, request: pb.CreateSandboxRequest) -> None:
        if self.on_timeout and self.timeout is None:
            raise UsageError("--on-timeout needs a --timeout")
        if self != LifecycleFlags():
            request.lifecycle.CopyFrom(self.to_lifecycle())


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class PlacementFlags(SelectorFlags):
    worker: str = ""
    """Use only this worker."""

    def apply_to(self, request: pb.CreateSandboxRequest) -> None:
        self.apply_selectors(request)
        request.worker_id = self.worker


def _parse_mount(text: str) -> pb.Mount:
    source, _, rest = text.partition(":")
    target, has_mode, mode = rest.partition(":")
    mode = mode.strip().lower() if has_mode else "rw"
    if source and target and mode in ("ro", "rw", "shared"):
        source = os.path.abspath(os.path.expanduser(source))  # noqa: PTH100, PTH111
        return pb.Mount(
            source=source, target=target, read_only=mode == "ro", shared=mode == "shared"
        )
    raise UsageError(f"--mount takes SOURCE:TARGET[:ro|:rw|:shared], not {quote(text)}")
