"""The service filesystem.Filesystem, without its watches."""

import posixpath
import stat
from collections.abc import AsyncIterator
from typing import NamedTuple, Self

from aiohttp import web

from rewarm import v1 as pb
from rewarm._values.text import quote
from rewarm.errors import AlreadyExists, InvalidArgument, RewarmError
from rewarm_server.gateway.e2b import accounts
from rewarm_server.gateway.e2b.access import Guest
from rewarm_server.gateway.e2b.accounts import User
from rewarm_server.gateway.e2b.fields import Fields
from rewarm_server.gateway.e2b.views import Json

MAX_LIST_BYTES, MAX_DEPTH = 16 * 2**20, 256
# An entry takes about this much, besides its paths.
_ENTRY_BYTES = 256
_PAGE_SIZE = 1000
_TYPES = {
    pb.FILE_TYPE_REGULAR: ("FILE_TYPE_FILE", stat.S_IFREG),
    pb.FILE_TYPE_DIRECTORY: ("FILE_TYPE_DIRECTORY", stat.S_IFDIR),
    pb.FILE_TYPE_SYMLINK: ("FILE_TYPE_SYMLINK", stat.S_IFLNK),
}
_ABSENT = "FILE_NOT_FOUND", "NOT_A_DIRECTORY", "SYMLINK_LOOP", "FILE_ACCESS_DENIED"


async def stat_file(guest: Guest, path: str, *, follow: bool = False) -> pb.FileInfo:
    request = pb.StatFileRequest(**guest.ref, path=path, follow_symlink=follow)
    return (await guest.rpcs.run(request, pb.StatFileResponse)).file


async def find_file(guest: Guest, path: str, *, follow: bool = False) -> pb.FileInfo | None:
    try:
        return await stat_file(guest, path, follow=follow)
    except RewarmError as error:
        if error.reason not in _ABSENT:
            raise
        return None


def check_directory(path: str, file: pb.FileInfo) -> None:
    if file.type != pb.FILE_TYPE_DIRECTORY:
        raise InvalidArgument.of([("path", f"{quote(path)} is not a directory")])


class Entries(NamedTuple):
    """Describes files as E2B does, which names their owners and looks through symbolic links."""

    guest: Guest
    users: dict[str, str]
    groups: dict[str, str]

    @classmethod
    async def load(cls, guest: Guest, user: User) -> Self:
        groups = await accounts.read_table(guest, "/etc/group")
        return cls(guest, accounts.names_by_id(user.passwd), accounts.names_by_id(groups))

    async def describe(self, path: str, file: pb.FileInfo) -> Json:
        target, link = file, dict[str, object]()
        if file.type == pb.FILE_TYPE_SYMLINK:
            target = await find_file(self.guest, path, follow=True) or file
            joined = posixpath.join(posixpath.dirname(path), file.symlink_target)
            link["symlinkTarget"] = posixpath.normpath(joined)
        unknown = "FILE_TYPE_UNSPECIFIED", 0
        return link | {
            "name": posixpath.basename(path) or path,
            "path": path,
            "type": _TYPES.get(target.type, unknown)[0],
            "size": str(file.size_bytes),
            "mode": target.mode & 0o777,
            "permissions": stat.filemode(_TYPES.get(file.type, unknown)[1] | file.mode),
            "owner": self.users.get(str(file.uid), str(file.uid)),
            "group": self.groups.get(str(file.gid), str(file.gid)),
            "modifiedTime": file.modify_time.ToJsonString(),
        }


async def _read_path(request: web.Request, guest: Guest, body: Fields) -> tuple[User, str]:
    with body:
        path = body.text("path")
    user = await accounts.find_caller(request, guest)
    return user, user.resolve(path)


async def _answer(guest: Guest, user: User, path: str, file: pb.FileInfo) -> Json:
    return {"entry": await (await Entries.load(guest, user)).describe(path, file)}


async def get_info(request: web.Request, guest: Guest, body: Fields) -> Json:
    user, path = await _read_path(request, guest, body)
    return await _answer(guest, user, path, await stat_file(guest, path))


async def _make_directory(guest: Guest, user: User, path: str) -> pb.FileInfo | None:
    """Return the new directory, or None if it exists. MakeDirectory would change its owner."""
    if existing := await find_file(guest, path, follow=True):
        check_directory(path, existing)
        return None
    request = pb.MakeDirectoryRequest(**guest.ref, path=path, user=user.name)
    return (await guest.rpcs.run(request, pb.MakeDirectoryResponse)).file


async def make_directory(request: web.Request, guest: Guest, body: Fields) -> Json:
    user, path = await _read_path(request, guest, body)
    if not (directory := await _make_directory(guest, user, path)):
        raise AlreadyExists("FILE_EXISTS", f"the directory {quote(path)} exists")
    return await _answer(guest, user, path, directory)


async def move(request: web.Request, guest: Guest, body: Fields) -> Json:
    with body:
        paths = body.text("source"), body.text("destination")
    user = await accounts.find_caller(request, guest)
    path, new_path = map(user.resolve, paths)
    await stat_file(guest, path)
    await _make_directory(guest, user, posixpath.dirname(new_path) or ".")
    rename = pb.MoveFileRequest(**guest.ref, path=path, new_path=new_path)
    moved = await guest.rpcs.run(rename, pb.MoveFileResponse)
    return await _answer(guest, user, new_path, moved.file)


async def remove(request: web.Request, guest: Guest, body: Fields) -> Json:
    with body:
        if not (path := body.text("path")):
            raise body.invalid("path", "is required")
    path = (await accounts.find_caller(request, guest)).resolve(path)
    removal = pb.RemoveFileRequest(**guest.ref, path=path, recursive=True)
    await guest.rpcs.run(removal, pb.RemoveFileResponse)
    return {}


async def _walk(guest: Guest, path: str, depth: int) -> AsyncIterator[tuple[str, pb.FileInfo]]:
    token = ""
    while True:
        request = pb.ListFilesRequest(
            **guest.ref, path=path, page_size=_PAGE_SIZE, page_token=token
        )
        page = await guest.rpcs.run(request, pb.ListFilesResponse)
        for file in page.files:
            yield (child := posixpath.join(path, file.name)), file
            if depth > 1 and file.type == pb.FILE_TYPE_DIRECTORY and not file.non_utf8_name:
                async for descendant in _walk(guest, child, depth - 1):
                    yield descendant
        if not (token := page.next_page_token):
            return


async def list_directory(request: web.Request, guest: Guest, body: Fields) -> Json:
    depth = body.number("depth", high=MAX_DEPTH)
    user, path = await _read_path(request, guest, body)
    check_directory(path, await stat_file(guest, path, follow=True))
    entries, described, size = await Entries.load(guest, user), list[Json](), 0
    async for child, file in _walk(guest, path, depth):
        if (size := size + _ENTRY_BYTES + len(child) + len(file.symlink_target)) > MAX_LIST_BYTES:
            raise body.invalid("path", f"its list would exceed {MAX_LIST_BYTES >> 20} MiB")
        described.append(await entries.describe(child, file))
    return {"entries": described}
