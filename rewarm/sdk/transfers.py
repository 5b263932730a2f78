"""Copies files and folders into and out of a sandbox."""

import contextlib
import errno
import os
import posixpath
import stat
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from google.protobuf.timestamp_pb2 import Timestamp

from rewarm import v1 as pb
from rewarm._values.text import count, format_list, is_utf8, quote
from rewarm.errors import FailedPrecondition
from rewarm.sdk.backends import Backend, closing
from rewarm.sdk.file_streams import read_file, write_file
from rewarm.sdk.references import SandboxRef

MAX_DEPTH = 100
_PAGE_SIZE = 1000
_WITHOUT_SETID = 0o1777


class IncompleteCopy(FailedPrecondition):
    """A copy left out entries whose name or link target is not UTF-8, and copied all the others."""

    def __init__(self, paths: list[str], skipped: list[str]) -> None:
        listed = format_list([quote(path) for path in paths], 5)
        super().__init__(
            "FILE_NAME_NOT_UTF8",
            f"did not copy {count(len(paths), 'path')} whose name or link target is not UTF-8: "
            f"{listed}; rename them, or copy an archive instead",
        )
        self.args = paths, skipped
        self.paths = paths
        """The entries that were left out. A folder stands for its contents too."""
        self.skipped = skipped
        """The special files that were skipped, which the call would have returned."""


def list_folder(backend: Backend, ref: SandboxRef, path: str) -> AsyncIterator[pb.FileInfo]:
    return backend.client.iter_files(**ref, path=path, page_size=_PAGE_SIZE)


@dataclass
class _Transfer:
    backend: Backend
    ref: SandboxRef
    on_progress: Callable[[int], object] | None
    skipped: list[str] = field(default_factory=list, init=False)
    """The devices, sockets and named pipes that were left out."""
    non_utf8: list[str] = field(default_factory=list, init=False)
    """The entries that were left out because the API cannot carry their name or link target."""

    def result(self) -> list[str]:
        """Return the skipped special files. Raise if the copy lacks anything else."""
        if self.non_utf8:
            raise IncompleteCopy(self.non_utf8, self.skipped)
        return self.skipped


@dataclass
class Upload(_Transfer):
    """A copy of local files into a sandbox."""

    user: str

    async def copy(self, source: Path, path: str, depth: int = 0) -> None:
        _check_depth(depth, str(source))
        status = source.lstat()
        if not any(
            is_type(status.st_mode) for is_type in (stat.S_ISDIR, stat.S_ISREG, stat.S_ISLNK)
        ):
            self.skipped.append(str(source))
            return
        if (depth and not is_utf8(source.name)) or (
            stat.S_ISLNK(status.st_mode) and not is_utf8(str(source.readlink()))
        ):
            self.non_utf8.append(str(source))
            return
        if stat.S_ISDIR(status.st_mode):
            made = await self.backend.client.make_directory(**self.ref, path=path)
            for child in sorted(source.iterdir()):
                await self.copy(child, posixpath.join(path, child.name), depth + 1)
            if not made.created:
                return
        try:
            await self._write(source, status, path, self.user or f"{status.st_uid}:{status.st_gid}")
        except FailedPrecondition as error:
            if self.user or error.reason != "FILE_ACCESS_DENIED":
                raise
            # Some mounts have no owners.
            await self._write(source, status, path, "")

    async def _write(self, source: Path, status: os.stat_result, path: str, user: str) -> None:
        """Write a file or a link, or set a folder's mode and owner."""
        mode = stat.S_IMODE(status.st_mode)
        if stat.S_ISDIR(status.st_mode):
            await self.backend.client.make_directory(**self.ref, path=path, mode=mode, user=user)
            return
        seconds, nanos = divmod(status.st_mtime_ns, 10**9)
        header = pb.WriteFileRequest(
            **self.ref,
            path=path,
            user=user,
            modify_time=Timestamp(seconds=seconds, nanos=nanos),
        )
        if stat.S_ISLNK(status.st_mode):
            header.symlink_target = os.readlink(source)  # noqa: PTH115
            await write_file(self.backend, header, b"")
            return
        header.mode = mode
        with source.open("rb") as file:
            await write_file(self.backend, header, file, self.on_progress)


