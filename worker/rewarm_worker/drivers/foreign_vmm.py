"""The runtime of a VMM that the operator drives, and that a worker only registers."""

from rewarm import compat
from rewarm import v1 as pb
from rewarm.errors import SetupError
from rewarm_worker.settings import Settings
from rewarm_worker.system.host import Host, file_digest


def probe_runtime(settings: Settings, host: Host) -> pb.SandboxRuntime:
    parts = {"vmm": settings.vmm, "kernel": settings.kernel, "rootfs": settings.rootfs}
    paths = {part: path for part, path in parts.items() if path}
    if missing := [f"--{part}" for part in parts if part not in paths]:
        raise SetupError(f"--vmm needs {', '.join(missing)}")
    attributes = {
        compat.ARCHITECTURE: host.architecture,
        compat.CPU_FEATURES: ",".join(sorted(host.cpu.features)),
        "cpu_vendor": host.cpu.vendor,
        "cpu_model": host.cpu.model,
        "host_kernel": host.kernel,
        **{f"{part}_digest": file_digest(path, f"the {part}") for part, path in paths.items()},
    }
    return compat.build("microvm", "v2", attributes, name=paths["vmm"].name[:253])
