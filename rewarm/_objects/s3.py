"""A bucket on S3, or on any store that speaks its protocol.

obstore does not fit here: it shows no progress within a part, and cannot abort an upload.
"""

import asyncio
import base64
import contextlib
import hashlib
import io
import os
from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any

import structlog

from rewarm._objects import backend
from rewarm._objects.backend import BackendError, ListedObject, Watchdog
from rewarm._objects.file_part import FilePart
from rewarm._objects.s3_client import S3Client
from rewarm._system import tasks

log = structlog.get_logger()

_READ_BYTES = 4 * 2**20
_ABORT_WAIT_SECONDS = 5
_new_md5 = partial(hashlib.md5, usedforsecurity=False)
_ENCRYPTION = {
    "AWS_SERVER_SIDE_ENCRYPTION": "ServerSideEncryption",
    "AWS_SSE_KMS_KEY_ID": "SSEKMSKeyId",
}


class S3Backend:
    def __init__(self, bucket: str, prefix: str, attempts: int | None) -> None:
        self._client = S3Client(attempts)
        self._call = partial(self._client.call, Bucket=bucket)
        self._root = f"{prefix}/" if prefix else ""
        self._encryption = {
            param: value for name, param in _ENCRYPTION.items() if (value := os.environ.get(name))
        }
        self._aborts: set[asyncio.Task[None]] = set()

    async def put(self, key: str, content: bytes) -> None:
        await self._send(
            "put_object", io.BytesIO(content), Key=self._root + key, **self._encryption
        )

    async def upload(self, key: str, path: Path, watchdog: Watchdog) -> None:
        size, name = path.stat().st_size, self._root + key
        if size <= backend.part_bytes(size):
            with FilePart(path, 0, size, watchdog) as whole:
                await self._send("put_object", whole, Key=name, **self._encryption)
            return
        created = await self._call("create_multipart_upload", Key=name, **self._encryption)
        upload = {"Key": name, "UploadId": created["UploadId"]}
        try:
            parts = await self._send_parts(upload, path, size, watchdog)
            watchdog.reset(extra_seconds=backend.join_seconds(size))
            try:
                await self._call(
                    "complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload
                )
            except BackendError as error:
                # A retry finds no upload if the first attempt succeeded, and its reply was lost.
                if error.code != "NoSuchUpload" or await self.size(key) != size:
                    raise
        except BaseException:
            # Abort in a separate task, so that it continues if the caller is cancelled.
            self._aborts.add(abort := asyncio.create_task(self._abort(upload)))
            abort.add_done_callback(self._aborts.discard)
            await asyncio.wait([abort], timeout=_ABORT_WAIT_SECONDS)
            raise
        watchdog.reset()

    async def read(self, key: str) -> AsyncGenerator[bytes]:
        position, resumed = 0, dict[str, str]()
        while True:
            found, start = await self._get(key, **resumed), position
            if resumed and not found.get("ContentRange"):
                found["Body"].close()
                raise BackendError("a download broke off, and the store cannot resume it")
            try:
                with self._client.translating_errors(), contextlib.closing(found["Body"]) as body:
                    while piece := await body.read(_READ_BYTES):
                        position += len(piece)
                        yield piece
                return
            except BackendError:
                # Resume a broken download for as long as each attempt brings new bytes.
                if position == start or "ETag" not in found:
                    raise
                resumed = {"Range": f"bytes={position}-", "IfMatch": found["ETag"]}

    async def size(self, key: str) -> int | None:
        # The reply to a HEAD has no error code, so a missing bucket would read as a missing key.
        try:
            found = await self._get(key, Range="bytes=0-0")
        except FileNotFoundError:
            return None
        except BackendError as error:
            if error.status == 416:
                return 0
            raise
        with self._client.translating_errors(), contextlib.closing(found["Body"]) as body:
            # Read the byte, so that the connection can be used again.
            await body.read(1)
        return int(found.get("ContentRange", "").partition("/")[2] or found["ContentLength"])

    async def delete(self, key: str) -> None:
        try:
            await self._call("delete_object", Key=self._root + key)
        except BackendError as error:
            # S3 deletes a missing key without complaint, but GCS does not.
            if error.code != "NoSuchKey":
                raise

    async def list(self, prefix: str, after: str = "") -> AsyncIterator[list[ListedObject]]:
        start = {"StartAfter": f"{self._root}{prefix}/{after}"} if after else {}
        while True:
            page = await self._call("list_objects_v2", Prefix=f"{self._root}{prefix}/", **start)
            yield [
                ListedObject(
                    entry["Key"].removeprefix(self._root),
                    entry["LastModified"].timestamp(),
                    entry["Size"],
                )
                for entry in page.get("Contents", ())
                # Consoles and file gateways store a folder as a key that ends with a slash.
                if not entry["Key"].endswith("/")
            ]
            if not page.get("IsTruncated"):
                return
            start = {"ContinuationToken": page["NextContinuationToken"]}

    async def abort_uploads(self, prefix: str) -> None:
        try:
            # One page is enough: only a snapshot's few plain files, or a root, go in parts.
            page = await self._call("list_multipart_uploads", Prefix=f"{self._root}{prefix}/")
            for upload in page.get("Uploads", ()):
                await self._call(
                    "abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"]
                )
        except BackendError as error:
            # A store may lack these calls, or forbid them. Its lifecycle rule must clean up.
            if not error.is_refusal:
                raise

    async def aclose(self) -> None:
        for abort in self._aborts:
            abort.cancel()
        await self._client.close()

    async def _get(self, key: str, **params: str) -> Any:
        try:
            return await self._call("get_object", Key=self._root + key, **params)
        except BackendError as error:
            if error.code == "NoSuchKey":
                raise FileNotFoundError(key) from None
            raise

    async def _send(self, operation: str, body: io.BytesIO | FilePart, **params: Any) -> Any:
        digest = await asyncio.to_thread(hashlib.file_digest, body, _new_md5)
        checksum = base64.b64encode(digest.digest()).decode()
        return await self._call(operation, Body=body, ContentMD5=checksum, **params)

    async def _send_parts(
        self, upload: dict[str, str], path: Path, size: int, watchdog: Watchdog
    ) -> Any:
        step, etags = backend.part_bytes(size), {}

        async def send(number: int, start: int) -> None:
            with FilePart(path, start, min(step, size - start), watchdog) as part:
                sent = await self._send("upload_part", part, PartNumber=number, **upload)
            etags[number] = sent["ETag"]

        parts = enumerate(range(0, size, step), 1)
        await tasks.run_limited(backend.PARALLEL_PARTS, (partial(send, *part) for part in parts))
        return [{"PartNumber": number, "ETag": etag} for number, etag in sorted(etags.items())]

    async def _abort(self, upload: dict[str, str]) -> None:
        try:
            async with backend.watch_progress():
                await self._call("abort_multipart_upload", **upload)
        except BackendError as error:
            if error.code != "NoSuchUpload":
                log.warning("could not abort an upload", key=upload["Key"], error=str(error))
