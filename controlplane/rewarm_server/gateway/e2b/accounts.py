"""Reads a sandbox's users and groups. E2B's calls run as a user, and relative to its home."""

import base64
import posixpath
from typing import NamedTuple

from aiohttp import web

from rewarm import v1 as pb
from rewarm._values.text import quote
from rewarm.errors import InvalidArgument, NotFound, Unauthenticated
from rewarm_server.gateway.e2b.access import Guest

_DEFAULT_USER = "user"
_MAX_TABLE_BYTES, _MAX_ENTRIES = 2**20, 5000
_NAME, _ID, _HOME = 0, 2, 5

Table = list[list[str]]


class User(NamedTuple):
    """A user of the sandbox. Empty fields stand for the image's user and working directory."""

    name: str
    home: str
    passwd: Table

    def resolve(self, path: str) -> str:
        if path == "~" or path.startswith("~/"):
            path = "." + path[1:]
        return posixpath.normpath(posixpath.join(self.home, path))


async def read_table(guest: Guest, path: str) -> Table:
    """Return the entries of /etc/passwd or /etc/group, or none if the image has no such file."""
    text, request = b"", pb.ReadFileRequest(**guest.ref, path=path)
    try:
        async with guest.rpcs.stream(request, pb.ReadFileResponse) as chunks:
            async for chunk in chunks:
                if len(text := text + chunk.data) > _MAX_TABLE_BYTES:
                    break
    except NotFound as error:
        if error.reason != "FILE_NOT_FOUND":
            raise
    lines = text.decode(errors="replace").split("\n", _MAX_ENTRIES)[:_MAX_ENTRIES]
    entries = (line.strip().split(":", _HOME + 1) for line in lines)
    return [entry for entry in entries if len(entry) > _ID]


def names_by_id(table: Table) -> dict[str, str]:
    return {entry[_ID]: entry[_NAME] for entry in reversed(table)}


async def find_user(guest: Guest, name: str) -> User:
    passwd = await read_table(guest, "/etc/passwd")
    for entry in passwd:
        if entry[_NAME] == (name or _DEFAULT_USER) and len(entry) > _HOME:
            return User(entry[_NAME], entry[_HOME], passwd)
    if name not in ("", "root"):
        raise Unauthenticated("USER_NOT_FOUND", f"the sandbox has no user {quote(name)}")
    return User(name, "", passwd)


async def find_caller(request: web.Request, guest: Guest) -> User:
    """Return the user that a Connect call names in its basic authorisation."""
    scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
    try:
        credentials = base64.b64decode(encoded).decode() if scheme.lower() == "basic" else ""
    except ValueError:
        raise InvalidArgument.of([("Authorization", "must be a user's name, in base64")]) from None
    return await find_user(guest, credentials.partition(":")[0])
