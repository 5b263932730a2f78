"""Lists the microVMs of all workers on this host.

Each has a file with its claim, on which its QEMU holds a lock for as long as it runs.
"""

import fcntl
import shlex
from pathlib import Path

from rewarm._system import files
from rewarm_worker.admission import claims
from rewarm_worker.admission.ledger import InventoryError
from rewarm_worker.system import file_ops


class QemuInventory:
    def __init__(self, host_dir: Path) -> None:
        self._folder = files.make_data_dir(host_dir / "qemu", "--host-dir")
        # A label never changes, so each is parsed once.
        self._known: dict[str, claims.ObservedSandbox] = {}

    def claim_file(self, launch_id: str) -> Path:
        return self._folder / launch_id

    def is_running(self, launch_id: str) -> bool:
        try:
            with self.claim_file(launch_id).open("rb") as stream:
                return not file_ops.try_lock(stream.fileno(), fcntl.LOCK_SH)
        except FileNotFoundError:
            return False

    def list_sandboxes(self) -> list[claims.ObservedSandbox]:
        try:
            names = [path.name for path in self._folder.iterdir() if self.is_running(path.name)]
            self._known = {name: self._known.get(name) or self._observe(name) for name in names}
        except FileNotFoundError:
            if self._folder.exists():
                return self.list_sandboxes()
            raise InventoryError(f"{self._folder} is missing; restart the worker") from None
        return list(self._known.values())

    def _observe(self, name: str) -> claims.ObservedSandbox:
        path = self.claim_file(name)
        claim = claims.parse_label(path.read_text(errors="replace"))
        return claims.ObservedSandbox(name, claim, shlex.join(["fuser", "--kill", str(path)]))
