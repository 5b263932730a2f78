"""The files of a sandbox."""

import builtins
import os
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import IO

from rewarm import v1 as pb
from rewarm._values.messages import build
from rewarm._values.text import quote
from rewarm.errors import FailedPrecondition, NotFound, ResourceExhausted
from rewarm.sdk import file_streams, transfers
from rewarm.sdk.arguments import AnyPath, to_user
from rewarm.sdk.backends import Backend, closing
from rewarm.sdk.data import Data
from rewarm.sdk.references import SandboxRef

MAX_BYTES = 64 * 2**20


class AsyncFiles:
    """A sandbox's files. A relative path starts at the sandbox's working directory.

    >>> _ = box.files.write("/tmp/notes/today", "warm")
    >>> box.files.read("/tmp/notes/today")
    'warm'
    >>> [file.name for file in box.files.list("/tmp/notes")]
    ['today']
    >>> box.files.remove("/tmp/notes", recursive=True)
    True
    """

    def __init__(self, backend: Backend, ref: SandboxRef) -> None:
        self._backend, self._client = backend, backend.client
        self._ref = ref

    async def write(
        self, path: AnyPath, data: Data, *, mode: int | None = None, user: str | int = ""
    ) -> pb.FileInfo:
        """Write text, bytes, a file object or chunks of bytes, and create missing folders.

        The file is written whole or not at all. `user` is its owner, as USER or USER:GROUP.

        >>> box.files.write("/tmp/hello", "#!/bin/sh\\necho hello", mode=0o755).size_bytes
        20
        """
        header = build(
            pb.WriteFileRequest, **self._ref, path=os.fspath(path), mode=mode, user=to_user(user)
        )
        return await file_streams.write_file(self._backend, header, data)

    async def read(self, path: AnyPath, *, max_bytes: int = MAX_BYTES) -> str:
        """Return a file's text. Raise `UnicodeDecodeError` unless it is UTF-8."""
        return (await self.read_bytes(path, max_bytes=max_bytes)).decode()

    async def read_bytes(self, path: AnyPath, *, max_bytes: int = MAX_BYTES) -> bytes:
        """Return a file's bytes. Raise `ResourceExhausted` if there are more than `max_bytes`."""
        contents = bytearray()
        async with closing(self.stream(path)) as chunks:
            async for chunk in chunks:
                contents += chunk
                if len(contents) > max_bytes:
                    raise ResourceExhausted(
                        "FILE_TOO_LARGE",
                        f"{quote(os.fspath(path))} has more than {max_bytes:,} bytes; "
                        "raise max_bytes, or use stream(), read_into() or download()",
                    )
        return bytes(contents)

    async def read_into(self, path: AnyPath, file: IO[bytes]) -> None:
        """Copy a file of any size into a buffered binary file object."""
        async with closing(self.stream(path)) as chunks:
            async for chunk in chunks:
                await self._backend.offload(file.write, chunk)

    async def stream(self, path: AnyPath, *, offset: int = 0) -> AsyncGenerator[bytes, None]:
        """Yield a file of any size in chunks, after skipping `offset` bytes."""
        request = build(pb.ReadFileRequest, **self._ref, path=os.fspath(path), offset=offset)
        async with closing(file_streams.read_file(self._backend, request)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def list(self, path: AnyPath = ".") -> AsyncGenerator[pb.FileInfo, None]:
        """Yield a folder's entries, sorted by name. The sandbox chooses the names: escape them."""
        async for file in transfers.list_folder(self._backend, self._ref, os.fspath(path)):
            yield file

    async def stat(self, path: AnyPath, *, follow_symlink: bool = False) -> pb.FileInfo:
        """Describe a file. Raise `NotFound` if it does not exist."""
        response = await self._client.stat_file(
            **self._ref, path=os.fspath(path), follow_symlink=follow_symlink
        )
        return response.file

    async def exists(self, path: AnyPath) -> bool:
        """Return whether the path exists, after following symbolic links."""
        try:
            await self.stat(path, follow_symlink=True)
        except (NotFound, FailedPrecondition) as error:
            if error.reason in ("FILE_NOT_FOUND", "NOT_A_DIRECTORY", "SYMLINK_LOOP"):
                return False
            raise
        return True

    async def mkdir(self, path: AnyPath, *, mode: int | None = None, user: str | int = "") -> bool:
        """Create a folder and its missing parents, and return whether it is new."""
        response = await self._client.make_directory(
            **self._ref, path=os.fspath(path), mode=mode, user=to_user(user)
        )
        return response.created

    async def move(self, path: AnyPath, new_path: AnyPath) -> None:
        """Rename a file or a folder. A file at `new_path` is replaced."""
        await self._client.move_file(
            **self._ref, path=os.fspath(path), new_path=os.fspath(new_path)
        )

    async def remove(self, path: AnyPath, *, recursive: bool = False) -> bool:
        """Remove a file or a folder, and return whether it existed."""
        response = await self._client.remove_file(
            **self._ref, path=os.fspath(path), recursive=recursive
        )
        return response.removed

    async def upload(
        self,
        local_path: AnyPath,
        path: AnyPath,
        *,
        user: str | int = "",
        follow_symlink: bool = False,
        on_progress: Callable[[int], object] | None = None,
    ) -> builtins.list[str]:
        """Copy a local file or folder to exactly `path`. Return the special files that it skipped.

        Modes, numeric owners, files' times and symbolic links are kept. An existing folder is
        merged into, and keeps its own mode and owner. If any name or link target is not UTF-8,
        the rest is copied, and then `IncompleteCopy` is raised.

        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "note").write_text("warm")
        ...     skipped = box.files.upload(folder, "/tmp/notes")
        >>> box.files.read("/tmp/notes/note")
        'warm'

        Args:
            user: The owner to give everything instead, as USER or USER:GROUP.
            follow_symlink: If `local_path` is a symbolic link, copy what it points to.
            on_progress: Called with the size of each chunk.
        """
        upload = transfers.Upload(self._backend, self._ref, on_progress, to_user(user))
        source = Path(os.path.realpath(local_path, strict=True) if follow_symlink else local_path)
        await upload.copy(source, os.fspath(path))
        return upload.result()

    async def download(
        self,
        path: AnyPath,
        local_path: AnyPath,
        *,
        follow_symlink: bool = False,
        on_progress: Callable[[int], object] | None = None,
    ) -> builtins.list[str]:
        """Copy a file or folder to exactly `local_path`. Return the special files that it skipped.

        It keeps what `upload` keeps, but owners only when run as root, and never a setuid or setgid
        bit. It follows no local link below `local_path`, and refuses one there. The links that it
        creates can point anywhere, so do not follow them blindly. Like `upload`, it raises
        `IncompleteCopy` at the end if any name or link target is not UTF-8.
        """
        download = transfers.Download(self._backend, self._ref, on_progress)
        file = await self.stat(path, follow_symlink=follow_symlink)
        await download.copy(os.fspath(path), file, Path(local_path))
        return download.result()
