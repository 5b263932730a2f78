"""The CPU and memory limits of this process's cgroups, in version 1 or 2."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_millis_limit(proc: Path) -> int | None:
    quotas = []
    for folder in _folders(proc, "cpu"):
        old_style = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        match _words(folder / "cpu.max") or old_style:
            case [quota, period] if quota.isdigit():
                quotas.append(int(quota) * 1000 // int(period))
    return min(quotas, default=None)


def memory_limit(proc: Path) -> int | None:
    files = ("memory.max", "memory.limit_in_bytes")
    words = (_words(folder / name) for folder in _folders(proc, "memory") for name in files)
    return min((int(each[0]) for each in words if each and each[0].isdigit()), default=None)


def _folders(proc: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, since each one's limit applies."""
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
