"""One sandbox's folder, which is all that a restarted worker needs to adopt it.

record.json   SandboxRecord
environment   the env that it was given
earlier-log   the tail of the log from before a suspend or a move
changes       its changed files, during a reboot
original_id   the id of the standby that it was, if any
log, exit...  the shim's files

Any other file is the driver's, the network's or a GPU provider's.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path

from rewarm._values.text import shorten
from rewarm_worker.system import disk, env_file, file_ops, logs, original_id, records, shim
from rewarm_worker.v1 import SandboxRecord

RECORD = "record.json"
_KEPT = RECORD, original_id.NAME, logs.INHERITED, shim.LOG, shim.OLDER_LOG, shim.PRINTED
# Replacing a shorter value would garble a message, and hide nothing.
_SHORTEST_SECRET = 4
_MAX_MESSAGE = 1000
# This is enough padding for an exit code, an end time and a reason.
_SPARE_BYTES = 2048


class SandboxDir:
    def __init__(self, path: Path, record: SandboxRecord) -> None:
        self.path = path
        self.record = record
        self.launch_id = path.name

    @classmethod
    def load(cls, path: Path) -> "SandboxDir":
        record = records.loads(SandboxRecord, (path / RECORD).read_bytes())
        if record.sandbox.launch_id != path.name or not record.sandbox.sandbox_id:
            raise records.Unreadable("is damaged (it lacks its ids)")
        return cls(path, record)

    def save(self) -> None:
        """Write the record, padded so that it can be updated in place on a full disk."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        path, encoded = self.path / RECORD, records.dumps(self.record).encode()
        try:
            file_ops.replace(path, encoded + b" " * _SPARE_BYTES)
        except OSError as error:
            if not (disk.is_full(error) and path.exists() and len(encoded) <= path.stat().st_size):
                raise
            with path.open("r+b", buffering=0) as stream:
                stream.write(encoded.ljust(path.stat().st_size))

    @property
    def env(self) -> dict[str, str]:
        try:
            return env_file.decode((self.path / env_file.NAME).read_bytes())
        except FileNotFoundError:
            return {}

    def save_env(self, env: Mapping[str, str]) -> None:
        file_ops.replace(self.path / env_file.NAME, env_file.encode(env))

    def redact(self, message: str) -> str:
        """Hide the env's values in a message, since another program's error can quote them."""
        return shorten(self._hide_env(message), _MAX_MESSAGE)

    def redact_tail(self, output: str) -> str:
        """Hide the env's values in a command's output, and return the end of it."""
        return self._hide_env(output)[-_MAX_MESSAGE:]

    def _hide_env(self, text: str) -> str:
        for value in sorted(self.env.values(), key=len, reverse=True):
            if len(value) >= _SHORTEST_SECRET:
                text = text.replace(value, "***")
        return text

    def prune(self) -> None:
        """Delete everything except the record, the original id and the log."""
        for path in self.path.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name not in _KEPT:
                path.unlink()
