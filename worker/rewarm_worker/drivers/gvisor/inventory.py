"""Lists the gVisor sandboxes of all workers on this host, from runsc's state files."""

import contextlib
import json
import os
import shlex
from pathlib import Path
from typing import NamedTuple

import tenacity

from rewarm._system import commands, files
from rewarm._system.machine import boot_id
from rewarm_worker.admission import claims
from rewarm_worker.admission.ledger import InventoryError
from rewarm_worker.system import records
from rewarm_worker.v1 import Claim


class RunscState(NamedTuple):
    status: str
    sandbox_pid: int
    claim: Claim | None


class RunscRoot:
    """Reads runsc's root folder. `runsc list` would dial every sandbox, and knows one build."""

    def __init__(self, host_dir: Path) -> None:
        self.path = files.make_data_dir(host_dir / "runsc", "--host-dir")
        self._boot_id = boot_id()
        # A running sandbox's label and pid never change, so each file is parsed once.
        self._running: dict[str, tuple[commands.ProcessHandle, claims.ObservedSandbox]] = {}

    def state_file(self, launch_id: str) -> Path:
        return self.path / f"{launch_id}_sandbox:{launch_id}.state"

    def read_state(self, launch_id: str) -> RunscState | None:
        """Return the sandbox's state, or None unless its process is alive."""
        try:
            state = _parse_state(self.state_file(launch_id))
        except records.Unreadable:
            return None
        return state if state and self._is_alive(state) else None

    def remove_files(self, launch_id: str) -> None:
        """Delete what a killed runsc has left of a sandbox that has ended."""
        for path in self.path.glob(f"*{launch_id}[._]*"):
            path.unlink(missing_ok=True)

    def list_sandboxes(self) -> list[claims.ObservedSandbox]:
        try:
            names = [name for name in os.listdir(self.path) if name.endswith(".state")]  # noqa: PTH208
        except OSError as error:
            message = f"cannot list runsc's sandboxes in {self.path}: {error.strerror}"
            raise InventoryError(f"{message}; make it a folder that this worker can read") from None
        cached, running, sandboxes = self._running, {}, []
        ended = commands.find_exited(process for process, _ in cached.values())
        for name in names:
            if (entry := cached.get(name)) and entry[0] not in ended:
                running[name] = entry
                sandboxes.append(entry[1])
            elif observed := self._observe(name):
                pid, sandbox = observed
                sandboxes.append(sandbox)
                if pid:
                    with contextlib.suppress(OSError):
                        running[name] = commands.ProcessHandle(pid), sandbox
        self._running = running
        return sandboxes

    def _observe(self, name: str) -> tuple[int, claims.ObservedSandbox] | None:
        """Return a live sandbox and its pid, which is 0 if the file must be read again."""
        launch_id, path = name.partition("_sandbox:")[0], self.path / name
        try:
            state = _parse_state(path)
        except records.Unreadable:
            remedy = f"pkill -f {launch_id}; rm {shlex.quote(str(path))}"
            return 0, claims.ObservedSandbox(launch_id, None, remedy)
        if state is None or not self._is_alive(state):
            return None
        remedy = shlex.join(["runsc", f"--root={self.path}", "delete", "--force", launch_id])
        pid = state.sandbox_pid if state.claim else 0
        return pid, claims.ObservedSandbox(launch_id, state.claim, remedy)

    def _is_alive(self, state: RunscState) -> bool:
        is_this_boot = state.claim is None or state.claim.boot_id == self._boot_id
        return is_this_boot and state.sandbox_pid > 0 and commands.is_running(state.sandbox_pid)


# runsc rewrites the file in place, so a reader can catch it half written.
@tenacity.retry(
    retry=tenacity.retry_if_exception_type(records.Unreadable),
    stop=tenacity.stop_after_attempt(4),
    wait=tenacity.wait_fixed(0.005),
    reraise=True,
)
def _parse_state(path: Path) -> RunscState | None:
    try:
        state = json.loads(path.read_bytes())
        label = (state["spec"].get("annotations") or {}).get(claims.LABEL, "")
        pid = int((state.get("sandbox") or {}).get("pid", 0))
        if (claim := claims.parse_label(label)) and not claim.writable_mounts:
            # A label of format 1 does not list the writable mounts.
            for mount in state["spec"].get("mounts") or ():
                if mount.get("type") == "bind" and "rw" in mount.get("options", ()):
                    claim.writable_mounts.add(path=mount["source"], file_id=mount["source"])
        return RunscState(str(state["status"]), pid, claim)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise records.Unreadable from None
