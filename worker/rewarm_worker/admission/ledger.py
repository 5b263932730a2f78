"""The ledger of claims, kept in a folder that all workers on the host share.

format              the version of this layout
ledger.lock         held while the claims are read and an intent is added
intents/ID.json     a Claim, from before a launch until an inventory lists its sandbox
claimed/ID          the Claim of the launch that took this standby, since a label cannot change

Each driver's inventory keeps a folder there too.

The worker and the sandbox's shim hold a lock on the intent, since either can still start the
sandbox. The kernel drops the lock when both have exited, so an unlocked intent is a dead launch.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Protocol

from rewarm._system import files
from rewarm.errors import FailedPrecondition
from rewarm_worker.admission import claims
from rewarm_worker.system import file_ops, records
from rewarm_worker.v1 import Claim


class InventoryError(Exception):
    """A driver cannot list its sandboxes. The message says what to repair."""


class Inventory(Protocol):
    def list_sandboxes(self) -> Iterable[claims.ObservedSandbox]:
        """List one driver's live sandboxes on this host, whichever worker started them."""


class Intent(NamedTuple):
    """A claim in the ledger, which holds a sandbox's capacity while no inventory lists it."""

    claim: Claim
    path: Path
    descriptor: int
    """The locked file. A process that inherits it keeps the capacity claimed."""

    def release(self) -> None:
        """Remove the intent, once its sandbox is in the inventory or can never start."""
        self.path.unlink(missing_ok=True)
        os.close(self.descriptor)


class Ledger:
    """The host's claims. Every method blocks, and is thread-safe."""

    def __init__(self, folder: Path, inventories: Iterable[Callable[[Path], Inventory]]) -> None:
        """Open the host's folder, and each driver's inventory in it."""
        self.folder = files.make_data_dir(folder, "--host-dir")
        records.ensure_layout(self.folder, records.HOST_LAYOUT)
        self._intents = files.make_data_dir(self.folder / "intents", "--host-dir")
        self._claimed_dir = files.make_data_dir(self.folder / "claimed", "--host-dir")
        # These files never change, so each is parsed once.
        self._claimed: dict[str, Claim] = {}
        self._inventories = [open_inventory(self.folder) for open_inventory in inventories]
        self._lock = self.folder / "ledger.lock"
        os.close(os.open(self._lock, os.O_CREAT, 0o600))

    def read(self) -> claims.HostUsage:
        """Return the host's usage, without writing anything."""
        try:
            with self._locked(fcntl.LOCK_SH):
                return self._scan()[0]
        except OSError as error:
            return claims.HostUsage(problem=self._describe_unusable(error))

    def admit(self, decide: Callable[[claims.HostUsage], Claim]) -> Intent:
        """Call `decide` under the host's lock, and persist the claim that it returns."""
        try:
            with self._locked(fcntl.LOCK_EX):
                usage, dead = self._scan()
                claim = decide(usage)
                for path in dead:
                    path.unlink(missing_ok=True)
                return self._write(claim)
        except OSError as error:
            raise FailedPrecondition("HOST_UNFIT", self._describe_unusable(error)) from None

    def claim_standby(self, standby_id: str, intent: Intent) -> None:
        """Count a standby as the intent's sandbox, for as long as it runs."""
        (self._claimed_dir / standby_id).hardlink_to(intent.path)

    def remove_intent(self, launch_id: str) -> None:
        """Remove an intent that an earlier worker process wrote."""
        (self._intents / f"{launch_id}.json").unlink(missing_ok=True)

    @contextlib.contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        with self._lock.open("rb") as lock:
            fcntl.flock(lock, kind)
            yield

    def _scan(self) -> tuple[claims.HostUsage, list[Path]]:
        """Return the host's usage, and the files of dead launches.

        Intents are read first, so one that is released meanwhile is found in the inventory.
        """
        live, dead = [], []
        for path in self._intents.iterdir():
            try:
                with contextlib.suppress(FileNotFoundError), path.open("rb") as stream:
                    is_held = not file_ops.try_lock(stream.fileno(), fcntl.LOCK_SH)
                    claim = claims.parse(stream.read())
                    live.append(claim) if is_held else dead.append(path)
            except records.Unreadable as error:
                problem = describe_unreadable(path, error, "the ledger is rebuilt")
                return claims.HostUsage(problem=problem), []
        try:
            claimed = self._read_claimed()
            observed = (inventory.list_sandboxes() for inventory in self._inventories)
            usage = claims.compute_usage(live, chain.from_iterable(observed), claimed)
        except InventoryError as error:
            return claims.HostUsage(problem=str(error)), []
        ended = claimed.keys() - usage.original_ids.values()
        return usage, [*dead, *(self._claimed_dir / name for name in ended)]

    def _read_claimed(self) -> dict[str, Claim]:
        known, claimed = self._claimed, {}
        for name in os.listdir(self._claimed_dir):  # noqa: PTH208
            try:
                claim = known.get(name) or claims.parse((self._claimed_dir / name).read_bytes())
            except records.Unreadable as error:
                then = "its sandbox's capacity counts as free"
                problem = describe_unreadable(self._claimed_dir / name, error, then)
                raise InventoryError(problem) from None
            claimed[name] = claim
        self._claimed = claimed
        return claimed

    def _write(self, claim: Claim) -> Intent:
        """Write an intent. A loss of power may lose it, with its launch, but cannot damage it."""
        draft, path = self.folder / "intent.draft", self._intents / f"{claim.launch_id}.json"
        with draft.open("w") as stream:
            stream.write(records.dumps(claim))
            stream.flush()
            os.fsync(stream.fileno())
        descriptor = os.open(draft, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            draft.replace(path)
        except OSError:
            os.close(descriptor)
            raise
        return Intent(claim, path, descriptor)

    def _describe_unusable(self, error: OSError) -> str:
        problem = f"the ledger's {error.filename or self.folder} is unusable ({error.strerror})"
        return f"{problem}; fix that, or restart the worker"


def describe_unreadable(path: Path, error: records.Unreadable, then: str) -> str:
    """Describe an unreadable file. Advise deleting it, unless a newer worker wrote it."""
    remedy = "" if isinstance(error, records.NewerFormat) else f"; delete it, and {then}"
    return f"the ledger's {path} {error}{remedy}"
