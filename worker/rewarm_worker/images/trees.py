"""Digests, copies and archives of root file systems.

A restore on other files reports no error, so a snapshot names its tree by digest.
"""

import asyncio
import contextlib
import os
import shutil
import stat
import subprocess
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import zstandard
from blake3 import blake3

from rewarm._system import commands
from rewarm.errors import FailedPrecondition
from rewarm_worker.system import disk

# Every sandbox mounts something over these.
_COVERED = ("proc", "sys", "dev")
_TAR = ("tar", "--numeric-owner", "--xattrs", "--xattrs-include=*", "--file=-")
_COPY_SECONDS = 3600


class _Entry(NamedTuple):
    name: str
    mode: int
    uid: int
    gid: int
    size: int
    modified: int
    """In seconds, which every file system keeps."""
    version: tuple[int, int]
    """Its inode and ctime, which change whenever its content does."""


def digest(root: Path) -> str:
    """Digest the names, modes, owners and contents of a tree, and its files' times. It blocks."""
    return _digest(root, _entries(root))


def format_1_digest(root: Path) -> str:
    """Digest a tree as snapshots of format 1 do: its links and non-empty files alone. It blocks."""
    return _format_1_digest(root, _entries(root))


async def copy(source: Path, target: Path) -> None:
    target.mkdir()
    wanted = [path for path in source.iterdir() if not _is_covered(path.name, path.lstat().st_mode)]
    if wanted:
        command: list[str | Path] = ["cp", "--archive", "--reflink=auto", *wanted, target]
        if problem := (await commands.run(command, _COPY_SECONDS)).describe_error("cp"):
            disk.check_output(problem, "copy spec.rootfs")
            raise FailedPrecondition("HOST_UNFIT", f"cannot copy spec.rootfs: {problem}")
    found = source.stat()
    os.chown(target, found.st_uid, found.st_gid)
    shutil.copymode(source, target)


async def pack(tree: Path, archive: Path) -> None:
    """Write the tree as a tar file, compressed with zstd."""
    packer = zstandard.ZstdCompressor(level=1, threads=-1, write_checksum=True)
    with archive.open("wb") as packed:
        flags = ["--create", "--format=posix", "--sparse", "."]
        await _run_tar(tree, flags, lambda _, stdout: packer.copy_stream(stdout, packed))


async def unpack(archive: Path, tree: Path) -> bool:
    """Extract what `pack` wrote. False if the archive is damaged; a failing disk raises."""

    def feed(stdin: IO[bytes], _: IO[bytes]) -> None:
        with stdin, archive.open("rb") as packed:
            zstandard.ZstdDecompressor().copy_stream(packed, stdin)

    # Checked first, so that whatever tar then complains of is the disk's fault.
    if not await asyncio.to_thread(_is_intact, archive):
        return False
    tree.mkdir()
    await _run_tar(tree, ["--extract", "--same-permissions"], feed)
    return True


def _is_intact(archive: Path) -> bool:
    unpacker = zstandard.ZstdDecompressor().decompressobj()
    with archive.open("rb") as packed, contextlib.suppress(zstandard.ZstdError):
        # Small pieces, since each can unpack to thousands of times its size.
        while piece := packed.read(4096):
            unpacker.decompress(piece)
    return unpacker.eof


async def _run_tar(
    tree: Path, flags: Sequence[str], pump: Callable[[IO[bytes], IO[bytes]], object]
) -> None:
    """Run tar in the tree, while `pump` writes its input or reads its output on a thread."""
    with (
        TemporaryFile() as complaints,
        subprocess.Popen(  # noqa: ASYNC220
            [*_TAR, *flags],
            cwd=tree,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=complaints,
            env=commands.child_env(),
        ) as tar,
    ):
        assert tar.stdin
        assert tar.stdout
        try:
            await asyncio.to_thread(pump, tar.stdin, tar.stdout)
        except BrokenPipeError:
            pass  # It has given up, and its status says why.
        except BaseException:
            tar.kill()
            raise
        if status := await commands.wait_for_exit(tar):
            said = os.pread(complaints.fileno(), 500, 0).decode(errors="replace")
            disk.check_output(said, "unpack the root file system")
            raise OSError(commands.CommandResult(status, "", said).describe_error("tar"))


# Only an unchanged tree has the same entries, so each of these reads its files once.
@lru_cache(8)
def _digest(root: Path, entries: tuple[_Entry, ...]) -> str:
    whole = blake3()
    for name, mode, uid, gid, _, modified, _ in entries:
        facts = os.fsencode(name), mode, uid, gid, modified if stat.S_ISREG(mode) else 0
        whole.update(b"%b\0%o %d %d %d\0%b" % (*facts, _content_digest(root / name, mode)))
    return f"b3-{whole.hexdigest(16)}"


@lru_cache(8)
def _format_1_digest(root: Path, entries: tuple[_Entry, ...]) -> str:
    whole = blake3()
    for name, mode, _, _, size, _, _ in entries:
        if size and not stat.S_ISDIR(mode):
            content = _content_digest(root / name, mode)
            whole.update(b"%b\0%o\0%b" % (os.fsencode(name), mode, content))
    return f"blake3:{whole.hexdigest()}"


def _content_digest(path: Path, mode: int) -> bytes:
    content = blake3()
    if stat.S_ISREG(mode):
        content.update_mmap(path)
    elif stat.S_ISLNK(mode):
        content.update(bytes(path.readlink()))
    return content.digest()


def _entries(root: Path) -> tuple[_Entry, ...]:
    return _entry("", root.stat()), *sorted(_walk(str(root), ""))


def _walk(folder: str, prefix: str) -> Iterator[_Entry]:
    """Devices, pipes and sockets do not count: a sandbox does not open the host's."""
    with os.scandir(folder) as listing:
        for child in listing:
            name, found = prefix + child.name, child.stat(follow_symlinks=False)
            if stat.S_ISDIR(found.st_mode) and not _is_covered(name, found.st_mode):
                yield _entry(name, found)
                yield from _walk(child.path, f"{name}/")
            elif stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode):
                yield _entry(name, found)


def _entry(name: str, found: os.stat_result) -> _Entry:
    times = found.st_mtime_ns // 10**9, (found.st_ino, found.st_ctime_ns)
    return _Entry(name, found.st_mode, found.st_uid, found.st_gid, found.st_size, *times)


def _is_covered(name: str, mode: int) -> bool:
    return name in _COVERED and stat.S_ISDIR(mode)
