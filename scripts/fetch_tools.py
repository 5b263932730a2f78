"""Fetch the programs that Rewarm runs and is tested with, into .tools where possible."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import cyclopts
import rattler

TOOLS = Path(__file__).resolve().parent.parent / ".tools"

# Maps each program's name in .tools/bin to its package and its path in that package.
CONDA_FORGE = {
    "grpcurl": ("grpcurl=1.9.3", "bin/grpcurl"),
    "redis-server": ("redis-server=8.8.0", "bin/redis-server"),
    "redis-cli": ("redis-server=8.8.0", "bin/redis-cli"),
    "redis-server-7.0": ("redis-server=7.0", "bin/redis-server"),
    "valkey-server": ("valkey-server=9.1.0", "bin/valkey-server"),
    "etcd": ("etcd=3.4.16", "bin/etcd"),
    "kube-apiserver": ("kubernetes-server=1.34.3", "bin/kube-apiserver"),
    "python-3.11": ("python=3.11", "bin/python3.11"),
    "python-3.13": ("python=3.13", "bin/python3.13"),
    "weed": ("seaweedfs=4.18", "bin/weed"),
}
# Maps each program to its suite, package and path. They are static enough to run on any Debian.
DEBIAN = {
    "runsc": ("trixie", "runsc", "usr/bin/runsc"),
    "runsc-20240729": ("trixie", "runsc", "usr/bin/runsc"),
    "runsc-20221219": ("bookworm", "runsc", "usr/bin/runsc"),
    "busybox-static": ("bookworm", "busybox-static", "bin/busybox"),
    "docker-registry": ("bookworm", "docker-registry", "usr/bin/docker-registry"),
    "catatonit": ("bookworm", "catatonit", "usr/bin/catatonit"),
    "promtool": ("bookworm", "prometheus", "usr/bin/promtool"),
}
# Maps each name to a Python that has this package, in a venv of its own.
PYPI = {"python-e2b": "e2b==2.68.0"}
# These need libraries and files under /etc, so apt installs them, which requires root.
SYSTEM = {
    "skopeo": "skopeo",
    "umoci": "umoci",
    "podman": "podman",
    "runc": "runc",
    "nft": "nftables",
    "ip": "iproute2",
    "chromium": "chromium",
    "mmdebstrap": "mmdebstrap",
    "mke2fs": "e2fsprogs",
    "qemu-system-x86_64": "qemu-system-x86",
    "wrk": "wrk",
    "ssh": "openssh-client",
}
# Maps each name to a description. Each is unpacked by a function of its own.
SPECIAL = {"vmlinuz": "a Linux kernel for x86-64", "qemu-10": "qemu-system-x86_64 10"}
_QEMU_SCRIPT = """#!/bin/sh
usr=$(dirname "$(realpath "$0")")/usr
lib=$usr/lib/x86_64-linux-gnu
QEMU_MODULE_DIR=$lib/qemu exec "$lib/ld-linux-x86-64.so.2" --library-path "$lib" \\
    "$usr/bin/qemu-system-x86_64" -L "$usr/share/qemu" -L "$usr/share/seabios" "$@"
"""
_CODENAMES = ("bullseye", "bookworm", "trixie", "forky", "sid", "stable", "testing")


def _run(*command: object, cwd: Path | None = None) -> str:
    args = [str(arg) for arg in command]
    return subprocess.run(args, cwd=cwd, capture_output=True, text=True, check=True).stdout


async def fetch_from_conda_forge(name: str) -> Path:
    package, path = CONDA_FORGE[name]
    platform = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], [package], virtual_packages=platform)
    await rattler.install(packages, TOOLS / name, show_progress=False)
    return TOOLS / name / path


def find_debian_mirror() -> str | None:
    """Return the Debian mirror that this machine's apt uses, if it has one."""
    targets = _run(
        "apt-get", "indextargets", "--no-release-info", "--format=$(RELEASE) $(REPO_URI)"
    )
    for release, _, mirror in (line.partition(" ") for line in targets.splitlines()):
        if release in _CODENAMES and "/debian" in mirror:
            return mirror
    return None


@cache
def _prepare_apt(suite: str, scratch: Path) -> list[str]:
    """Return an apt-get command with private, updated package lists for a Debian suite.

    The lists come from this machine's Debian mirror, or else from its configured sources.
    """
    for folder in ("lists/partial", "archives/partial", "parts"):
        (scratch / folder).mkdir(parents=True)
    options = [f"Dir::State::lists={scratch}/lists", f"Dir::Cache={scratch}"]
    options += [f"Dir::State::status={os.devnull}"]
    if mirror := find_debian_mirror():
        (scratch / "sources.list").write_text(f"deb {mirror} {suite} main\n")
        options += [
            f"Dir::Etc::sourcelist={scratch}/sources.list",
            f"Dir::Etc::sourceparts={scratch}/parts",
        ]
    apt = ["apt-get", "-qq", *(word for option in options for word in ("-o", option))]
    # One broken third-party source fails the update, yet the download can still work.
    subprocess.run([*apt, "update"], capture_output=True, check=False)
    return apt


