"""File locks that keep a second daemon out of a folder."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from rewarm.errors import SetupError


@contextlib.contextmanager
def acquire(path: Path, refusal: str) -> Iterator[None]:
    """Hold a file lock. If it is taken, raise SetupError with the message `refusal` at once."""
    with path.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(refusal) from None
        yield
