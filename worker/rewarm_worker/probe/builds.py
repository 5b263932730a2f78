"""The worker's own copy of each runsc build, so that an upgrade of the host's strands nothing.

runsc/DIGEST/runsc        and gvisor-bin/, if the build has that
runsc/DIGEST/unneeded     made when nothing needed the build any more
"""

import shutil
import time
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

import structlog

from rewarm.errors import SetupError
from rewarm_worker import stored
from rewarm_worker.probe import runsc
from rewarm_worker.probe.host import file_digest
from rewarm_worker.probe.runsc import Runsc

log = structlog.get_logger()

# An emptied Redis makes every build look unneeded, until someone reindexes.
KEPT_UNNEEDED_SECONDS = 7 * 86_400


class BuildCopies:
    def __init__(self, worker_folder: Path) -> None:
        self._folder = worker_folder / "runsc"
        self._was_used_by_0_1 = (worker_folder / "sandboxes").exists() and not self._folder.exists()

    def keep(self, build: Runsc) -> Runsc:
        """Copy the build, unless that is done, and give it as it runs from the copy."""
        if self._was_used_by_0_1 and runsc.sidecars(build.path):
            # Release 0.1 stamped its snapshots with the digest of the one file.
            self._copy(build.path, file_digest(build.path, "runsc"))
        return replace(build, path=self._copy(build.path, build.digest))

    def others(self, digests: Container[str]) -> list[Runsc]:
        """Probe the copies of all builds but these, the newest first."""
        found = []
        for copy in sorted(
            self._folder.glob("[0-9a-f]*/runsc"), key=lambda each: -each.stat().st_mtime
        ):
            if (digest := copy.parent.name) in digests:
                continue
            try:
                _check(copy, digest)
                found.append(replace(runsc.probe(copy), digest=digest))
            except SetupError as error:
                log.error("cannot use the copy of an earlier runsc", error=str(error))
        return found

    def note_need(self, digest: str, *, is_needed: bool) -> bool:
        """Delete a build that has long been unneeded. Gives whether the copy is still there."""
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
            _check(copy, digest)
        except SetupError:
            for stale in (copy, draft):
                shutil.rmtree(stale.parent, ignore_errors=True)
            self._write(source, draft)
            _check(draft, digest)
            draft.parent.rename(copy.parent)
            stored.sync(self._folder)
        self.note_need(digest, is_needed=True)
        return copy

    def _write(self, source: Path, draft: Path) -> None:
        parts = {
            each: draft.with_name(runsc.SIDECARS) / each.name for each in runsc.sidecars(source)
        }
        try:
            for original, target in ({source: draft} | parts).items():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(original, target)
                stored.sync(target, target.parent)
        except OSError as error:
            raise SetupError(
                f"cannot copy {source} into {self._folder}: {error.strerror}"
            ) from None


def _check(copy: Path, digest: str) -> None:
    if runsc.build_digest(copy) != digest and file_digest(copy, "runsc") != digest:
        raise SetupError(f"{copy} is damaged, or runsc changed as it was copied")
