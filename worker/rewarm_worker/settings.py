"""rewarm-worker's settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cyclopts import Parameter

from rewarm.connection import Connection
from rewarm.logs import Level


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Settings(Connection):
    sandbox_class: Literal["gvisor", "microvm", "container"]
    """The kind of sandbox that this worker is for."""
    worker_id: str | None = None
    """Its id. Default: the host's name."""
    pool: str = "default"
    """Its pool."""
    machine_id: str | None = None
    """The machine that it runs on. Default: the host's name."""
    label: tuple[str, ...] = ()
    """KEY=VALUE, for schedulers to select by. Repeatable."""
    attribute: tuple[str, ...] = ()
    """KEY=VALUE, added to each runtime: snapshots restore only where it is equal. Repeatable."""
    max_sandboxes: int = 0
    """The most sandboxes at once; 0 for no limit."""
    data_dir: Path | None = None
    """Its own folder, which is part of its identity. Default: in your state folder."""
    runsc: Path | None = None
    """gvisor: the runsc for cold starts. Default: the one on PATH."""
    restorable_runsc: tuple[Path, ...] = ()
    """gvisor: another runsc whose snapshots it can restore. Repeatable."""
    vmm: Path | None = None
    """microvm: the VMM's binary."""
    kernel: Path | None = None
    """microvm: the guest's kernel."""
    rootfs: Path | None = None
    """microvm: the guest's root filesystem image."""
    log_level: Level = "info"
    """The least level that is logged."""
