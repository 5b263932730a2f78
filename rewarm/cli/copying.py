"""The work of `rewarm sandbox cp`. It is imported only then, since the SDK is slow to load."""

import contextlib
import os
import posixpath
from collections.abc import Callable, Iterator
from pathlib import Path

from rewarm import v1 as pb
from rewarm._setup_errors import SetupError, UsageError
from rewarm._values.ids import is_id
from rewarm._values.text import count, printable, quote
from rewarm.cli import output, signals
from rewarm.cli.common import Common
from rewarm.sdk.blocking import Files, Sandbox
from rewarm.sdk.transfers import IncompleteCopy

_SPECIAL_FILE = "it is a device, a socket or a named pipe"


def copy(source: str, target: str, *, follow_link: bool, user: str, common: Common) -> None:
    (source_id, source), (target_id, target) = _parse_location(source), _parse_location(target)
    if bool(source_id) == bool(target_id):
        raise UsageError("exactly one of SOURCE and TARGET must be SANDBOX_ID:PATH")
    if "-" in (source, target):
        raise UsageError("cp takes no stream; pipe it through `rewarm sandbox exec` instead")
    if user and source_id:
        raise UsageError("--user applies only to a copy into a sandbox")
    files = Sandbox.from_id(source_id or target_id, client=common.connect_for_sandbox()).files
    # As in POSIX, a trailing slash means the folder that a link points to.
    follow_link |= source.endswith(("/", "/."))
    try:
        with signals.exiting_cleanly():
            if source_id:
                skipped = _download(files, source, target, follow_link)
            else:
                skipped = _upload(files, source, target, follow_link, user)
    except IncompleteCopy as error:
        _warn_skipped(error.skipped, _SPECIAL_FILE)
        _warn_skipped(error.paths, "its name or link target is not UTF-8")
        raise SetupError(
            f"the copy lacks {count(len(error.paths), 'path')}; rename what is not UTF-8, "
            "or pipe tar through `rewarm sandbox exec`"
        ) from None
    if skipped and Path(skipped[0]) in (Path(source), Path(os.path.realpath(source))):
        raise SetupError(f"cannot copy {quote(source)}: {_SPECIAL_FILE}")
    _warn_skipped(skipped, _SPECIAL_FILE)


def _warn_skipped(paths: list[str], reason: str) -> None:
    for path in paths:
        # The path is not shortened, since its end is what identifies the entry.
        output.warn(printable(f'Skipped "{path}": {reason}.'))


def _parse_location(text: str) -> tuple[str, str]:
    """Return the sandbox's id, which is empty for a local path, and the path."""
    sandbox_id, colon, path = text.partition(":")
    if not text:
        raise UsageError("SOURCE and TARGET must not be empty")
    return (sandbox_id, path or ".") if colon and is_id(sandbox_id) else ("", text)


def _choose_target(source: str, is_folder: bool, target: str, target_is_folder: bool | None) -> str:
    """Return the path that the copy gets. `target_is_folder` is None if nothing is there."""
    if target_is_folder:
        name = posixpath.basename(source.rstrip("/"))
        return target if name in ("", ".", "..") else posixpath.join(target, name)
    if is_folder and target_is_folder is not None:
        raise SetupError(f"cannot copy the folder {quote(source)} over the file {quote(target)}")
    if not is_folder and target.endswith(("/", "/.")):
        raise SetupError(f"the folder {quote(target)} does not exist")
    return target


def _upload(files: Files, source: str, target: str, follow_link: bool, user: str) -> list[str]:
    local = Path(os.path.realpath(source, strict=True) if follow_link else source)
    is_folder, target_is_folder = local.is_dir() and not local.is_symlink(), None
    size = local.lstat().st_size
    if files.exists(target):
        target_is_folder = files.stat(target, follow_symlink=True).type == pb.FILE_TYPE_DIRECTORY
    target = _choose_target(source, is_folder, target, target_is_folder)
    with _progress_bar(lambda: _measure_folder(local) if is_folder else size) as advance:
        return files.upload(local, target, user=user, on_progress=advance)


def _download(files: Files, source: str, target: str, follow_link: bool) -> list[str]:
    file, local = files.stat(source, follow_symlink=follow_link), Path(target)
    if local.is_symlink() and local.is_dir():
        # Follow the link only on request, since an earlier copy from a sandbox may have made it.
        if not target.endswith(("/", "/.")):
            raise SetupError(f"{quote(target)} is a link to a folder; add a / to copy into that")
        target = str(local.resolve())
    is_folder = file.type == pb.FILE_TYPE_DIRECTORY
    target = _choose_target(source, is_folder, target, local.is_dir() if local.exists() else None)
    with _progress_bar(lambda: None if is_folder else file.size_bytes) as advance:
        return files.download(source, target, follow_symlink=follow_link, on_progress=advance)


def _measure_folder(folder: Path) -> int:
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sum(path.lstat().st_size for path in paths if not path.is_symlink())


@contextlib.contextmanager
def _progress_bar(measure: Callable[[], int | None]) -> Iterator[Callable[[int], None] | None]:
    """Show a bar if standard error is a terminal, and yield the function that advances it."""
    if not os.isatty(2):
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=measure())
        yield lambda size: bar.advance(task, size)
