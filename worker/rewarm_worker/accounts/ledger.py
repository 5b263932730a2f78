"""The host's folder, which every worker process on it shares.

format              the version of this layout
ledger.lock         held while the accounts are read, and an intent is added
intents/ID.json     a Claim, from before a launch until its sandbox is seen
engines/NAME.json   an Engine that a worker has used, and whose containers therefore count
runsc/              runsc's root

Whoever can still make a launch appear, the worker or the sandbox's shim, has its intent locked.
The kernel drops that with the last of them, which proves the launch dead to any other process.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from rewarm._system import files
from rewarm.errors import FailedPrecondition
from rewarm_worker import stored
from rewarm_worker import v1 as records
from rewarm_worker.accounts import claims
from rewarm_worker.accounts.claims import Accounts, Sighting
from rewarm_worker.accounts.inventory import Engine, InventoryError, RunscRoot
from rewarm_worker.v1 import Claim


class Intent:
    def __init__(self, claim: Claim, path: Path, descriptor: int) -> None:
        self.claim = claim
        self.descriptor = descriptor
        """A process that inherits it holds the room too."""
        self._path = path

    def settle(self) -> None:
        """Its sandbox has been seen, or can no longer appear."""
        self._path.unlink(missing_ok=True)
        os.close(self.descriptor)


class Ledger:
    """Every method blocks, and is safe on any thread."""

    def __init__(self, folder: Path) -> None:
        self.folder = files.make_data_dir(folder, "--host-dir")
        stored.stamp(self.folder, stored.HOST_LAYOUT)
        self._intents, self._engines = self.folder / "intents", self.folder / "engines"
        self.runsc = RunscRoot(self.folder / "runsc")
        for each in (self._intents, self._engines, self.runsc.path):
            files.make_data_dir(each, "--host-dir")
        self._lock = self.folder / "ledger.lock"
        os.close(os.open(self._lock, os.O_CREAT, 0o600))

    def add_engine(self, engine: Engine) -> None:
        text = stored.dumps(records.Engine(path=str(engine.path)))
        stored.write_if_changed(self._engines / f"{engine.path.name}.json", text)

    def read(self) -> Accounts:
        """Writes nothing."""
        try:
            with self._locked(fcntl.LOCK_SH):
                return self._survey()[0]
        except OSError as error:
            return Accounts(trouble=self._unusable(error))

    def admit(self, decide: Callable[[Accounts], Claim]) -> Intent:
        """Make durable the claim that `decide` grants, unless it raises."""
        try:
            with self._locked(fcntl.LOCK_EX):
                accounts, dead = self._survey()
                claim = decide(accounts)
                for path in dead:
                    path.unlink(missing_ok=True)
                return self._write(claim)
        except OSError as error:
            raise FailedPrecondition("HOST_UNFIT", self._unusable(error)) from None

    def forget(self, launch_id: str) -> None:
        """Settle an intent that an earlier process wrote."""
        (self._intents / f"{launch_id}.json").unlink(missing_ok=True)

    @contextlib.contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        with self._lock.open("rb") as lock:
            fcntl.flock(lock, kind)
            yield

    def _survey(self) -> tuple[Accounts, list[Path]]:
        """Also gives the intents of dead launches.

        Intents come first: whatever one has become by the time it is gone, the inventory has it.
        """
        live, dead = [], []
        for path in self._intents.iterdir():
            try:
                with contextlib.suppress(FileNotFoundError), path.open("rb") as stream:
                    is_held = _is_held(stream.fileno())
                    claim = claims.parse(stream.read())
                    live.append(claim) if is_held else dead.append(path)
            except stored.Unreadable as error:
                return Accounts(trouble=_unreadable(path, error, "the accounts are rebuilt")), []
        try:
            return claims.tally(live, [*self.runsc.sightings(), *self._containers()]), dead
        except InventoryError as error:
            return Accounts(trouble=str(error)), []

    def _containers(self) -> Iterator[Sighting]:
        for path in self._engines.glob("*.json"):
            try:
                engine = stored.loads(records.Engine, path.read_bytes())
                yield from Engine(Path(engine.path), self.folder).sightings()
            except stored.Unreadable as error:
                raise InventoryError(_unreadable(path, error, "restart the workers")) from None
            except InventoryError as error:
                remedy = f"mend that, or delete {path} if the engine is gone for good"
                raise InventoryError(f"{error}; {remedy}") from None

    def _write(self, claim: Claim) -> Intent:
        draft, path = self.folder / "intent.draft", self._intents / f"{claim.launch_id}.json"
        with draft.open("w") as stream:
            stream.write(stored.dumps(claim))
            stream.flush()
            os.fsync(stream.fileno())
        descriptor = os.open(draft, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            draft.replace(path)
            stored.sync(self._intents)
        except OSError:
            os.close(descriptor)
            raise
        return Intent(claim, path, descriptor)

    def _unusable(self, error: OSError) -> str:
        where = error.filename or self.folder
        return (
            f"the ledger's {where} is unusable ({error.strerror}); mend that, or restart the worker"
        )


def _unreadable(path: Path, error: stored.Unreadable, then: str) -> str:
    """What a later worker has written is sound, and must stay."""
    remedy = "" if isinstance(error, stored.FromTheFuture) else f"; delete it, and {then}"
    return f"the ledger's {path} {error}{remedy}"


def _is_held(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