class Download(_Transfer):
    """A copy of a sandbox's files, which are untrusted, to this machine.

    Each local operation takes one checked name, relative to an open folder, and follows no link.
    So no name, link or change during the copy can lead outside the target.
    """

    async def copy(self, path: str, file: pb.FileInfo, target: Path) -> None:
        # Replacing a device or a link, such as /dev/null or /dev/stdout, would damage the host.
        if target.is_symlink() or (target.exists() and not (target.is_file() or target.is_dir())):
            problem = "the target must not be a link, a device, a socket or a named pipe"
            raise FileExistsError(errno.EEXIST, problem, str(target))
        target.parent.mkdir(parents=True, exist_ok=True)
        parent = os.open(target.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            await self._copy(path, file, parent, target, 0)
        finally:
            os.close(parent)

    async def _copy(
        self, path: str, file: pb.FileInfo, parent: int, target: Path, depth: int
    ) -> None:
        _check_depth(depth, path)
        if (depth and file.non_utf8_name) or file.non_utf8_symlink_target:
            self.non_utf8.append(path)
        elif file.type == pb.FILE_TYPE_DIRECTORY:
            await self._copy_folder(path, file, parent, target, depth)
        elif file.type in (pb.FILE_TYPE_REGULAR, pb.FILE_TYPE_SYMLINK):
            with _naming(target):
                await self._replace(path, file, parent, target.name or ".")
        else:
            self.skipped.append(path)

    async def _copy_folder(
        self, path: str, file: pb.FileInfo, parent: int, target: Path, depth: int
    ) -> None:
        name, is_new = target.name or ".", False
        with _naming(target):
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=parent)
                is_new = True
            folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            async for child in list_folder(self.backend, self.ref, path):
                _check_name(child.name, path)
                child_path = posixpath.join(path, child.name)
                await self._copy(child_path, child, folder, target / child.name, depth + 1)
            # An existing folder keeps its mode and owner, which a sandbox must not control.
            if is_new:
                _set_attributes(folder, file)
        finally:
            os.close(folder)

    async def _replace(self, path: str, file: pb.FileInfo, parent: int, name: str) -> None:
        """Write a file or a link under a temporary name, and rename it over whatever has `name`."""
        temporary = f".rewarm-{os.urandom(8).hex()}"
        try:
            if file.type == pb.FILE_TYPE_SYMLINK:
                _create_symlink(file, parent, temporary)
            else:
                await self._create_file(path, file, parent, temporary)
            os.rename(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
        except BaseException:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary, dir_fd=parent)
            raise

    async def _create_file(self, path: str, file: pb.FileInfo, parent: int, name: str) -> None:
        call = read_file(self.backend, pb.ReadFileRequest(**self.ref, path=path))
        with open(name, "xb", opener=partial(os.open, mode=0o600, dir_fd=parent)) as local:  # noqa: ASYNC230
            async with closing(call) as chunks:
                async for chunk in chunks:
                    await self.backend.offload(local.write, chunk)
                    if self.on_progress:
                        self.on_progress(len(chunk))
            local.flush()
            _set_attributes(local.fileno(), file)


@contextlib.contextmanager
def _naming(target: Path) -> Iterator[None]:
    """Put the whole path in an OSError, instead of a relative or a temporary name."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None


def _create_symlink(file: pb.FileInfo, parent: int, name: str) -> None:
    os.symlink(file.symlink_target, name, dir_fd=parent)
    os.utime(name, ns=_times(file), dir_fd=parent, follow_symlinks=False)
    if os.geteuid() == 0:
        with contextlib.suppress(OSError):
            os.chown(name, file.uid, file.gid, dir_fd=parent, follow_symlinks=False)


def _set_attributes(descriptor: int, file: pb.FileInfo) -> None:
    os.utime(descriptor, ns=_times(file))
    os.chmod(descriptor, file.mode & _WITHOUT_SETID)
    if os.geteuid() == 0:
        # A user namespace or a network file system may refuse the owner.
        with contextlib.suppress(OSError):
            os.chown(descriptor, file.uid, file.gid)


def _times(file: pb.FileInfo) -> tuple[int, int]:
    nanoseconds = file.modify_time.seconds * 10**9 + file.modify_time.nanos
    return nanoseconds, nanoseconds


def _check_name(name: str, folder: str) -> None:
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        raise FailedPrecondition(
            "INVALID_FILE_NAME",
            f"the sandbox lists {quote(name)} in {quote(folder)}; no file has such a name",
        )


def _check_depth(depth: int, path: str) -> None:
    if depth > MAX_DEPTH:
        raise FailedPrecondition(
            "FOLDER_TOO_DEEP",
            f"{quote(path)} is more than {MAX_DEPTH} folders deep; copy an archive instead",
        )
