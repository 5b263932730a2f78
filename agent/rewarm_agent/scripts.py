"""Runs the operator's init scripts and health check, however an editor has saved them."""

import contextlib
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rewarm._system import files
from rewarm.errors import SetupError
from rewarm_agent import programs

_SHEBANG = re.compile(r"#![ \t]*(\S+)[ \t]*(.*)")
_POSIX_SHELL = re.compile(r"\b(a|ba|da|k)?sh\b")
# Linux reads this much of a program to find its interpreter.
_HEAD_BYTES = 256


async def run_script(path: Path, limit: float, name: str) -> str:
    """Run a program, and describe its failure. Return "" after a success."""
    try:
        with _prepare_command(path) as command:
            return (await programs.run(command, limit)).describe_error(name)
    except (SetupError, OSError) as error:
        return f"{name[-150:]} cannot run: {str(error)[-500:]}"


@contextlib.contextmanager
def _prepare_command(path: Path) -> Iterator[list[str]]:
    """Yield the command line. For a script with a BOM or CRLF, it runs a cleaned-up copy."""
    head = b""
    # A binary need not be readable, and running a missing program reports that it is missing.
    with contextlib.suppress(OSError), path.open("rb") as stream:
        head = stream.readline(_HEAD_BYTES)
    if head.startswith(b"#!") and b"\r" not in head:
        _parse_interpreter(head.decode(errors="surrogateescape"))
    elif head and not head.startswith(b"\x7fELF"):
        text = files.read_text(path, "the script").lstrip()
        interpreter = _parse_interpreter(text)
        with _copy_privately(path.resolve(), text) as copy:
            # A shell that sources the copy keeps $0, by which scripts find their own folder. But a
            # script that reads BASH_SOURCE may skip its work when it is sourced.
            can_source = _POSIX_SHELL.search(" ".join(interpreter)) and "BASH_SOURCE" not in text
            sourced = ["-c", f". {shlex.quote(str(copy))}", str(path)]
            yield [*interpreter, *(sourced if can_source else [str(copy)])]
        return
    yield [str(path)]


@contextlib.contextmanager
def _copy_privately(path: Path, text: str) -> Iterator[Path]:
    """Yield a copy of the script, beside links to the other files of its folder.

    Scripts load code from their own folder and its parents. Anyone can write to /tmp, so the copy
    keeps its full path, inside a private folder.
    """
    with tempfile.TemporaryDirectory() as root:
        copy = Path(root, *path.parts[1:])
        copy.parent.mkdir(parents=True, exist_ok=True)
        for neighbour in set(path.parent.iterdir()) - {path}:
            copy.with_name(neighbour.name).symlink_to(neighbour)
        copy.write_bytes(text.encode())
        yield copy


def _parse_interpreter(text: str) -> list[str]:
    """Return the program of a #! line, and its one argument if it has one."""
    if not (match := _SHEBANG.match(text)):
        raise SetupError("its first line must name an interpreter, as in #!/bin/sh")
    if not shutil.which(match[1]):
        raise SetupError(f"its first line names {match[1]}, which is not installed")
    return [word for word in (match[1], match[2].strip()) if word]
