"""What one build of runsc is, asked of the binary itself."""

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
from rewarm_worker.probe.host import file_digest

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
    """In gVisor's own names. Empty for builds before 20250820, which cannot say, nor mask."""
    keeps_running: bool
    """A checkpoint leaves the sandbox alive, and holds its writes to the root filesystem."""
    drops_connections: bool
    """Without that, a checkpoint fails on any TCP connection, even one just closed."""
    has_nvproxy: bool

    @property
    def misjudges_namespaces(self) -> bool:
        """On newer kernels, it takes every network namespace for the root one."""
        date = re.search(r"20\d{6}", self.version)
        return not date or date[0] <= "20240731"


def probe(given: Path | None) -> Runsc:
    if given is None and not shutil.which("runsc"):
        raise SetupError(
            "runsc is not on PATH: install gVisor (`apt-get install runsc`), or give --runsc PATH"
        )
    path = _locate(given or Path("runsc"))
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
        # This flag came after both, and home-made builds have no date to go by.
        keeps_running="-exclude-committed-zero-pages" in _output(path, "checkpoint", "-h"),
        drops_connections="-net-disconnect-ok" in flags,
        has_nvproxy="-nvproxy" in flags,
    )


def sidecars(path: Path) -> list[Path]:
    """List the other files of the build. runsc looks beside its real path, not beside a link."""
    return sorted(each for each in path.resolve().with_name(SIDECARS).glob("*") if each.is_file())


def build_digest(path: Path) -> str:
    """Digest all files of the build. For runsc alone, it is that file's SHA-256."""
    digest = file_digest(path, "runsc")
    for each in sidecars(path):
        part = f"{digest} {file_digest(each, 'the part of runsc')} ".encode() + os.fsencode(
            each.name
        )
        digest = hashlib.sha256(part).hexdigest()
    return digest


def _locate(path: Path) -> Path:
    """A bare name is looked up on PATH, unless it is a file here."""
    on_path = None if path.exists() else shutil.which(path)
    return Path(on_path or path).absolute()


def _output(path: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(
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
        raise SetupError(
            f"runsc {path} did not answer {arguments[0]} within {_TIMEOUT} s"
        ) from None
    return done.stdout.decode(errors="replace")
