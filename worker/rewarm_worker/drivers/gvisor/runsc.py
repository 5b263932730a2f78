"""Probes a runsc binary for its version, its digest and what it supports."""

import hashlib
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from rewarm._system import commands
from rewarm.compat import parse_features
from rewarm.errors import SetupError
from rewarm_worker.system.host import file_digest

# Since July 2026, runsc runs its kernel from this folder if it finds one beside itself.
SIDECARS = "gvisor-bin"
_TIMEOUT = 20


@dataclass(frozen=True)
class Runsc:
    path: Path
    version: str
    digest: str
    default_platform: str
    cpu_features: frozenset[str]
    """gVisor's names for them. Builds before 20250820 can neither list nor mask features."""
    keeps_running: bool
    """A checkpoint leaves the sandbox alive, and holds its writes to the root filesystem."""
    drops_connections: bool
    """A checkpoint drops TCP connections. Otherwise any fails it, even one just closed."""
    has_nvproxy: bool

    @property
    def misjudges_namespaces(self) -> bool:
        """Whether, on newer kernels, it mistakes every network namespace for the root one."""
        date = re.search(r"20\d{6}", self.version)
        return not date or date[0] <= "20240731"


def probe(configured: Path | None) -> Runsc:
    if configured is None and not shutil.which("runsc"):
        raise SetupError(
            "runsc is not on PATH: install gVisor (`apt-get install runsc`), or give --runsc PATH"
        )
    path = _locate(configured or Path("runsc"))
    digest = build_digest(path)
    version = re.search(r"runsc version (\S+)", _output(path, "--version"))
    if not version:
        raise SetupError(f"{path} is not runsc: it does not answer --version as runsc does")
    flags = _output(path, "flags")
    platform = re.search(r'^\s*-platform .*\n.*\(default "(\w+)"\)', flags, re.M)
    features = re.search(r"^[\w.-]+(,[\w.-]+)+$", _output(path, "cpu-features"), re.M)
    return Runsc(
        path=path,
        version=version[1],
        digest=digest,
        # ptrace is the one platform that every build has.
        default_platform=platform[1] if platform else "ptrace",
        cpu_features=parse_features(features[0] if features else ""),
        # This flag is newer than both abilities, and self-built binaries have no date to go by.
        keeps_running="-exclude-committed-zero-pages" in _output(path, "checkpoint", "-h"),
        drops_connections="-net-disconnect-ok" in flags,
        has_nvproxy="-nvproxy" in flags,
    )


def sidecars(path: Path) -> list[Path]:
    """List the other files of the build. runsc looks beside its real path, not beside a link."""
    return sorted(file for file in path.resolve().with_name(SIDECARS).glob("*") if file.is_file())


def build_digest(path: Path) -> str:
    """Digest all files of the build. For runsc alone, it is that file's SHA-256."""
    digest = file_digest(path, "runsc")
    for file in sidecars(path):
        digests = f"{digest} {file_digest(file, 'the part of runsc')} "
        digest = hashlib.sha256(digests.encode() + os.fsencode(file.name)).hexdigest()
    return digest


def _locate(path: Path) -> Path:
    """Look up a bare name on PATH, unless it is a file in the working folder."""
    on_path = None if path.exists() else shutil.which(path)
    return Path(on_path or path).absolute()


def _output(path: Path, *arguments: str) -> str:
    try:
        result = subprocess.run(
            [path, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=commands.environment(),
            timeout=_TIMEOUT,
            check=False,
        )
    except OSError as error:
        raise SetupError(f"cannot run runsc {path}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        message = f"runsc {path} did not answer {arguments[0]} within {_TIMEOUT} s"
        raise SetupError(message) from None
    return result.stdout.decode(errors="replace")
