"""Replaces, locks, flushes, measures and removes files. Every call here blocks."""

import contextlib
import fcntl
import os
import shutil
from pathlib import Path

from rewarm._system import files


def replace(path: Path, content: bytes) -> None:
    """Replace a file atomically, so that a killed worker leaves the old content or the new."""
    draft = path.with_name(f".{path.name}.draft")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as stream:
        stream.write(content)
    draft.replace(path)


def write_if_changed(path: Path, text: str) -> None:
    """Write the file only if it differs, so that a worker can start on a full disk."""
    if not (path.exists() and path.read_bytes() == text.encode()):
        files.write_text(path, text, files.SECRET_MODE)


def try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def sync(*paths: Path) -> None:
    """Flush files or folders, so that they survive a power loss."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def tree_size(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                size += Path(parent, name).lstat().st_size
    return size


def remove_tree(folder: Path) -> None:
    """Remove a tree, including the read-only folders that an image can have."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent, folders, _ in os.walk(folder):
        for path in (Path(parent, name) for name in folders):
            if not path.is_symlink():
                path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
