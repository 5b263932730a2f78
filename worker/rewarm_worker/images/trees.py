"""Digests, copies and archives of root file systems.

No runtime notices a restore onto different files, so a snapshot names its tree by digest.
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
from rewarm._values.text import is_utf8
from rewarm.errors import FailedPrecondition
from rewarm_worker.system import disk

# Every sandbox mounts something over these.
_MOUNT_POINTS = ("proc", "sys", "dev")
_TAR = ("tar", "--numeric-owner", "--xattrs", "--xattrs-include=*", "--file=-")
_COPY_SECONDS = 3600
# Each one is an argument of init.
_MAX_FIFOS = 256


class _Entry(NamedTuple):
    name: str
    mode: int
    uid: int
    gid: int
    size: int
    modified: int
    """The mtime in whole seconds, which every file system preserves."""
    version: tuple[int, int]
    """The inode and ctime, which change whenever the content does."""


def digest(root: Path) -> str:
    """Digest the names, modes, owners and contents of a tree, and its files' times. It blocks."""
    return _digest(root, _entries(root))


def format_1_digest(root: Path) -> str:
    """Digest a tree as snapshots of format 1 do, over only its links and non-empty files."""
    return _format_1_digest(root, _entries(root))


def list_fifos(root: Path) -> list[str]:
    """Return the first named pipes of a tree, as absolute paths in it. It blocks."""
    paths = (Path(folder, name) for folder, _, names in os.walk(root) for name in names)
    fifos = (f"/{path.relative_to(root)}" for path in paths if stat.S_ISFIFO(path.lstat().st_mode))
    return sorted(filter(is_utf8, fifos))[:_MAX_FIFOS]


async def copy(source: Path, target: Path) -> None:
    target.mkdir()
    if children := [p for p in source.iterdir() if not _is_mount_point(p.name, p.lstat().st_mode)]:
        command: list[str | Path] = ["cp", "--archive", "--reflink=auto", *children, target]
        if problem := (await commands.run(command, _COPY_SECONDS)).describe_error("cp"):
            disk.check_not_full(problem, "copy spec.rootfs")
            raise FailedPrecondition("HOST_UNFIT", f"cannot copy spec.rootfs: {problem}")
    info = source.stat()
    os.chown(target, info.st_uid, info.st_gid)
    shutil.copymode(source, target)


async def pack(tree: Path, archive: Path) -> None:
    """Write the tree as a tar file, compressed with zstd."""
    packer = zstandard.ZstdCompressor(level=1, threads=-1, write_checksum=True)
    with archive.open("wb") as packed:
        flags = ["--create", "--format=posix", "--sparse", "."]
        await _run_tar(tree, flags, lambda _, stdout: packer.copy_stream(stdout, packed))


async def unpack(archive: Path, tree: Path) -> bool:
    """Extract what `pack` wrote. Return False if the archive is damaged; raise on disk errors."""

    def feed(stdin: IO[bytes], _: IO[bytes]) -> None:
        with stdin, archive.open("rb") as packed:
            zstandard.ZstdDecompressor().copy_stream(packed, stdin)

    # Verify the archive first, so that any error from tar is a disk error.
    if not await asyncio.to_thread(_is_intact, archive):
        return False
    tree.mkdir()
    await _run_tar(tree, ["--extract", "--same-permissions"], feed)
    return True


def _is_intact(archive: Path) -> bool:
    unpacker = zstandard.ZstdDecompressor().decompressobj()
    with archive.open("rb") as packed, contextlib.suppress(zstandard.ZstdError):
        # Read small pieces, since each can expand to thousands of times its size.
        while piece := packed.read(4096):
            unpacker.decompress(piece)
    return unpacker.eof


async def _run_tar(
    tree: Path, flags: Sequence[str], pump: Callable[[IO[bytes], IO[bytes]], object]
) -> None:
    """Run tar in the tree, while `pump` writes its input or reads its output on a thread."""
    with (
        TemporaryFile() as stderr,
        subprocess.Popen(  # noqa: ASYNC220
            [*_TAR, *flags],
            cwd=tree,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env=commands.child_env(),
        ) as tar,
    ):
        assert tar.stdin
        assert tar.stdout
        try:
            await asyncio.to_thread(pump, tar.stdin, tar.stdout)
        except BrokenPipeError:
            pass  # tar has exited, and its status says why.
        except BaseException:
            tar.kill()
            raise
        if status := await commands.wait_for_exit(tar):
            output = os.pread(stderr.fileno(), 500, 0).decode(errors="replace")
            disk.check_not_full(output, "unpack the root file system")
            raise OSError(commands.CommandResult(status, "", output).describe_error("tar"))


# The entries change whenever the tree does, so caching by them avoids rereading unchanged files.
@lru_cache(8)
def _digest(root: Path, entries: tuple[_Entry, ...]) -> str:
    hasher = blake3()
    for name, mode, uid, gid, _, modified, _ in entries:
        facts = os.fsencode(name), mode, uid, gid, modified if stat.S_ISREG(mode) else 0
        hasher.update(b"%b\0%o %d %d %d\0%b" % (*facts, _content_digest(root / name, mode)))
    return f"b3-{hasher.hexdigest(16)}"


@lru_cache(8)
def _format_1_digest(root: Path, entries: tuple[_Entry, ...]) -> str:
    hasher = blake3()
    for name, mode, _, _, size, _, _ in entries:
        if size and not stat.S_ISDIR(mode):
            content = _content_digest(root / name, mode)
            hasher.update(b"%b\0%o\0%b" % (os.fsencode(name), mode, content))
    return f"blake3:{hasher.hexdigest()}"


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
    """Yield a folder's entries, except devices, pipes and sockets, which no sandbox opens."""
    with os.scandir(folder) as listing:
        for child in listing:
            name, info = prefix + child.name, child.stat(follow_symlinks=False)
            if stat.S_ISDIR(info.st_mode) and not _is_mount_point(name, info.st_mode):
                yield _entry(name, info)
                yield from _walk(child.path, f"{name}/")
            elif stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode):
                yield _entry(name, info)


def _entry(name: str, info: os.stat_result) -> _Entry:
    times = info.st_mtime_ns // 10**9, (info.st_ino, info.st_ctime_ns)
    return _Entry(name, info.st_mode, info.st_uid, info.st_gid, info.st_size, *times)


def _is_mount_point(name: str, mode: int) -> bool:
    return name in _MOUNT_POINTS and stat.S_ISDIR(mode)
