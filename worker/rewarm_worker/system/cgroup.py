"""A sandbox's cgroup, in version 1 or 2.

The worker creates the cgroup, and the sandbox only joins it. One that the runtime created would
be removed with the sandbox, and the only evidence of an OOM kill would be lost.
"""

import contextlib
import errno
import os
import secrets
from pathlib import Path

import tenacity

from rewarm import v1 as pb
from rewarm._system import commands
from rewarm.errors import Unavailable

ROOT = Path("/sys/fs/cgroup")
_PERIOD_MICROS = 100_000
_STOP_SECONDS = 60
# The kernel's PID_MAX_LIMIT.
_MAX_TASKS = 4 * 2**20


def is_version_2(root: Path = ROOT) -> bool:
    return (root / "cgroup.controllers").exists()


class Cgroup:
    def __init__(self, launch_id: str, root: Path = ROOT) -> None:
        self.name = f"rewarm-{launch_id}"
        self._root = root
        self._is_v2 = is_version_2(root)
        parents = [root] * 3 if self._is_v2 else [root / "cpu", root / "memory", root / "pids"]
        self._cpu, self._memory, self._pids = (parent / self.name for parent in parents)
        self._unlimited = self._memory.with_name(f"{self.name}-checkpoint")

    def create(self, resources: pb.Resources) -> None:
        quota = resources.cpu_millis * _PERIOD_MICROS // 1000
        if self._is_v2:
            (self._root / "cgroup.subtree_control").write_text("+cpu +memory")
        self._cpu.mkdir(exist_ok=True)
        self._memory.mkdir(exist_ok=True)
        if self._is_v2:
            (self._cpu / "cpu.max").write_text(f"{quota} {_PERIOD_MICROS}")
        else:
            (self._cpu / "cpu.cfs_period_us").write_text(str(_PERIOD_MICROS))
            (self._cpu / "cpu.cfs_quota_us").write_text(str(quota))
        self._limit_memory(resources.memory_bytes)

    def prepare_member_files(self) -> list[Path]:
        """Return the files to which a process writes in order to join the cgroup."""
        groups = {self._cpu, self._memory}
        if not self._is_v2 and (accounting := self._root / "cpuacct").is_dir():
            groups.add(group := accounting / self.name)
            group.mkdir(exist_ok=True)
        return [group / "cgroup.procs" for group in groups]

    def limit_tasks(self, limit: int) -> None:
        """Limit the sandbox's threads on the host, if the kernel has the pids controller."""
        with contextlib.suppress(FileNotFoundError):
            if self._is_v2:
                (self._root / "cgroup.subtree_control").write_text("+pids")
            self._pids.mkdir(exist_ok=True)
            (self._pids / "pids.max").write_text(str(min(limit, _MAX_TASKS)))

    def lift_memory_limit(self, pid: int) -> None:
        """Charge what this process allocates from now on to a cgroup that has no limit.

        A checkpoint's pages are charged to their writer, and on a tmpfs they cannot be reclaimed.
        Raising the sandbox's own limit would leave them in its account afterwards.
        """
        self._unlimited.mkdir(exist_ok=True)
        (self._unlimited / "cgroup.procs").write_text(str(pid))

    def restore_memory_limit(self) -> None:
        for pid in _members(self._unlimited):
            with contextlib.suppress(ProcessLookupError):
                (self._memory / "cgroup.procs").write_text(str(pid))
        # If the cgroup is still busy, it is removed with the sandbox.
        with contextlib.suppress(OSError):
            self._unlimited.rmdir()

    def resize_memory(self, size: int) -> None:
        """Change the limit, unless the sandbox uses more than that, and so could be killed."""
        with contextlib.suppress(OSError):
            if self.memory_in_use <= size:
                self._limit_memory(size)

    def _limit_memory(self, size: int) -> None:
        """Limit memory and disable swap, which would turn the limit into a slowdown."""
        if self._is_v2:
            limit, swap = "memory.max", "memory.swap.max"
        else:
            limit, swap = "memory.limit_in_bytes", "memory.swappiness"
        (self._memory / limit).write_text(str(size))
        if (self._memory / swap).exists():
            (self._memory / swap).write_text("0")

    @property
    def memory_in_use(self) -> int:
        name = "memory.current" if self._is_v2 else "memory.usage_in_bytes"
        return int((self._memory / name).read_text())

    @property
    def cpu_seconds(self) -> float | None:
        with contextlib.suppress(OSError):
            if self._is_v2:
                counts = dict(map(str.split, (self._cpu / "cpu.stat").read_text().splitlines()))
                return int(counts["usage_usec"]) / 1e6
            return int((self._root / "cpuacct" / self.name / "cpuacct.usage").read_text()) / 1e9
        return None

    @property
    def was_oom_killed(self) -> bool:
        name = "memory.events" if self._is_v2 else "memory.oom_control"
        return _has_oom_kills(self._memory / name)

    def pids(self) -> list[int]:
        return _members(self._memory) + _members(self._unlimited)

    @tenacity.retry(
        # A cgroup stays busy for a moment after its last process exits.
        retry=tenacity.retry_if_exception(lambda error: getattr(error, "errno", 0) == errno.EBUSY),
        wait=tenacity.wait_fixed(0.02),
        stop=tenacity.stop_after_delay(5),
        reraise=True,
    )
    async def remove(self) -> None:
        self.remove_now()

    def remove_now(self) -> None:
        """Remove the cgroup. Under version 1, a killed runtime leaves it in other controllers."""
        groups = [self._memory] if self._is_v2 else self._root.glob(f"*/{self.name}")
        for folder in (self._unlimited, *groups):
            with contextlib.suppress(FileNotFoundError):
                folder.rmdir()


class SystemdSlice:
    """The parent of one container, where its engine leaves cgroups to systemd.

    systemd removes a container's own cgroup once it is empty, often before the engine has seen an
    OOM kill there. A slice counts its children's kills too, and stays until it is stopped.
    """

    def __init__(self, launch_id: str, root: Path = ROOT) -> None:
        self.name = f"rewarm-{launch_id}.slice"
        # systemd nests slices by the dashes in their names.
        self._folder = root / "rewarm.slice" / self.name

    @staticmethod
    def is_usable() -> bool:
        """Return whether this process can stop slices, and the host has cgroups version 2."""
        return not os.geteuid() and Path("/run/systemd/system").exists() and is_version_2()

    @property
    def was_oom_killed(self) -> bool:
        return _has_oom_kills(self._folder / "memory.events")

    async def remove(self) -> None:
        if self._folder.exists():
            outcome = await commands.run(["systemctl", "stop", self.name], _STOP_SECONDS)
            if problem := outcome.describe_error(f"systemctl stop {self.name}"):
                raise Unavailable("ENGINE_UNAVAILABLE", problem)


def _has_oom_kills(events: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        counts = dict(line.split() for line in events.read_text().splitlines())
        return counts.get("oom_kill", "0") != "0"
    return False


def _members(group: Path) -> list[int]:
    with contextlib.suppress(FileNotFoundError):
        return [int(pid) for pid in (group / "cgroup.procs").read_text().split()]
    return []


def why_unusable() -> str:
    """Return why the worker cannot create cgroups, or "" if it can."""
    probe = Cgroup(f"trial-{secrets.token_hex(8)}")
    try:
        probe.create(pb.Resources(cpu_millis=1000, memory_bytes=2**30))
    except OSError as error:
        return f"the worker cannot make cgroups ({error.strerror}); run it as root"
    finally:
        with contextlib.suppress(OSError):
            probe.remove_now()
    return ""