def fetch_from_debian(name: str, scratch: Path) -> Path:
    suite, package, path = DEBIAN[name]
    if not (unpacked := TOOLS / f"{package}-{suite}").exists():
        _run(*_prepare_apt(suite, scratch / suite), "download", package, cwd=scratch / suite)
        _run("dpkg-deb", "-x", next((scratch / suite).glob(f"{package}_*.deb")), unpacked)
    return unpacked / path


def fetch_kernel(scratch: Path) -> Path:
    """Unpack Debian 12's cloud kernel and its modules."""
    apt, folder = _prepare_apt("bookworm", scratch / "bookworm"), scratch / "bookworm"
    plan = _run(*apt, "install", "--print-uris", "linux-image-cloud-amd64")
    package = re.findall(r" (linux-image-\d[^_ ]*)_", plan)[0]
    _run(*apt, "download", package, cwd=folder)
    _run("dpkg-deb", "-x", next(folder.glob(f"{package}_*.deb")), TOOLS / "kernel")
    kernel = TOOLS / "kernel/boot" / package.replace("linux-image", "vmlinuz")
    kernel.chmod(0o755)  # Like every tool, it is looked for on PATH.
    return kernel


def fetch_newer_qemu(scratch: Path) -> Path:
    """Unpack Debian 13's QEMU with all its libraries, so that it runs on any Debian."""
    apt, root = _prepare_apt("trixie", scratch / "trixie"), TOOLS / "qemu-trixie"
    _run(*apt, "install", "--download-only", "--no-install-recommends", "qemu-system-x86")
    for package in (scratch / "trixie/archives").glob("*.deb"):
        _run("dpkg-deb", "-x", package, root)
    (script := root / "run").write_text(_QEMU_SCRIPT)
    script.chmod(0o755)
    return script


def fetch_from_pypi(name: str) -> Path:
    _run(sys.executable, "-m", "venv", "--clear", TOOLS / name)
    _run(TOOLS / name / "bin/pip", "install", PYPI[name])
    # Through a link from another folder, Python would not find its venv.
    script = TOOLS / name / "run"
    script.write_text('#!/bin/sh\nexec "$(dirname "$(realpath "$0")")/bin/python" "$@"\n')
    script.chmod(0o755)
    return script


def install_system_packages(names: list[str]) -> None:
    packages = [SYSTEM[name] for name in names]
    command = ["apt-get", "install", "--yes", "--no-install-recommends", *packages]
    if os.geteuid() or not shutil.which("apt-get"):
        print(f"For {', '.join(names)}, run as root: {' '.join(command)}", file=sys.stderr)
        return
    print(f"Installing {', '.join(packages)}", flush=True)
    env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    for step in (["apt-get", "update"], command):
        subprocess.run(step, env=env, stdout=subprocess.DEVNULL, check=False)


def make_rootfs(busybox: Path) -> None:
    """Build a busybox root file system, so that trying a sandbox needs no registry."""
    (programs := TOOLS / "rootfs/bin").mkdir(parents=True, exist_ok=True)
    shutil.copy(busybox, programs / "busybox")
    for name in _run(busybox, "--list").split():
        if not (programs / name).exists():
            (programs / name).symlink_to("busybox")


def fetch(name: str, scratch: Path) -> None:
    print(f"Fetching {name} into .tools", flush=True)
    if name in CONDA_FORGE:
        program = asyncio.run(fetch_from_conda_forge(name))
    elif name in SPECIAL:
        program = fetch_kernel(scratch) if name == "vmlinuz" else fetch_newer_qemu(scratch)
    else:
        program = fetch_from_pypi(name) if name in PYPI else fetch_from_debian(name, scratch)
    if name == "busybox-static":
        make_rootfs(program)
    link = TOOLS / "bin" / name
    link.unlink(missing_ok=True)
    link.symlink_to(Path("..") / program.relative_to(TOOLS))


def describe_source(name: str) -> str:
    if name in CONDA_FORGE:
        return f"conda-forge's {CONDA_FORGE[name][0]}"
    if name in SPECIAL:
        return SPECIAL[name]
    return f"a Python with {PYPI[name]}" if name in PYPI else "Debian {}'s {}".format(*DEBIAN[name])


def main(*names: str) -> None:
    """Fetch the missing programs. A failure is only a warning: whatever needs one reports it."""
    (TOOLS / "bin").mkdir(parents=True, exist_ok=True)
    supported = [name for name in names if name in CONDA_FORGE or sys.platform == "linux"]
    missing = [
        name for name in supported if not (shutil.which(name) or (TOOLS / "bin" / name).exists())
    ]
    if to_install := [name for name in missing if name in SYSTEM]:
        install_system_packages(to_install)
    with tempfile.TemporaryDirectory() as scratch:
        for name in (name for name in missing if name not in SYSTEM):
            try:
                fetch(name, Path(scratch))
            except Exception as error:  # rattler's errors share no base class
                source = describe_source(name)
                print(f"Could not fetch {name} ({error}). Put {source} on PATH.", file=sys.stderr)


if __name__ == "__main__":
    cyclopts.run(main)
