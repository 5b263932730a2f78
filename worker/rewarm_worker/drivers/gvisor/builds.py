"""The worker's own copy of each runsc build, so that an upgrade of the host's strands nothing.

runsc/DIGEST/runsc        and gvisor-bin/, if the build has that
runsc/DIGEST/unneeded     created when nothing needs the build any more
"""

import shutil
import time
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import structlog

from rewarm import v1 as pb
from rewarm.errors import SetupError
from rewarm_worker.driver import RuntimeOffer
from rewarm_worker.drivers.gvisor import runsc, runtimes
from rewarm_worker.drivers.gvisor.runsc import Runsc
from rewarm_worker.system import records
from rewarm_worker.system.host import file_digest

log = structlog.get_logger()

# An emptied Redis makes every build look unneeded, until someone reindexes.
KEPT_UNNEEDED_SECONDS = 7 * 86_400


class BuildCopies:
    def __init__(self, worker_folder: Path) -> None:
        self._folder = worker_folder / "runsc"
        self._was_used_by_0_1 = (worker_folder / "sandboxes").exists() and not self._folder.exists()

    def keep(self, build: Runsc) -> Runsc:
        """Copy the build unless it has a copy, and return it with the copy's path."""
        if self._was_used_by_0_1 and runsc.sidecars(build.path):
            # Release 0.1 stamped its snapshots with the digest of the one file.
            self._copy(build.path, file_digest(build.path, "runsc"))
        return replace(build, path=self._copy(build.path, build.digest))

    def probe_others(self, digests: Container[str]) -> list[Runsc]:
        """Probe the copies of all builds but these, the newest first."""
        builds = []
        for copy in sorted(
            self._folder.glob("[0-9a-f]*/runsc"), key=lambda path: -path.stat().st_mtime
        ):
            if (digest := copy.parent.name) in digests:
                continue
            try:
                _check_digest(copy, digest)
                builds.append(replace(runsc.probe(copy), digest=digest))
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
            records.sync(self._folder)
        self.record_need(digest, is_needed=True)
        return copy

    def _write(self, source: Path, draft: Path) -> None:
        parts = {
            file: draft.with_name(runsc.SIDECARS) / file.name for file in runsc.sidecars(source)
        }
        try:
            for original, target in ({source: draft} | parts).items():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(original, target)
                records.sync(target, target.parent)
        except OSError as error:
            message = f"cannot copy {source} into {self._folder}: {error.strerror}"
            raise SetupError(message) from None


class EarlierBuilds:
    """The offers of the copied builds that no flag names any more."""

    def __init__(self, copies: BuildCopies, offers: Sequence[RuntimeOffer]) -> None:
        self.offers = offers
        self._copies = copies

    def retain(self, needed: Iterable[pb.SandboxRuntime]) -> list[RuntimeOffer]:
        digests = set(map(runtimes.build_digest, needed))
        builds = [(runtimes.build_digest(offer.runtime), offer) for offer in self.offers]
        kept = {
            digest
            for digest in dict(builds)
            if self._copies.record_need(digest, is_needed=digest in digests)
        }
        self.offers = [offer for digest, offer in builds if digest in kept]
        return [offer for digest, offer in builds if digest in digests]


def _check_digest(copy: Path, digest: str) -> None:
    if runsc.build_digest(copy) != digest and file_digest(copy, "runsc") != digest:
        raise SetupError(f"{copy} is damaged, or runsc changed as it was copied")
