"""What the agent remembers across its own restarts. It holds no secret."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rewarm._system import files, locks
from rewarm._system.machine import boot_id
from rewarm.errors import SetupError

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
            match stored:
                case {"format": int(found)} if found > FORMAT:
                    fault = f"has format {found}, and this agent reads up to {FORMAT}"
                    raise SetupError(f"{path} {fault}: upgrade Rewarm")
                case {"format": 1, "boot_id": str(boot), "scripts_done": list(done), "node": node}:
                    return cls(path, _texts(done) if boot == boot_id() else [], _node(node))
        except (ValueError, TypeError, RecursionError):
            pass
        raise SetupError(f"{path} is damaged; delete it to start afresh")

    def save(self) -> None:
        stored = {"format": FORMAT, "boot_id": boot_id(), "scripts_done": self.scripts_done}
        text = json.dumps(stored | {"node": self.node and asdict(self.node)}, indent=2)
        files.write_text(self.path, text + "\n", files.PLAIN)


def _node(stored: Any) -> Node | None:
    if stored is None:
        return None
    node = Node(**stored)
    _texts([node.enrollment_token_id, node.name, node.zone, node.address])
    _texts([] if node.pool is None else [node.pool])
    return node


def _texts(values: list[Any]) -> list[str]:
    if not all(isinstance(each, str) for each in values):
        raise TypeError
    return values


@contextlib.contextmanager
def exclusively(data_dir: Path) -> Iterator[Memory]:
    """Two agents would run the init scripts twice, and replace each other's node."""
    with locks.held(data_dir / "agent.lock", f"another agent is using {data_dir}"):
        yield Memory.load(data_dir)
