"""Configures an S3 client as the AWS CLI would, and translates its errors."""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import tenacity
from aiobotocore.config import AioConfig
from aiobotocore.session import get_session
from botocore import exceptions, handlers, parsers

from rewarm._objects import errors
from rewarm._objects.backend import BackendError
from rewarm.errors import SetupError

# botocore's own retries end within two seconds of an outage. These pauses add up to about 22 s,
# so a call outlasts a restart of the store, and reports its error before it counts as stalled.
_ATTEMPTS, _PAUSES = 10, tenacity.wait_exponential(0.1, max=5) + tenacity.wait_random(0, 0.2)
_UNSENT_BYTES = 128 * 2**10
_OUTAGES = exceptions.HTTPClientError, exceptions.ConnectionError, exceptions.IncompleteReadError
_NOT_S3 = "its reply is not valid S3; check AWS_ENDPOINT_URL"
_REQUIRED_FIELDS = {
    "get_object": "ETag",
    "put_object": "ETag",
    "create_multipart_upload": "UploadId",
    "upload_part": "ETag",
    "complete_multipart_upload": "ETag",
    "list_objects_v2": "IsTruncated",
}


class S3Client:
    def __init__(self, attempts: int | None = None) -> None:
        self._session = get_session()
        # Not every proxy answers "Expect: 100-continue", and aiohttp would wait for ever.
        self._session.unregister("before-call.s3", handlers.add_expect_header)
        try:
            self._options = _read_options(self._session)
            configured = self._session.get_config_variable("max_attempts")
        except (exceptions.BotoCoreError, ValueError) as error:
            raise SetupError(f"cannot read the AWS settings: {errors.redact(str(error))}") from None
        self._attempts = attempts or configured or _ATTEMPTS
        self._client: Any = None
        self._secrets: list[str] = []
        self._opening = asyncio.Lock()

    async def call(self, operation: str, **params: Any) -> Any:
        async def attempt() -> Any:
            if "Body" in params:
                params["Body"].seek(0)
            with self.translating_errors():
                reply = await getattr(self._client or await self._open(), operation)(**params)
            if not _is_from_s3(operation, reply):
                if "Body" in reply:
                    reply["Body"].close()
                raise BackendError(_NOT_S3)
            return reply

        return await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_is_outage),
            wait=_PAUSES,
            stop=tenacity.stop_after_attempt(self._attempts),
            reraise=True,
        )(attempt)

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    @contextlib.contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            code, message = (error.response["Error"].get(key) or "" for key in ("Code", "Message"))
            raise errors.from_response(status, code, message, self._secrets) from None
        except exceptions.SSLError as error:
            is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
            message = self._describe(error) + ("; check AWS_CA_BUNDLE" if is_untrusted else "")
            raise BackendError(message, is_refusal=is_untrusted) from None
        except (*_OUTAGES, aiohttp.ClientError) as error:
            raise BackendError(self._describe(error)) from None
        except (exceptions.BotoCoreError, RuntimeError, ValueError) as error:
            # botocore raises the last two for expired credentials and a malformed endpoint.
            raise BackendError(self._describe(error), is_refusal=True) from None
        except parsers.ResponseParserError:
            # The parser's message would quote the whole reply.
            raise BackendError(_NOT_S3) from None

    def _describe(self, error: Exception) -> str:
        return errors.redact(str(error) or type(error).__name__, self._secrets)

    async def _open(self) -> Any:
        async with self._opening:
            if self._client is None:
                # A client that starts without credentials would never search for them again.
                if (credentials := await self._session.get_credentials()) is None:
                    message = "no AWS credentials were found; set AWS_ACCESS_KEY_ID or AWS_PROFILE"
                    raise BackendError(message, is_refusal=True)
                frozen = await credentials.get_frozen_credentials()
                if any("\n" in part or "\r" in part for part in frozen if part):
                    message = "the AWS key or token has a line break, as `echo` adds; remove it"
                    raise BackendError(message, is_refusal=True)
                self._secrets = [frozen.secret_key, frozen.token or ""]
                self._client = await self._session.create_client("s3", **self._options).__aenter__()
        return self._client


def _is_from_s3(operation: str, reply: dict[str, Any]) -> bool:
    """Return whether a successful reply is the store's, and not a gateway's maintenance page.

    botocore accepts any page with status 200. Every key would then seem to exist, including the
    markers that say a snapshot is deleted.
    """
    headers = reply["ResponseMetadata"]["HTTPHeaders"]
    if "x-amz-request-id" in headers or operation not in _REQUIRED_FIELDS:
        return True
    # GCS labels its empty replies as HTML.
    has_body = headers.get("content-length") != "0"
    is_page = has_body and "text/html" in headers.get("content-type", "")
    return _REQUIRED_FIELDS[operation] in reply and not is_page


def _is_outage(error: BaseException) -> bool:
    return isinstance(error, BackendError) and not error.is_refusal


def _read_options(session: Any) -> dict[str, Any]:
    """Return the client's options. botocore reads the other variables and files itself."""
    if ca_bundle := session.get_config_variable("ca_bundle"):
        ca_bundle = str(Path(ca_bundle).expanduser())
        try:
            ssl.create_default_context(cafile=ca_bundle)
        except OSError as error:
            raise ValueError(f"the CA bundle {ca_bundle} is unusable: {error.strerror}") from None
    has_endpoint = any(os.environ.get(name) for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"))
    return {
        # Every other AWS SDK reads AWS_REGION.
        "region_name": os.environ.get("AWS_REGION") or None,
        "endpoint_url": None if has_endpoint else os.environ.get("AWS_ENDPOINT") or None,
        # The host's CAs replace botocore's own list, which lacks a company's CA.
        "verify": ca_bundle or ssl.get_default_verify_paths().cafile,
        "config": AioConfig(
            connect_timeout=5,
            # The watchdog is the only timeout. The pool has no limit, since a wait for a free
            # connection would look like a stall.
            read_timeout=None,
            max_pool_connections=0,
            connector_args={"socket_factory": _open_socket},
            retries={"mode": "standard", "total_max_attempts": 1},
            # Many stores lack AWS's newer checksums, and a signed body is hashed on the event
            # loop. Each write has a Content-MD5 instead.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"payload_signing_enabled": False},
        ),
    }


def _open_socket(address: tuple[Any, ...]) -> socket.socket:
    """Open a socket that buffers little, so that the bytes that it accepts show real progress."""
    connection = socket.socket(*address[:3])
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return connection
