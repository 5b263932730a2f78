"""What one build of runsc is, asked of the binary itself."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from rewarm.compat import parse_features
from rewarm.errors import SetupError
from rewarm_worker.host import file_digest

_TIMEOUT = 20


@dataclass(frozen=True)
class Runsc:
    version: str
    digest: str
    default_platform: str
    cpu_features: frozenset[str]
    """In gVisor's own names. Empty for builds before 20250820, which cannot say."""


def probe(given: Path | None) -> Runsc:
    if given is None and not shutil.which("runsc"):
        raise SetupError(
            "runsc is not on PATH: install gVisor (`apt-get install runsc`), or give --runsc PATH"
        )
    path = _locate(given or Path("runsc"))
    digest = file_digest(path, "runsc")
    version = re.search(r"runsc version (\S+)", _output(path, "--version"))
    if not version:
        raise SetupError(f"{path} is not runsc: it does not answer --version as runsc does")
    platform = re.search(r'^\s*-platform .*\n.*\(default "(\w+)"\)', _output(path, "flags"), re.M)
    features = re.search(r"^[\w.-]+(,[\w.-]+)+$", _output(path, "cpu-features"), re.M)
    return Runsc(
        version=version[1],
        digest=digest,
        # ptrace is the one platform that every build has.
        default_platform=platform[1] if platform else "ptrace",
        cpu_features=parse_features(features[0] if features else ""),
    )


def _locate(path: Path) -> Path:
    """A bare name is looked up on PATH, unless it is a file here."""
    on_path = None if path.exists() else shutil.which(path)
    return Path(on_path or path).absolute()


def _output(path: Path, argument: str) -> str:
    try:
        done = subprocess.run(
            [path, argument],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_TIMEOUT,
            check=False,
        )
    except OSError as error:
        raise SetupError(f"cannot run runsc {path}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise SetupError(f"runsc {path} did not answer {argument} within {_TIMEOUT} s") from None
    return done.stdout.decode(errors="replace")
