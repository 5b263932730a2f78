"""Whether this host can run a gvisor worker. The checks change nothing."""

import asyncio
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rewarm._system import commands
from rewarm.cli.checks.finding import Finding

_CGROUPS = Path("/sys/fs/cgroup")
_TRIAL_SECONDS = 30
_INSTALL = "install gVisor (`apt-get install runsc`), or name the binary with --runsc"
_AS_ROOT = "run the worker, and this check, as root"
# For each thing that sandboxes may do without: the programs that it takes, and their packages.
_EXTRAS = {
    "images": {"skopeo": "skopeo", "umoci": "umoci"},
    "networks": {"ip": "iproute2", "nft": "nftables"},
}


def run(runsc: Path | None) -> Iterator[Finding]:
    if sys.platform != "linux":
        yield Finding("host", "failed", "a worker needs Linux", "use Linux, or say --no-worker")
        return
    if os.geteuid():
        yield Finding("user", "warning", "not root: sandboxes start, but never restore", _AS_ROOT)
    else:
        yield Finding("user", "ok", "root")
    yield asyncio.run(_runsc(runsc or Path("runsc")))
    yield cgroups(_CGROUPS)
    for check, packages in _EXTRAS.items():
        if missing := [name for name in packages if not shutil.which(name)]:
            detail = f"not on PATH: {', '.join(missing)}; so sandboxes can have no {check}"
            remedy = f"apt-get install {' '.join(packages[name] for name in missing)}"
            yield Finding(check, "warning", detail, remedy)
        else:
            yield Finding(check, "ok", f"{' and '.join(packages)} are on PATH")


async def _runsc(given: Path) -> Finding:
    if not (path := shutil.which(given.absolute() if given.exists() else given)):
        detail = f"{given} is not an executable, here or on PATH"
        return Finding("runsc", "failed", detail, f"{_INSTALL}; without a worker, say --no-worker")
    said = await commands.run([path, "--version"], _TRIAL_SECONDS)
    if not (version := re.search(r"runsc version (\S+)", said.stdout)):
        return Finding(
            "runsc", "failed", f"{path} does not answer --version as runsc does", _INSTALL
        )
    with tempfile.TemporaryDirectory() as root:
        flags = [f"--root={root}", "--network=none", "--ignore-cgroups"]
        flags += ["--rootless"] if os.geteuid() else []
        trial = await commands.run([path, *flags, "do", "/bin/true"], _TRIAL_SECONDS, cwd=Path("/"))
    if problem := trial.problem("a trial sandbox"):
        remedy = f"{_AS_ROOT}; in a container, it must be privileged"
        return Finding("runsc", "failed", problem, remedy)
    return Finding("runsc", "ok", f"{path}, version {version[1]}, ran a trial sandbox")


def cgroups(root: Path) -> Finding:
    wanted = ("cpu", "memory")
    if (listed := root / "cgroup.controllers").exists():
        version, folders, present = 2, [root], listed.read_text().split()
    else:
        version, folders = 1, [root / name for name in wanted]
        present = [folder.name for folder in folders if (folder / "cgroup.procs").exists()]
    if missing := [name for name in wanted if name not in present]:
        detail = f"{root} has no controller for {' or '.join(missing)}, so limits are not enforced"
        remedy = (
            "mount cgroups there, and boot without cgroup_disable (or with cgroup_enable=memory)"
        )
        return Finding("cgroups", "failed", detail, remedy)
    if not all(os.access(folder, os.W_OK) for folder in folders):
        detail = f"{root} cannot be written, so limits are not enforced"
        return Finding("cgroups", "failed", detail, f"{_AS_ROOT}, with {root} mounted read-write")
    return Finding("cgroups", "ok", f"version {version}, with cpu and memory")
