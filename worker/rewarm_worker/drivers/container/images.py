"""Pulls images into the engine, and evicts the unused ones that this worker has pulled."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition
from rewarm_worker.driver import RootFs
from rewarm_worker.drivers.container.engine import Engine
from rewarm_worker.images import pulls
from rewarm_worker.system import env_file, records
from rewarm_worker.system.disk import Disk, Evictable

_REMOVE_SECONDS = 600


class EngineImages:
    """Each pulled image has a marker file, named by its id, with its size and its last use."""

    def __init__(self, engine: Engine, folder: Path, disk: Disk) -> None:
        self._engine, self._folder = engine, folder
        self._holds: dict[str, str] = {}
        folder.mkdir(mode=0o700, exist_ok=True)
        disk.add_source(self._evictable)

    async def fetch(self, name: str, owner: str, progress: pb.Progress) -> RootFs:
        """Pull the image unless the engine has it, and hold it for the owner."""
        engine = self._engine
        if (image := await engine.inspect("image", name)) is None:
            pull = [str(engine.path), "pull", "--quiet"]
            if engine.is_podman and pulls.is_on_loopback(name):
                pull.append("--tls-verify=false")
            # With its transport spelled out, no name can mean a path of the host.
            pull.append(f"docker://{name}" if engine.is_podman else name)
            await pulls.run(pull, name, progress)
            if (image := await engine.inspect("image", name)) is None:
                message = f"the engine has no image {name}, although it has pulled it"
                raise FailedPrecondition("IMAGE_PULL_FAILED", message)
            records.replace(self._folder / image["Id"], str(image["Size"]).encode())
        self.hold(image["Id"], owner)
        config = image.get("Config") or {}
        command, env = pulls.default_command(config), env_file.parse(config.get("Env") or ())
        return RootFs(path=None, digest=image["Id"], command=command, env=env)

    def hold(self, image_id: str, owner: str) -> None:
        self._holds[owner] = image_id
        with contextlib.suppress(FileNotFoundError):
            os.utime(self._folder / image_id)

    def release(self, owner: str) -> None:
        self._holds.pop(owner, None)

    def _evictable(self) -> Iterator[Evictable]:
        for marker in self._folder.iterdir():
            if marker.name not in self._holds.values():
                with contextlib.suppress(ValueError):
                    size = int(marker.read_text())
                    yield Evictable(marker.stat().st_mtime, size, partial(self._evict, marker))

    async def _evict(self, marker: Path) -> None:
        if marker.name not in self._holds.values():
            # The engine refuses if someone else has a container of the image, and it then stays.
            await self._engine.run("image", "rm", marker.name, limit=_REMOVE_SECONDS)
            marker.unlink()
