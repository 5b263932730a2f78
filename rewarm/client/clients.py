"""The blocking and the async client.

with rewarm.Client("127.0.0.1:7411", token=secret) as client:
    answer = client.find_restore_candidates(snapshot_id="nightly", limit=3)
"""

import copy
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, Self, Unpack

import grpc
import tenacity
from google.protobuf.message import Message

from rewarm.addresses import DEFAULT_ADDRESS, Address
from rewarm.client import channel
from rewarm.client.api import Api
from rewarm.client.channel import Options
from rewarm.client.methods import Items, Method
from rewarm.errors import Unavailable
from rewarm.rpc import typed_errors

DEFAULT_TIMEOUT = 10.0
# Every other RPC is idempotent. A second token would be one that nobody knows of.
_NEVER_RETRIED = {"IssueToken"}
# These wait for pulls, uploads and grace periods.
_SLOW = {"CreateSandbox", "CheckpointSandbox", "StopSandbox", "ReindexSnapshots"}
SLOW_TIMEOUT = 3600.0

AnyMethod = Method[Any, Any, Any]


class _Base(Api):
    def __init__(self, address: str, options: Options) -> None:
        self._address = Address.parse(address)
        self._options = options
        self._credentials = channel.credentials(self._address, options)

    def with_options(self, *, timeout: float | None = None, retry: bool | None = None) -> Self:
        """A client on the same connection, with another timeout or retry setting."""
        other = copy.copy(self)
        other._options = self._options.copy()
        if timeout is not None:
            other._options["timeout"] = timeout
        if retry is not None:
            other._options["retry"] = retry
        return other

    def _open(self, library: Any) -> Any:
        target, settings = str(self._address), channel.channel_settings(self._address)
        if self._credentials:
            return library.secure_channel(target, self._credentials, settings)
        return library.insecure_channel(target, settings)

    def _plan(self, method: AnyMethod) -> tuple[float, dict[str, Any]]:
        """The call's deadline, and tenacity's settings for it."""
        timeout = self._options.get("timeout", DEFAULT_TIMEOUT)
        slow = method.name in _SLOW and "timeout" not in self._options
        retry = self._options.get("retry", True) and method.name not in _NEVER_RETRIED
        return time.monotonic() + (SLOW_TIMEOUT if slow else timeout), {
            "retry": tenacity.retry_if_exception_type(Unavailable if retry else ()),
            "wait": tenacity.wait_random_exponential(multiplier=0.1, max=2),
            # A last attempt with no time left would hide the cause behind DEADLINE_EXCEEDED.
            "stop": tenacity.stop_before_delay(timeout * 0.9),
            "reraise": True,
        }

    def _start(self, kind: Any, method: AnyMethod, request: Message, deadline: float | None) -> Any:
        call = kind(method.path, type(request).SerializeToString, method.response.FromString)
        timeout = deadline and deadline - time.monotonic()
        return call(request, timeout=timeout, metadata=channel.headers(self._options))


class Client(_Base):
    """A blocking client, safe to share between threads. Calls raise `RewarmError`."""

    def __init__(self, address: str = DEFAULT_ADDRESS, **options: Unpack[Options]) -> None:
        super().__init__(address, options)
        self._channel: grpc.Channel = self._open(grpc)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _unary(self, method: AnyMethod, request: Message) -> Any:
        deadline, retrying = self._plan(method)

        def attempt() -> Any:
            with typed_errors(self._address):
                return self._start(self._channel.unary_unary, method, request, deadline)

        return tenacity.Retrying(**retrying)(attempt)

    def _stream(self, method: AnyMethod, request: Message) -> Iterator[Any]:
        call = self._start(self._channel.unary_stream, method, request, None)
        try:
            with typed_errors(self._address):
                yield from call
        finally:
            call.cancel()

    def _items(self, method: Items[Any, Any, Any, Any], request: Any) -> Iterator[Any]:
        request = copy.copy(request)
        while True:
            page = self._unary(method, request)
            yield from getattr(page, method.field)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token


class AsyncClient(_Base):
    """An asyncio client, for the event loop that it is made on. Calls raise `RewarmError`."""

    def __init__(self, address: str = DEFAULT_ADDRESS, **options: Unpack[Options]) -> None:
        super().__init__(address, options)
        self._channel: grpc.aio.Channel = self._open(grpc.aio)

    async def close(self) -> None:
        await self._channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _unary(self, method: AnyMethod, request: Message) -> Any:
        deadline, retrying = self._plan(method)

        async def attempt() -> Any:
            with typed_errors(self._address):
                return await self._start(self._channel.unary_unary, method, request, deadline)

        return await tenacity.AsyncRetrying(**retrying)(attempt)

    async def _stream(self, method: AnyMethod, request: Message) -> AsyncIterator[Any]:
        call = self._start(self._channel.unary_stream, method, request, None)
        try:
            with typed_errors(self._address):
                async for response in call:
                    yield response
        finally:
            call.cancel()

    async def _items(self, method: Items[Any, Any, Any, Any], request: Any) -> AsyncIterator[Any]:
        request = copy.copy(request)
        while True:
            page = await self._unary(method, request)
            for item in getattr(page, method.field):
                yield item
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token
