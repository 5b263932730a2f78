"""The podman or Docker CLI, and the inventory of the containers of all workers on this host."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rewarm._system import commands, files
from rewarm._values.text import shorten
from rewarm_worker import v1
from rewarm_worker.admission import claims
from rewarm_worker.admission.claims import ObservedSandbox
from rewarm_worker.admission.ledger import InventoryError, describe_unreadable
from rewarm_worker.system import records

NAME_PREFIX = "rewarm-"
_COMMAND_SECONDS, _LIST_SECONDS = 60, 20


class Engine:
    def __init__(self, path: Path, host_dir: Path) -> None:
        self.path = path
        self.host_label = f"rewarm.host={host_dir}"
        """Tells the containers that count in this host's ledger from all others."""
        self.is_podman = "podman" in path.resolve().name or "podman" in path.name

    async def run(self, *words: str, limit: float = _COMMAND_SECONDS) -> commands.Outcome:
        return await commands.run([self.path, *words], limit)

    async def inspect(self, kind: str, name: str) -> dict[str, Any] | None:
        outcome = await self.run(kind, "inspect", name)
        return json.loads(outcome.stdout)[0] if outcome.status == 0 else None

    def list_containers(self, *filters: str) -> dict[str, tuple[str, str]]:
        """Return each container's status, such as "up", and claim label, by launch id. Blocks."""
        label = f'index .Labels "{claims.LABEL}"' if self.is_podman else f'.Label "{claims.LABEL}"'
        command = [str(self.path), "ps", "--all"]
        command += [f"--filter={text}" for text in (f"label={self.host_label}", *filters)]
        try:
            result = subprocess.run(
                [*command, f"--format={{{{.Names}}}}|{{{{.Status}}}}|{{{{json ({label})}}}}"],
                capture_output=True,
                text=True,
                errors="replace",
                env=commands.environment(),
                timeout=_LIST_SECONDS,
                check=True,
            )
            rows = (line.split("|", 2) for line in result.stdout.splitlines())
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
        records.write_if_changed(self._folder / f"{engine.path.name}.json", text)

    def list_sandboxes(self) -> Iterator[ObservedSandbox]:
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
                    yield ObservedSandbox(launch_id, claims.parse_label(label), remedy)
