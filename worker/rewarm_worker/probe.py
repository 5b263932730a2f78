"""From settings and the host to a registration. It never claims a runtime that the host lacks."""

import shutil

from rewarm import files, labels, units
from rewarm import v1 as pb
from rewarm.errors import SetupError
from rewarm.machine import host_id
from rewarm_worker import host, runsc, runtimes
from rewarm_worker.host import Host
from rewarm_worker.settings import Settings


def registration(settings: Settings) -> pb.RegisterWorkerRequest:
    attributes = units.parse_pairs("--attribute", settings.attribute)
    own_labels = units.parse_pairs("--label", settings.label)
    if not 0 <= settings.max_sandboxes < 2**31:
        raise SetupError("--max-sandboxes must be 0, for no limit, or a positive number")
    machine = host.probe()
    offered = _runtimes(settings, machine)
    for runtime in offered:
        runtimes.add_attributes(runtime, attributes)
    data_dir = files.make_data_dir(settings.data_dir or files.state_dir() / "worker")
    return pb.RegisterWorkerRequest(
        worker_id=host_id() if settings.worker_id is None else settings.worker_id,
        machine_id=settings.machine_id or host_id(),
        instance_id=host.instance_id(data_dir),
        pool=settings.pool,
        sandbox_class=settings.sandbox_class,
        default_runtime=offered[0],
        restorable_runtimes=offered[1:],
        labels={labels.CPU_MODEL: machine.cpu.name} | own_labels,
        capacity=pb.Capacity(
            cpu_millis=machine.cpu_millis,
            memory_bytes=machine.memory_bytes,
            max_sandboxes=settings.max_sandboxes,
        ),
    )


def _runtimes(settings: Settings, machine: Host) -> list[pb.SandboxRuntime]:
    """The default, then the restorable ones."""
    if settings.sandbox_class == "gvisor":
        paths = (settings.runsc, *settings.restorable_runsc)
        return [runtimes.gvisor(machine, runsc.probe(path)) for path in paths]
    if settings.restorable_runsc:
        raise SetupError(
            f"--restorable-runsc is for the class gvisor, not {settings.sandbox_class}"
        )
    if settings.sandbox_class == "microvm":
        return [_microvm(settings, machine)]
    for engine in ("podman", "docker"):
        if shutil.which(engine):
            return [runtimes.container(machine, engine)]
    raise SetupError("the class container needs podman or docker on PATH")


def _microvm(settings: Settings, machine: Host) -> pb.SandboxRuntime:
    parts = {"vmm": settings.vmm, "kernel": settings.kernel, "rootfs": settings.rootfs}
    given = {part: path for part, path in parts.items() if path}
    if missing := [f"--{part}" for part in parts if part not in given]:
        raise SetupError(f"the class microvm needs {', '.join(missing)}")
    digests = {part: host.file_digest(path, f"the {part}") for part, path in given.items()}
    return runtimes.microvm(machine, given["vmm"].name, digests)
