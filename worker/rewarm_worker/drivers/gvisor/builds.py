"""Probes builds of runsc, and keeps a copy of each, so that old snapshots survive an upgrade.

runsc/DIGEST/runsc        and gvisor-bin/, if the build has that
runsc/DIGEST/unneeded     created when nothing needs the build any more
"""

import hashlib
import os
import re
import shutil
import subprocess
import time
from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path

import structlog

from rewarm._system import commands
from rewarm.compat import parse_features
from rewarm.errors import SetupError
from rewarm_worker.system import file_ops
from rewarm_worker.system.host import file_digest

log = structlog.get_logger()

# An unneeded build is kept for a week, since an emptied Redis makes every build look unneeded.
KEPT_UNNEEDED_SECONDS = 7 * 86_400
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
    """The CPU features, by gVisor's names. Builds before 20250820 cannot list them."""
    keeps_running: bool
    """Whether a checkpoint leaves the sandbox alive, and includes its changed files."""
    drops_connections: bool
    """Whether a checkpoint drops TCP connections. If not, even a recent one makes it fail."""
    has_nvproxy: bool

    @property
    def needs_netns_workaround(self) -> bool:
        """Whether, on newer kernels, it mistakes every network namespace for the root one."""
        return not self._date or self._date <= "20240731"

    @property
    def hangs_on_handshakes(self) -> bool:
        """Whether its restore can hang on a half-open TCP connection."""
        return bool(self._date) and self._date < "20250106"

    @property
    def _date(self) -> str:
        """The date of its release, or "" for a self-built binary."""
        date = re.search(r"20\d{6}", self.version)
        return date[0] if date else ""


def probe(configured: Path | None) -> Runsc:
    if configured is None and not shutil.which("runsc"):
        remedy = "install gVisor (`apt-get install runsc`), or give --runsc PATH"
        raise SetupError(f"runsc is not on PATH: {remedy}")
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
        # A build with this flag has --leave-running and the overlay, and may have no date.
        keeps_running="-exclude-committed-zero-pages" in _output(path, "checkpoint", "-h"),
        drops_connections="-net-disconnect-ok" in flags,
        has_nvproxy="-nvproxy" in flags,
    )


def list_nvidia_drivers(build: Runsc) -> tuple[str, ...]:
    """List the driver versions that the build's nvproxy accepts. Early builds list none."""
    listing = _output(build.path, "nvproxy", "list-supported-drivers")
    return tuple(re.findall(r"^\d+(?:\.\d+)+$", listing, re.M))


def list_sidecars(path: Path) -> list[Path]:
    """List the other files of the build. runsc looks beside its real path, not beside a link."""
    return sorted(file for file in path.resolve().with_name(SIDECARS).glob("*") if file.is_file())


def build_digest(path: Path) -> str:
    """Digest all files of the build. For runsc alone, it is that file's SHA-256."""
    digest = file_digest(path, "runsc")
    for file in list_sidecars(path):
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
            env=commands.child_env(),
            timeout=_TIMEOUT,
        )
    except OSError as error:
        raise SetupError(f"cannot run runsc {path}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        message = f"runsc {path} did not answer {arguments[0]} within {_TIMEOUT} s"
        raise SetupError(message) from None
    return result.stdout.decode(errors="replace")


class BuildCopies:
    """The worker's own copies of runsc, by digest."""

    def __init__(self, worker_folder: Path) -> None:
        self._folder = worker_folder / "runsc"
        self._was_used_by_0_1 = (worker_folder / "sandboxes").exists() and not self._folder.exists()

    def keep(self, build: Runsc) -> Runsc:
        """Copy the build unless it has a copy, and return it with the copy's path."""
        if self._was_used_by_0_1 and list_sidecars(build.path):
            # Release 0.1 stamped its snapshots with the digest of the one file.
            self._copy(build.path, file_digest(build.path, "runsc"))
        return replace(build, path=self._copy(build.path, build.digest))

    def probe_others(self, digests: Container[str]) -> list[Runsc]:
        """Probe the copies of all builds but these, the newest first."""
        builds = []
        copies = self._folder.glob("[0-9a-f]*/runsc")
        for copy in sorted(copies, key=lambda path: -path.stat().st_mtime):
            if (digest := copy.parent.name) in digests:
                continue
            try:
                _check_digest(copy, digest)
                builds.append(replace(probe(copy), digest=digest))
            except SetupError as error:
                log.error("cannot use the copy of an earlier runsc", error=str(error))
        return builds

    def record_need(self, digest: str, *, is_needed: bool) -> bool:
        """Mark or unmark a build, and delete it once long unneeded. Return whether it is kept."""
        mark = self._folder / digest / "unneeded"
        if is_needed:
            mark.unlink(missing_ok=True)
        elif not mark.exists():
            mark.touch()
        elif time.time() - mark.stat().st_mtime > KEPT_UNNEEDED_SECONDS:
            shutil.rmtree(mark.parent)
            return False
        return True

    def _copy(self, source: Path, digest: str) -> Path:
        copy, draft = self._folder / digest / "runsc", self._folder / ".draft" / "runsc"
        try:
            _check_digest(copy, digest)
        except SetupError:
            for stale in (copy, draft):
                shutil.rmtree(stale.parent, ignore_errors=True)
            self._write(source, draft)
            _check_digest(draft, digest)
            draft.parent.rename(copy.parent)
            file_ops.sync(self._folder)
        self.record_need(digest, is_needed=True)
        return copy

    def _write(self, source: Path, draft: Path) -> None:
        parts = {file: draft.with_name(SIDECARS) / file.name for file in list_sidecars(source)}
        try:
            for original, target in ({source: draft} | parts).items():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(original, target)
                file_ops.sync(target, target.parent)
        except OSError as error:
            message = f"cannot copy {source} into {self._folder}: {error.strerror}"
            raise SetupError(message) from None


def _check_digest(copy: Path, digest: str) -> None:
    if build_digest(copy) != digest and file_digest(copy, "runsc") != digest:
        raise SetupError(f"{copy} is damaged, or runsc changed as it was copied")
