"""One sandbox's folder, which is all that a restarted worker needs to adopt it.

record.json   SandboxRecord
environment   the env that it was given, as NAME=VALUE ended by NUL
log, exit...  its shim's
config.json   runsc's spec
lower...      its overlay's
checkpoint/   the shim of a checkpoint under way, and its image
"""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from rewarm._values.text import shorten
from rewarm_worker import disk, stored
from rewarm_worker.sandboxes import shim
from rewarm_worker.sandboxes.supervised import Supervised
from rewarm_worker.v1 import SandboxRecord

RECORD, ENVIRONMENT = "record.json", "environment"
# Replacing a shorter value would garble a message, and hide nothing.
_SHORTEST_SECRET = 4
# Enough for an exit code, an end time and a reason.
_SPARE_BYTES = 2048


class Folder:
    def __init__(self, path: Path, record: SandboxRecord) -> None:
        self.path = path
        self.record = record
        self.launch_id = path.name
        self.process = Supervised(path)

    @classmethod
    def load(cls, path: Path) -> "Folder":
        record = stored.loads(SandboxRecord, (path / RECORD).read_bytes())
        if record.sandbox.launch_id != path.name or not record.sandbox.sandbox_id:
            raise stored.Unreadable("is damaged (it lacks its ids)")
        return cls(path, record)

    def save(self) -> None:
        """Write the record with room to spare, so that a full disk can take it in place."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        path, encoded = self.path / RECORD, stored.dumps(self.record).encode()
        try:
            stored.replace(path, encoded + b" " * _SPARE_BYTES)
        except OSError as error:
            if not (disk.is_full(error) and path.exists() and len(encoded) <= path.stat().st_size):
                raise
            with path.open("r+b", buffering=0) as stream:
                stream.write(encoded.ljust(path.stat().st_size))

    @property
    def env(self) -> dict[str, str]:
        try:
            return decode_env((self.path / ENVIRONMENT).read_bytes())
        except FileNotFoundError:
            return {}

    def save_env(self, env: Mapping[str, str]) -> None:
        text = "".join(f"{name}={value}\0" for name, value in sorted(env.items()))
        stored.replace(self.path / ENVIRONMENT, text.encode())

    def without_secrets(self, message: str) -> str:
        """Another program's complaint can quote the env."""
        for value in sorted(self.env.values(), key=len, reverse=True):
            if len(value) >= _SHORTEST_SECRET:
                message = message.replace(value, "***")
        return shorten(message, 1000)

    def empty(self) -> None:
        """Leave only the record and the log."""
        for path in self.path.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name not in (RECORD, shim.LOG, shim.OLDER_LOG, shim.PRINTED):
                path.unlink()


def decode_env(encoded: bytes) -> dict[str, str]:
    return parse_env(filter(None, encoded.decode().split("\0")))


def parse_env(entries: Iterable[str]) -> dict[str, str]:
    """Each is NAME=VALUE."""
    return {name: value for name, _, value in (each.partition("=") for each in entries)}
