"""Probes this host: its CPU, its memory, and the cgroup limits of this process."""

import hashlib
import os
import platform
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rewarm._system.machine import boot_id
from rewarm.compat import parse_features
from rewarm.errors import SetupError

PROC = Path("/proc")


@dataclass(frozen=True)
class Cpu:
    vendor: str
    model: str
    """An identifier that is exact enough to distinguish steppings."""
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
        cpu_millis=min(cpus, cpu_millis_limit(PROC) or cpus),
        memory_bytes=min(memory, memory_limit(PROC) or memory),
    )


def parse_cpuinfo(text: str) -> Cpu:
    """Parse x86 or Arm cpuinfo. A feature counts only if every core has it."""
    fields: dict[str, list[str]] = {}
    for line in text.splitlines():
        key, _, value = line.partition(":")
        fields.setdefault(key.strip(), []).append(value.strip())

    def first(*keys: str) -> str:
        return "/".join(fields[key][0] for key in keys if key in fields)

    per_core = fields.get("flags") or fields.get("Features")
    if not per_core:
        raise SetupError("/proc/cpuinfo lists no CPU features")
    model = first("cpu family", "model", "stepping")
    model = model or first("CPU part", "CPU variant", "CPU revision")
    return Cpu(
        vendor=first("vendor_id") or first("CPU implementer"),
        model=model,
        name=first("model name") or model,
        features=frozenset.intersection(*map(parse_features, per_core)),
    )


def instance_id(data_dir: Path) -> str:
    """Return an id that survives a process restart, but not a reboot or a cloned machine."""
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


def cpu_millis_limit(proc: Path) -> int | None:
    quotas = []
    for folder in _cgroup_folders(proc, "cpu"):
        old_style = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        match _words(folder / "cpu.max") or old_style:
            case [quota, period] if quota.isdigit():
                quotas.append(int(quota) * 1000 // int(period))
    return min(quotas, default=None)


def memory_limit(proc: Path) -> int | None:
    files = ("memory.max", "memory.limit_in_bytes")
    words = (_words(folder / name) for folder in _cgroup_folders(proc, "memory") for name in files)
    return min((int(each[0]) for each in words if each and each[0].isdigit()), default=None)


def _cgroup_folders(proc: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, since all their limits apply."""
    memberships = {}
    for line in _lines(proc / "self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            memberships["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(proc / "self/mountinfo"):
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        kind, options = filesystem[0], filesystem[-1].split(",")
        if kind in memberships and (kind == "cgroup2" or controller in options):
            # A container has only its own part of the tree mounted.
            root, own = mount[3], memberships[kind]
            inner = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount[4]) / each for each in (inner, *inner.parents))


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()
