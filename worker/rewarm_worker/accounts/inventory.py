"""What really runs on this host, read from runsc and from container engines."""

import contextlib
import json
import os
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

import tenacity

from rewarm._system import commands
from rewarm._system.machine import boot_id
from rewarm._values.text import shorten
from rewarm_worker import stored
from rewarm_worker.accounts import claims
from rewarm_worker.accounts.claims import Sighting
from rewarm_worker.v1 import Claim

# Tells our containers from all others: its value is the host's folder.
HOST_LABEL = "rewarm.host"
NAME_PREFIX = "rewarm-"
_ENGINE_SECONDS = 20


class InventoryError(Exception):
    """The message says what to repair."""


class RunscState(NamedTuple):
    status: str
    sandbox_pid: int
    claim: Claim | None


class RunscRoot:
    """runsc's own state files. `runsc list` would dial every sandbox, and knows only one build."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._boot_id = boot_id()
        # A running sandbox's label and pid never change, so each file is parsed once.
        self._running: dict[str, tuple[commands.Watched, Sighting]] = {}

    def state_file(self, launch_id: str) -> Path:
        return self.path / f"{launch_id}_sandbox:{launch_id}.state"

    def state(self, launch_id: str) -> RunscState | None:
        """None unless its sandbox's process lives."""
        try:
            state = _read_state(self.state_file(launch_id))
        except stored.Unreadable:
            return None
        return state if state and self._is_alive(state) else None

    def sightings(self) -> list[Sighting]:
        try:
            names = [name for name in os.listdir(self.path) if name.endswith(".state")]  # noqa: PTH208
        except OSError as error:
            message = f"cannot list runsc's sandboxes in {self.path}: {error.strerror}"
            raise InventoryError(f"{message}; make it a folder that this worker can read") from None
        known, running, found = self._running, {}, []
        ended = commands.have_ended(process for process, _ in known.values())
        for name in names:
            if (entry := known.get(name)) and entry[0] not in ended:
                running[name] = entry
                found.append(entry[1])
            elif sighted := self._sight(name):
                pid, sighting = sighted
                found.append(sighting)
                if pid:
                    with contextlib.suppress(OSError):
                        running[name] = commands.Watched(pid), sighting
        self._running = running
        return found

    def _sight(self, name: str) -> tuple[int, Sighting] | None:
        """With a pid of 0 if the file must be read again next time."""
        launch_id, path = name.partition("_sandbox:")[0], self.path / name
        remedy = shlex.join(["runsc", f"--root={self.path}", "delete", "--force", launch_id])
        try:
            state = _read_state(path)
        except stored.Unreadable:
            return 0, Sighting(
                launch_id, None, f"pkill -f {launch_id}; rm {shlex.quote(str(path))}"
            )
        if state is None or not self._is_alive(state):
            return None
        return state.sandbox_pid if state.claim else 0, Sighting(launch_id, state.claim, remedy)

    def _is_alive(self, state: RunscState) -> bool:
        this_boot = state.claim is None or state.claim.boot_id == self._boot_id
        return this_boot and state.sandbox_pid > 0 and commands.is_running(state.sandbox_pid)


class Engine:
    """The containers of podman or Docker."""

    def __init__(self, path: Path, host_folder: Path) -> None:
        self.path = path
        self.host_label = f"{HOST_LABEL}={host_folder}"
        self.is_podman = "podman" in path.resolve().name or "podman" in path.name

    def statuses(self, *filters: str) -> dict[str, tuple[str, str]]:
        """By launch id: the first word of its status, such as "up", and its label."""
        label = f'index .Labels "{claims.LABEL}"' if self.is_podman else f'.Label "{claims.LABEL}"'
        command = [str(self.path), "ps", "--all", f"--filter=label={self.host_label}"]
        command += [f"--filter={each}" for each in filters]
        try:
            listed = subprocess.run(
                [*command, f"--format={{{{.Names}}}}|{{{{.Status}}}}|{{{{json ({label})}}}}"],
                capture_output=True,
                text=True,
                errors="replace",
                env=commands.environment(),
                timeout=_ENGINE_SECONDS,
                check=True,
            )
            rows = (line.split("|", 2) for line in listed.stdout.splitlines())
            return {
                name.removeprefix(NAME_PREFIX): (status.partition(" ")[0].lower(), json.loads(text))
                for name, status, text in rows
            }
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            said = getattr(error, "stderr", None) or type(error).__name__
            raise InventoryError(
                f"`{self.path} ps` fails: {shorten(str(said).strip(), 300)}"
            ) from None

    def sightings(self) -> list[Sighting]:
        """One that is only created counts too: a start that has timed out may yet take effect."""
        return [
            Sighting(launch_id, _claim(label), f"{self.path} rm --force {NAME_PREFIX}{launch_id}")
            for launch_id, (status, label) in self.statuses().items()
            if status not in ("exited", "dead")
        ]


# runsc rewrites the file in place, so a reader can catch it half written.
@tenacity.retry(
    retry=tenacity.retry_if_exception_type(stored.Unreadable),
    stop=tenacity.stop_after_attempt(4),
    wait=tenacity.wait_fixed(0.005),
    reraise=True,
)
def _read_state(path: Path) -> RunscState | None:
    try:
        state = json.loads(path.read_bytes())
        label = (state["spec"].get("annotations") or {}).get(claims.LABEL, "")
        pid = int((state.get("sandbox") or {}).get("pid", 0))
        if (claim := _claim(label)) and not claim.writable_mounts:
            # A label of format 1 does not list them.
            for mount in state["spec"].get("mounts") or ():
                if mount.get("type") == "bind" and "rw" in mount.get("options", ()):
                    claim.writable_mounts.add(path=mount["source"], file_id=mount["source"])
        return RunscState(str(state["status"]), pid, claim)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise stored.Unreadable from None


def _claim(label: str) -> Claim | None:
    with contextlib.suppress(stored.Unreadable):
        return claims.parse(label)
    return None
