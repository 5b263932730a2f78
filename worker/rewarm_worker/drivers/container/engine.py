"""The podman or Docker engine: its CLI, its containers on this host, and its images."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rewarm import v1 as pb
from rewarm._system import commands, files
from rewarm._values.text import shorten
from rewarm.errors import FailedPrecondition, SetupError
from rewarm_worker import v1
from rewarm_worker.admission import claims
from rewarm_worker.admission.ledger import InventoryError, describe_unreadable
from rewarm_worker.driver import RootFs
from rewarm_worker.images import config, pulls
from rewarm_worker.images.references import Reference
from rewarm_worker.system import file_ops, records
from rewarm_worker.system.disk import Disk, Evictable

NAME_PREFIX = "rewarm-"
_COMMAND_SECONDS, _LIST_SECONDS, _REMOVE_SECONDS = 60, 20, 600


def find_engine(configured: str | None, last_used: str) -> Path:
    """Find the engine. By default prefer the last run's, which has the running containers."""
    names = [configured] if configured else ["podman", "docker"]
    for name in sorted(names, key=lambda name: name != last_used):
        if path := shutil.which(name):
            return Path(path).absolute()
    raise SetupError(f"the class container needs {' or '.join(names)} on PATH")


class Engine:
    def __init__(self, path: Path, host_dir: Path) -> None:
        self.path = path
        self.host_label = f"rewarm.host={host_dir}"
        """Tells the containers that count in this host's ledger from all others."""
        self.is_podman = "podman" in path.resolve().name or "podman" in path.name

    async def run(self, *words: str, limit: float = _COMMAND_SECONDS) -> commands.CommandResult:
        return await commands.run([self.path, *words], limit)

    async def inspect(self, kind: str, name: str) -> dict[str, Any] | None:
        outcome = await self.run(kind, "inspect", name)
        return json.loads(outcome.stdout)[0] if outcome.status == 0 else None

    def list_containers(self, *filters: str) -> dict[str, tuple[str, str]]:
        """Return each container's status, such as "up", and claim label, by launch id. Blocks."""
        label = f'index .Labels "{claims.LABEL}"' if self.is_podman else f'.Label "{claims.LABEL}"'
        command = [str(self.path), "ps", "--all"]
        command += [f"--filter={text}" for text in (f"label={self.host_label}", *filters)]
        command += [f"--format={{{{.Names}}}}|{{{{.Status}}}}|{{{{json ({label})}}}}"]
        try:
            env = commands.child_env()
            output = subprocess.check_output(
                command, stderr=subprocess.PIPE, errors="replace", env=env, timeout=_LIST_SECONDS
            )
            rows = (line.split("|", 2) for line in output.splitlines())
            return {
                name.removeprefix(NAME_PREFIX): (status.partition(" ")[0].lower(), json.loads(text))
                for name, status, text in rows
            }
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            cause = str(getattr(error, "stderr", None) or type(error).__name__).strip()
            raise InventoryError(f"`{self.path} ps` fails: {shorten(cause, 300)}") from None


class EngineInventory:
    """Lists the containers of every engine that a worker on this host has registered."""

    def __init__(self, host_dir: Path) -> None:
        self._host_dir = host_dir
        self._folder = files.make_data_dir(host_dir / "engines", "--host-dir")

    def register(self, engine: Engine) -> None:
        text = records.dumps(v1.Engine(path=str(engine.path)))
        file_ops.write_if_changed(self._folder / f"{engine.path.name}.json", text)

    def list_sandboxes(self) -> Iterator[claims.ObservedSandbox]:
        for path in self._folder.glob("*.json"):
            try:
                program = Path(records.loads(v1.Engine, path.read_bytes()).path)
                containers = Engine(program, self._host_dir).list_containers()
            except records.Unreadable as error:
                message = describe_unreadable(path, error, "restart the workers")
                raise InventoryError(message) from None
            except InventoryError as error:
                remedy = f"fix that, or delete {path} if the engine is gone for good"
                raise InventoryError(f"{error}; {remedy}") from None
            for launch_id, (status, label) in containers.items():
                # A container that is only created counts: a start that timed out may yet happen.
                if status not in ("exited", "dead"):
                    remedy = f"{program} rm --force {NAME_PREFIX}{launch_id}"
                    yield claims.ObservedSandbox(launch_id, claims.parse_label(label), remedy)


class EngineImages:
    """Pulls the engine's images, and evicts only those. Each gets a marker file with its size."""

    def __init__(self, engine: Engine, folder: Path, disk: Disk) -> None:
        self._engine, self._folder = engine, folder
        self._holds: dict[str, str] = {}
        folder.mkdir(mode=0o700, exist_ok=True)
        disk.add_source(self._evictable)

    async def fetch(self, name: str, owner: str, progress: pb.Progress) -> RootFs:
        """Pull the image unless the engine has it, and hold it for the owner."""
        engine, reference = self._engine, Reference.parse(name)
        if (image := await self._find(name)) is None:
            pull = [str(engine.path), "pull", "--quiet"]
            if engine.is_podman and reference.is_on_loopback:
                pull.append("--tls-verify=false")
            # With its transport spelled out, no name can mean a path of the host.
            pull.append(f"docker://{reference}" if engine.is_podman else name)
            await pulls.run(pull, name, progress, shows_progress=False)
            if (image := await self._find(name)) is None:
                message = f"the engine has no image {name}, although it has pulled it"
                raise FailedPrecondition("IMAGE_PULL_FAILED", message)
            file_ops.replace(self._folder / image["Id"], str(image["Size"]).encode())
        self.hold(image["Id"], owner)
        return config.apply(image.get("Config") or {}, RootFs(path=None, digest=image["Id"]))

    def hold(self, image_id: str, owner: str) -> None:
        self._holds[owner] = image_id
        with contextlib.suppress(FileNotFoundError):
            os.utime(self._folder / image_id)

    def release(self, owner: str) -> None:
        self._holds.pop(owner, None)

    async def _find(self, name: str) -> dict[str, Any] | None:
        """Inspect an image by its full name, since podman matches a short one in any registry."""
        names = [name]
        if self._engine.is_podman and not re.fullmatch(r"(sha256:)?[0-9a-f]{12,64}", name):
            # podman files what it builds under localhost.
            names = [str(Reference.parse(name)), f"localhost/{name}"]
        for each in names:
            if image := await self._engine.inspect("image", each):
                return image
        return None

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
