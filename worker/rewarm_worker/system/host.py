"""What this machine is."""

import hashlib
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from rewarm._system.machine import boot_id
from rewarm.compat import parse_features
from rewarm.errors import SetupError
from rewarm_worker.system import host_limits

PROC = Path("/proc")


@dataclass(frozen=True)
class Cpu:
    vendor: str
    model: str
    """Exact enough to tell steppings apart."""
    name: str
    features: frozenset[str]


@dataclass(frozen=True)
class Host:
    architecture: str
    kernel: str
    cpu: Cpu
    cpu_millis: int
    memory_bytes: int


def probe_host() -> Host:
    if sys.platform != "linux":
        raise SetupError(f"sandboxes need Linux, and this is {platform.system()}")
    cpus = len(os.sched_getaffinity(0)) * 1000
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Host(
        architecture=platform.machine(),
        kernel=platform.release(),
        cpu=parse_cpuinfo((PROC / "cpuinfo").read_text()),
        cpu_millis=min(cpus, host_limits.cpu_millis_limit(PROC) or cpus),
        memory_bytes=min(memory, host_limits.memory_limit(PROC) or memory),
    )


def parse_cpuinfo(text: str) -> Cpu:
    """x86's fields, or else Arm's. A sandbox may run on any core, so a feature must be on all."""
    fields: dict[str, list[str]] = {}
    for line in text.splitlines():
        key, _, value = line.partition(":")
        fields.setdefault(key.strip(), []).append(value.strip())

    def first(*keys: str) -> str:
        return "/".join(fields[key][0] for key in keys if key in fields)

    per_core = fields.get("flags") or fields.get("Features")
    if not per_core:
        raise SetupError("/proc/cpuinfo lists no CPU features")
    model = first("cpu family", "model", "stepping") or first(
        "CPU part", "CPU variant", "CPU revision"
    )
    return Cpu(
        vendor=first("vendor_id") or first("CPU implementer"),
        model=model,
        name=first("model name") or model,
        features=frozenset.intersection(*map(parse_features, per_core)),
    )


def instance_id(data_dir: Path) -> str:
    """The same after a restart of the process; another after a reboot, and on a cloned machine."""
    # Two containers of one host share the boot id and may share the path, but not the folder.
    folder = data_dir.stat()
    identity = (boot_id(), str(data_dir), folder.st_dev, folder.st_ino)
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:20]


def file_digest(path: Path, what: str) -> str:
    try:
        if path.exists() and not path.is_file():
            raise SetupError(f"{what} {path} is not a regular file")
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise SetupError(f"cannot read {what} {path}: {error.strerror}") from None
