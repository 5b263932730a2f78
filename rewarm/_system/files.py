"""Reading text files in common encodings, and writing files atomically."""

import codecs
import contextlib
import os
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from rewarm._setup_errors import SetupError

MAX_FILE_BYTES = 64 * 2**20
SECRET_MODE, PUBLIC_MODE = 0o600, 0o644


def state_dir() -> Path:
    """Return the default folder for the programs' data."""
    return platformdirs.user_state_path("rewarm")


def expand_home(path: Path) -> Path:
    """Expand ~ to the home folder. `Path.expanduser` would raise for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_stream(stream: BinaryIO, name: str) -> str:
    """Read UTF-8 or, as PowerShell writes, UTF-16. Strip the BOM and normalise newlines."""
    data = bytearray()
    # Read in chunks, since files under /proc/sys refuse one large read.
    while chunk := stream.read(2**16):
        data += chunk
        if len(data) > MAX_FILE_BYTES:
            raise SetupError(f"{name} is larger than {MAX_FILE_BYTES // 2**20} MiB")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise SetupError(f"{name} is not UTF-8 text (byte {error.start})") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, what: str) -> str:
    try:
        with expand_home(path).open("rb") as stream:
            return read_stream(stream, f"{what} {path}")
    except OSError as error:
        raise SetupError(f"cannot read {what} {path}: {error.strerror}") from None


def read_secret(path: Path, what: str) -> str:
    secret = read_text(path, what).strip()
    if not secret:
        raise SetupError(f"{what} {path} is empty")
    return secret


def read_toml(path: Path, what: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, what))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{what} {path} is not valid TOML: {error}") from None


@contextlib.contextmanager
def open_atomic(path: Path, mode: int, *, keep_existing: bool = False) -> Iterator[BinaryIO]:
    """Write a file atomically, so that nobody sees it half written or with a wider mode."""
    try:
        # Renaming over a link, a pipe or /dev/null would replace that, and not write to it.
        if (named := expand_home(path)).exists() and not named.is_file():
            raise SetupError(f"cannot write {path}: it is not a regular file")
        target = Path(os.path.realpath(named))
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            temporary = Path(folder, "draft")
            with temporary.open("wb") as stream:
                os.fchmod(stream.fileno(), mode)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            if keep_existing:
                with contextlib.suppress(FileExistsError):
                    target.hardlink_to(temporary)
            else:
                temporary.replace(target)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def write_text(path: Path, text: str, mode: int, *, keep_existing: bool = False) -> None:
    with open_atomic(path, mode, keep_existing=keep_existing) as stream:
        stream.write(text.encode())


def make_data_dir(path: Path, flag: str = "--data-dir") -> Path:
    """Create the folder if it is missing, and check that it can be written."""
    try:
        path = expand_home(path).resolve()
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise SetupError(
            f"cannot write to the data folder {path}: {error.strerror}; try another {flag}"
        ) from None
    return path
