"""The images that this worker has had the engine pull. It evicts those, and never anyone else's."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rewarm._system import commands
from rewarm_worker import stored
from rewarm_worker.disk import Disk, Evictable

_REMOVE_SECONDS = 600


class EngineImages:
    """Each has a file, named by its id, that holds its size and is touched at each use."""

    def __init__(self, engine: Path, folder: Path, disk: Disk) -> None:
        self._engine, self._folder = engine, folder
        self._holds: dict[str, str] = {}
        folder.mkdir(mode=0o700, exist_ok=True)
        disk.add_source(self._evictable)

    def note_pull(self, image_id: str, size: int) -> None:
        stored.replace(self._folder / image_id, str(size).encode())

    def hold(self, image_id: str, holder: str) -> None:
        self._holds[holder] = image_id
        with contextlib.suppress(FileNotFoundError):
            os.utime(self._folder / image_id)

    def release(self, holder: str) -> None:
        self._holds.pop(holder, None)

    def _evictable(self) -> Iterator[Evictable]:
        for note in self._folder.iterdir():
            if note.name not in self._holds.values():
                with contextlib.suppress(ValueError):
                    size = int(note.read_text())
                    yield Evictable(note.stat().st_mtime, size, partial(self._evict, note))

    async def _evict(self, note: Path) -> None:
        if note.name not in self._holds.values():
            # The engine refuses if someone else has a container of it. It is then theirs.
            await commands.run([self._engine, "image", "rm", note.name], _REMOVE_SECONDS)
            note.unlink()
