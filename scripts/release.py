"""The released version that today's code must stay compatible with, taken from git."""

import subprocess
import tempfile
from pathlib import Path

VERSION, COMMIT = "0.1.0", "241927d72542239b8d7eb23d5e0f9ad188c9df41"
ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / ".tools" / f"release-{COMMIT[:7]}"


class MissingRelease(Exception):
    """The repository's history does not reach back to the released commit."""


def export(repository: Path, target: Path) -> None:
    """Write the released commit's files into a new folder, in one step."""
    archive = subprocess.run(["git", "archive", COMMIT], cwd=repository, capture_output=True)
    if archive.returncode:
        raise MissingRelease(
            f"{repository} lacks commit {COMMIT[:7]} (release {VERSION}), which the compatibility "
            "checks need; use a full clone, or run `git fetch --unshallow`. "
            f"git said: {archive.stderr.decode().strip()}"
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as work:
        (draft := Path(work, "draft")).mkdir()
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=draft, check=True)
        try:
            draft.rename(target)
        except OSError:
            # A parallel test process may have exported it first.
            if not target.exists():
                raise


def source() -> Path:
    """Return the folder with the release's files, and export them on first use."""
    if not (folder := CACHE / "source").exists():
        export(ROOT, folder)
    return folder
