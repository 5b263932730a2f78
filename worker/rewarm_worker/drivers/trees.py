"""The digest of a root filesystem folder. runsc would restore on other files without a word."""

import os
import stat
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from blake3 import blake3

# A file's path within the tree, mode, size, inode, and the time of its last change.
_Entry = tuple[str, int, int, int, int]


def digest(root: Path) -> str:
    """Of the names, modes and contents of its files and links. It blocks.

    Folders and empty files do not count, since runsc makes them as mount points.
    """
    return _digest(root, tuple(sorted(_entries(str(root), ""))))


@lru_cache(8)
def _digest(root: Path, entries: tuple[_Entry, ...]) -> str:
    """Only an unchanged tree has the same entries, so its files are read once."""
    whole = blake3()
    for name, mode, *_ in entries:
        path, content = root / name, blake3()
        if stat.S_ISREG(mode):
            content.update_mmap(path)
        else:
            content.update(bytes(path.readlink()))
        whole.update(b"%b\0%o\0%b" % (os.fsencode(name), mode, content.digest()))
    return f"blake3:{whole.hexdigest()}"


def _entries(folder: str, prefix: str) -> Iterator[_Entry]:
    with os.scandir(folder) as listing:
        for entry in listing:
            if entry.is_dir(follow_symlinks=False):
                if prefix or entry.name not in ("proc", "sys", "dev"):
                    yield from _entries(entry.path, f"{prefix}{entry.name}/")
            elif entry.is_symlink() or entry.is_file():
                found = entry.stat(follow_symlinks=False)
                if found.st_size:
                    name = prefix + entry.name
                    yield name, found.st_mode, found.st_size, found.st_ino, found.st_ctime_ns
