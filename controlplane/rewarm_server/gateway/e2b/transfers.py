"""The route /files, which reads and writes a sandbox's files, also by signed URLs."""

import base64
import hashlib
import posixpath
import time
import zlib
from collections.abc import AsyncIterator
from email.message import Message

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from rewarm import v1 as pb
from rewarm.errors import InvalidArgument, RewarmError, Unauthenticated
from rewarm_server.gateway.e2b import accounts, identity
from rewarm_server.gateway.e2b.access import Guest
from rewarm_server.gateway.e2b.accounts import User
from rewarm_server.gateway.e2b.errors import NotServed
from rewarm_server.gateway.e2b.fields import Fields
from rewarm_server.gateway.e2b.views import Json

MAX_FILES = 10_000
_CHUNK_BYTES = 256 * 2**10
_GZIP = 16 + zlib.MAX_WBITS
# A browser must never run a sandbox's file in the gateway's origin.
_DOWNLOAD_HEADERS = {
    "Content-Type": "application/octet-stream",
    "X-Content-Type-Options": "nosniff",
}


def check_signature(request: web.Request, token: str) -> None:
    """Raise unless the URL was signed with the token, for this path, user and direction."""
    query, operation = Fields(request.query), "read" if request.method == "GET" else "write"
    expiry = query.text("signature_expiration")
    signed = [query.text("path"), operation, query.text("username"), token]
    digest = hashlib.sha256(":".join([*signed, expiry] if expiry else signed).encode()).digest()
    expected = "v1_" + base64.b64encode(digest).decode().rstrip("=")
    if not identity.is_equal(query.text("signature"), expected):
        raise Unauthenticated("SIGNATURE_INVALID", "the URL's signature is wrong")
    if expiry and Fields(request.query).number("signature_expiration", high=2**63) < time.time():
        raise Unauthenticated("SIGNATURE_EXPIRED", "signature is already expired")


async def _read_query(request: web.Request, guest: Guest) -> tuple[User, str]:
    with Fields(request.query) as query:
        name, path = query.text("username"), query.text("path")
        query.text("signature")
        query.text("signature_expiration")
    return await accounts.find_user(guest, name), path


async def download(request: web.Request, guest: Guest) -> web.StreamResponse:
    user, path = await _read_query(request, guest)
    read = pb.ReadFileRequest(**guest.ref, path=user.resolve(path))
    response = web.StreamResponse(headers=_DOWNLOAD_HEADERS)
    try:
        async with guest.rpcs.stream(read, pb.ReadFileResponse) as chunks:
            async for chunk in chunks:
                await response.prepare(request)
                await response.write(chunk.data)
    except (RewarmError, ConnectionError):
        if not response.prepared:
            raise
        # Only a broken connection can still tell the client that the file is incomplete.
        if request.transport:
            request.transport.abort()
    return response


async def upload(request: web.Request, guest: Guest) -> web.Response:
    if any(name.lower().startswith("x-metadata-") for name in request.headers):
        raise NotServed("a file's metadata")
    user, path = await _read_query(request, guest)
    encoding = request.headers.get("Content-Encoding", "identity")
    if request.content_type == "multipart/form-data" and encoding == "identity":
        return web.json_response(await _write_parts(request, guest, user, path))
    if request.content_type != "application/octet-stream" or encoding not in ("identity", "gzip"):
        raise NotServed(
            "this upload; send multipart/form-data, or an octet-stream, perhaps in gzip"
        )
    chunks = request.content.iter_chunked(_CHUNK_BYTES)
    written = await _write(guest, user, path, _gunzip(chunks) if encoding == "gzip" else chunks)
    return web.json_response([written])


async def _write(guest: Guest, user: User, path: str, chunks: AsyncIterator[bytes]) -> Json:
    if not path:
        raise InvalidArgument.of([("path", "is required")])
    path = user.resolve(path)
    await guest.rpcs.upload(pb.WriteFileRequest(**guest.ref, path=path, user=user.name), chunks)
    return {"name": posixpath.basename(path), "path": path, "type": "file"}


async def _write_parts(request: web.Request, guest: Guest, user: User, path: str) -> list[Json]:
    written = list[Json]()
    try:
        async for part in await request.multipart():
            if not isinstance(part, BodyPartReader) or part.name != "file":
                raise InvalidArgument.of([("", 'every part of the form must be named "file"')])
            if len(written) == (1 if path else MAX_FILES):
                rule = f"an upload has at most {MAX_FILES:,} files, or one if it has a path"
                raise InvalidArgument.of([("", rule)])
            written.append(await _write(guest, user, path or _file_name(part), _read_part(part)))
    except (ValueError, AssertionError, HttpProcessingError):
        raise InvalidArgument.of([("", "the body is not a whole multipart form")]) from None
    return written


def _file_name(part: BodyPartReader) -> str:
    """Return the part's whole path. aiohttp's own `filename` drops a leading slash."""
    message = Message()
    message["Content-Disposition"] = part.headers["Content-Disposition"]
    return message.get_filename("")


async def _read_part(part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        yield bytes(await part.read_chunk(_CHUNK_BYTES))


async def _gunzip(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Inflate a little at a time, since one chunk can hold a thousand times its size."""
    inflater = zlib.decompressobj(_GZIP)
    invalid = InvalidArgument.of([("", "the body is not one whole gzip stream")])
    try:
        async for chunk in chunks:
            yield inflater.decompress(chunk, _CHUNK_BYTES)
            while inflater.unconsumed_tail and not inflater.eof:
                yield inflater.decompress(inflater.unconsumed_tail, _CHUNK_BYTES)
            if inflater.unused_data:
                raise invalid
        yield inflater.flush()
    except zlib.error:
        raise invalid from None
    if not inflater.eof:
        raise invalid
