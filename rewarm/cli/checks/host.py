"""Whether this host can run a worker. The checks change nothing."""

import asyncio
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from rewarm._system import commands, microvms
from rewarm.cli.checks import Finding
from rewarm.errors import SetupError

_CGROUPS = Path("/sys/fs/cgroup")
_TIMEOUT = 30
_INSTALL = "install gVisor (`apt-get install runsc`), or name the binary with --runsc"
_AS_ROOT = "run the worker, and this check, as root"
# This maps each optional sandbox feature to the programs that it needs, and their packages.
_OPTIONAL_FEATURES = {
    "images": {"skopeo": "skopeo", "umoci": "umoci"},
    "networks": {"ip": "iproute2", "nft": "nftables"},
}


def run(runtime: Iterable[Finding]) -> Iterator[Finding]:
    """Check the host, with `runtime` for the checks of the worker's class."""
    if sys.platform != "linux":
        yield Finding("host", "failed", "a worker needs Linux", "use Linux, or pass --no-worker")
        return
    if os.geteuid():
        yield Finding("user", "warning", "not root: sandboxes start, but never restore", _AS_ROOT)
    else:
        yield Finding("user", "ok", "root")
    yield from runtime
    yield check_cgroups(_CGROUPS)
    for check, packages in _OPTIONAL_FEATURES.items():
        if missing := [name for name in packages if not shutil.which(name)]:
            detail = f"not on PATH: {', '.join(missing)}; so sandboxes can have no {check}"
            remedy = f"apt-get install {' '.join(packages[name] for name in missing)}"
            yield Finding(check, "warning", detail, remedy)
        else:
            yield Finding(check, "ok", f"{' and '.join(packages)} are on PATH")


def check_gvisor(runsc: Path | None) -> Iterator[Finding]:
    yield asyncio.run(_check_runsc(runsc or Path("runsc")))


def check_microvms(
    qemu: Path | None, kernel: Path | None, accelerator: microvms.Accelerator
) -> Iterator[Finding]:
    def check_host() -> str:
        microvms.check_host(accelerator)
        return f"this host can run them under {accelerator}"

    def check_qemu() -> str:
        path = microvms.find_qemu(qemu)
        return "{}, version {}.{}".format(path, *microvms.read_qemu_version(path))

    def check_kernel() -> str:
        return f"Linux {microvms.load_kernel(kernel).release}, with the modules that a guest needs"

    for name, check in (("microvms", check_host), ("qemu", check_qemu), ("kernel", check_kernel)):
        try:
            yield Finding(name, "ok", check())
        except SetupError as error:
            detail, _, remedy = str(error).partition("; ")
            yield Finding(name, "failed", detail, remedy)


async def _check_runsc(binary: Path) -> Finding:
    if not (path := shutil.which(binary.absolute() if binary.exists() else binary)):
        detail = f"{binary} is not an executable, here or on PATH"
        return Finding("runsc", "failed", detail, f"{_INSTALL}; without a worker, pass --no-worker")
    result = await commands.run([path, "--version"], _TIMEOUT)
    if not (version := re.search(r"runsc version (\S+)", result.stdout)):
        return Finding("runsc", "failed", f"{path} --version shows no runsc version", _INSTALL)
    with tempfile.TemporaryDirectory() as root:
        flags = [f"--root={root}", "--network=none", "--ignore-cgroups"]
        flags += ["--rootless"] if os.geteuid() else []
        result = await commands.run([path, *flags, "do", "/bin/true"], _TIMEOUT, cwd=Path("/"))
    if problem := result.describe_error("a test sandbox"):
        remedy = f"{_AS_ROOT}; in a container, it must be privileged"
        return Finding("runsc", "failed", problem, remedy)
    return Finding("runsc", "ok", f"{path}, version {version[1]}, ran a test sandbox")


def check_cgroups(root: Path) -> Finding:
    required = ("cpu", "memory")
    if (controllers := root / "cgroup.controllers").exists():
        version, folders, present = 2, [root], controllers.read_text().split()
    else:
        version, folders = 1, [root / name for name in required]
        present = [folder.name for folder in folders if (folder / "cgroup.procs").exists()]
    if missing := [name for name in required if name not in present]:
        detail = f"{root} has no controller for {' or '.join(missing)}, so limits are not enforced"
        remedy = "mount cgroups there, and boot without cgroup_disable or with cgroup_enable=memory"
        return Finding("cgroups", "failed", detail, remedy)
    if not all(os.access(folder, os.W_OK) for folder in folders):
        detail = f"{root} cannot be written, so limits are not enforced"
        return Finding("cgroups", "failed", detail, f"{_AS_ROOT}, with {root} mounted read-write")
    return Finding("cgroups", "ok", f"version {version}, with cpu and memory")
