"""The id under which the host knows a sandbox: in its runtime, its cgroup and its network.

That is the name of its folder, unless it began as a standby. A claim renames the standby's folder
to the launch's id, but its runtime, cgroup and network keep the standby's id.
"""

from pathlib import Path

NAME = "original_id"


def save(folder: Path, original_id: str) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / NAME).write_text(original_id)


def read(folder: Path) -> str:
    try:
        return (folder / NAME).read_text() or folder.name
    except OSError:
        return folder.name
