"""Refuses a restart with a flag under which the worker could not reach its sandboxes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rewarm.errors import SetupError
from rewarm_worker.system import file_ops, records
from rewarm_worker.system.sandbox_dir import SandboxDir


def last_value(worker_dir: Path, flag: str) -> str:
    path = worker_dir / flag
    return path.read_text() if path.exists() else ""


def pin(worker_dir: Path, flag: str, value: str) -> None:
    """Save the flag's value. Raise if it has changed while the worker still has a sandbox."""
    path, last = worker_dir / flag, last_value(worker_dir, flag)
    if last not in ("", value) and (sandbox_id := next(_remaining_sandboxes(worker_dir), "")):
        raise SetupError(
            f'--{flag} is {value}, but sandbox "{sandbox_id}" was started with {last}; restart '
            f"with that value and drain the worker, or delete {path} if its sandboxes are gone"
        )
    file_ops.write_if_changed(path, value)


def _remaining_sandboxes(worker_dir: Path) -> Iterator[str]:
    for path in worker_dir.glob("sandboxes/*"):
        # Adoption reports the records that cannot be read.
        with contextlib.suppress(records.Unreadable, OSError):
            record = SandboxDir.load(path).record
            if not record.torn_down:
                yield record.sandbox.sandbox_id
