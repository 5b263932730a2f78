"""What the agent remembers across its own restarts. It holds no secret."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rewarm import files, locks
from rewarm.errors import SetupError
from rewarm.machine import boot_id

FORMAT = 1


@dataclass
class Node:
    enrollment_token_id: str
    name: str
    zone: str
    address: str
    pool: str | None = None


@dataclass
class Memory:
    path: Path
    scripts_done: list[str] = field(default_factory=list)
    """In this boot."""
    node: Node | None = None

    @classmethod
    def load(cls, data_dir: Path) -> "Memory":
        path = data_dir / "agent.json"
        if not path.exists():
            return cls(path)
        try:
            stored = json.loads(files.read_text(path, "the agent's state"))
            if stored["format"] > FORMAT:
                raise SetupError(f"{path} has format {stored['format']}; upgrade Rewarm")
            done = list(stored["scripts_done"]) if stored["boot_id"] == boot_id() else []
            return cls(path, done, Node(**stored["node"]) if stored["node"] else None)
        except (ValueError, KeyError, TypeError):
            raise SetupError(f"{path} is damaged; delete it to start afresh") from None

    def save(self) -> None:
        stored = {"format": FORMAT, "boot_id": boot_id(), "scripts_done": self.scripts_done}
        text = json.dumps(stored | {"node": self.node and asdict(self.node)}, indent=2)
        files.write_text(self.path, text + "\n", files.PLAIN)


@contextlib.contextmanager
def exclusively(data_dir: Path) -> Iterator[Memory]:
    """Two agents would run the init scripts twice, and replace each other's node."""
    with locks.held(data_dir / "agent.lock", f"another agent is using {data_dir}"):
        yield Memory.load(data_dir)
