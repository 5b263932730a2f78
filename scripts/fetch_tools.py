"""Fetch the programs that Rewarm runs and is tested with into .tools, without root."""

import asyncio
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Literal

import cyclopts
import rattler

TOOLS = Path(__file__).resolve().parent.parent / ".tools"
CONDA_FORGE = {"grpcurl": "grpcurl=1.9.3", "redis-server": "redis-server=8.8.0"}
BY_HAND = {
    "grpcurl": "`brew install grpcurl`, or conda-forge's grpcurl",
    "redis-server": "`apt-get install redis-server`, or `brew install redis`",
    "runsc": "`apt-get install runsc`, or a gVisor release",
}


async def from_conda_forge(name: str) -> Path:
    platform = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], [CONDA_FORGE[name]], virtual_packages=platform)
    await rattler.install(packages, TOOLS / name, show_progress=False)
    return TOOLS / name / "bin" / name


def from_debian(name: str) -> Path:
    """Unpack the package, using this machine's mirror but package lists of our own."""
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        (work / "lists/partial").mkdir(parents=True)
        apt = [
            "apt-get",
            "-qq",
            "-o",
            f"Dir::State::lists={work}/lists",
            "-o",
            f"Dir::Cache={work}",
        ]
        # One broken third-party source fails the update, yet the download can still work.
        subprocess.run([*apt, "update"], capture_output=True, check=False)
        subprocess.run([*apt, "download", name], cwd=work, capture_output=True, check=True)
        subprocess.run(["dpkg-deb", "-x", next(work.glob("*.deb")), TOOLS / name], check=True)
    return TOOLS / name / "usr/bin" / name


def main(*names: Literal["grpcurl", "redis-server", "runsc"]) -> None:
    """A program that cannot be had is no error here: whatever needs it says so."""
    (TOOLS / "bin").mkdir(parents=True, exist_ok=True)
    for name in names:
        link = TOOLS / "bin" / name
        if link.exists() or shutil.which(name) or (name == "runsc" and sys.platform != "linux"):
            continue
        print(f"Fetching {name} into .tools", flush=True)
        try:
            found = (
                asyncio.run(from_conda_forge(name)) if name in CONDA_FORGE else from_debian(name)
            )
        except Exception as error:  # rattler's errors share no base class
            print(
                f"Could not fetch {name} ({error}). Install it: {BY_HAND[name]}.", file=sys.stderr
            )
            continue
        link.unlink(missing_ok=True)
        link.symlink_to(Path("..") / found.relative_to(TOOLS))


if __name__ == "__main__":
    cyclopts.run(main)
