"""The blocking and the async client.

An address can be a comma-separated list of replicas, or a name that resolves to several.
"""

import copy
import math
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any, Self, Unpack

import grpc
import tenacity
from google.protobuf.message import Message

from rewarm._rpc import request_ids
from rewarm._values.addresses import DEFAULT_ADDRESS
from rewarm.client import channel, uploads
from rewarm.client.api import Api
from rewarm.client.channel import Options
from rewarm.client.methods import Method, Paginated
from rewarm.client.replicas import Replica, Replicas, is_retryable

DEFAULT_TIMEOUT = 10.0
# A failed call may have taken effect, so these and all streams are never retried.
_NOT_REPEATABLE = {"IssueToken", "WriteProcess", "SignalProcess", "MoveFile"}
# These wait for pulls, uploads or grace periods.
_SLOW = {"CreateSandbox", "StopSandbox", "ReindexSnapshots"}
# These may wait for a suspend, a resume or a move, so they have no deadline by default. The server
# still gives up if no worker can take the sandbox within a minute, and says why.
_WAITS_FOR_HANDOVER = {
    *("CheckpointSandbox", "SuspendSandbox", "ResumeSandbox", "MoveSandbox", "UpdateSandbox"),
    *("StartProcess", "WriteProcess", "ResizeProcess", "SignalProcess", "ListProcesses"),
    *("ListFiles", "StatFile", "MakeDirectory", "MoveFile", "RemoveFile"),
}
SLOW_TIMEOUT = 3600.0

_HEALTH_CHECK = "/grpc.health.v1.Health/Check"

AnyMethod = Method[Any, Any, Any]


def _request_id(request: object) -> str:
    """Choose one id for all of a call's attempts. A daemon passes on its current call's id."""
    own = getattr(request, "request_id", "")
    return request_ids.current() or (own if request_ids.is_valid(own) else request_ids.new())


def _stub(opened: Any, method: AnyMethod) -> Any:
    encode, decode = method.request.SerializeToString, method.response.FromString
    return getattr(opened, method.kind)(method.path, encode, decode)


class _Base(Api):
    def __init__(self, address: str, options: Options, library: Any) -> None:
        self._options = options
        self._replicas = Replicas(address, options, library)

    def with_options(
        self,
        *,
        timeout: float | None = None,
        stream_timeout: float | None = None,
        retry: bool | None = None,
    ) -> Self:
        """Return a client on the same connections, with other timeouts or retry setting."""
        other = copy.copy(self)
        other._options = self._options.copy()
        if timeout is not None:
            other._options["timeout"] = other._options["stream_timeout"] = timeout
        if stream_timeout is not None:
            other._options["stream_timeout"] = stream_timeout
        if retry is not None:
            other._options["retry"] = retry
        return other

    def _reconnect(self) -> None:
        for replica in self._replicas.all:
            replica.reconnect()

    def _stream_time_left(self) -> Callable[[], float | None]:
        """Return a function that gives a stream's remaining seconds, or None for no limit."""
        seconds = self._options.get("stream_timeout", self._options.get("timeout", math.inf))
        deadline = time.monotonic() + seconds
        return lambda: None if math.isinf(seconds) else deadline - time.monotonic()

    def _retry_policy(
        self, method: AnyMethod | None
    ) -> tuple[Callable[[], float | None], dict[str, Any]]:
        """Return a function that gives each attempt's timeout, if any, and tenacity's settings.

        A `method` of None stands for a health check.
        """
        timeout, replicas = self._options.get("timeout", DEFAULT_TIMEOUT), len(self._replicas.all)
        name = method.name if method else ""
        is_slow = name in _SLOW or name in _WAITS_FOR_HANDOVER
        may_retry = name not in _NOT_REPEATABLE
        total = timeout
        if is_slow and "timeout" not in self._options:
            total = SLOW_TIMEOUT if name in _SLOW else math.inf
        deadline = time.monotonic() + total
        # Each attempt gets a share of the time, so that a hung replica leaves some for another.
        per_attempt = total / min(replicas, 3) if may_retry and not is_slow else total
        # Without retries, each address is still tried once.
        attempts = sys.maxsize if self._options.get("retry", True) else replicas
        backoff = tenacity.wait_random_exponential(multiplier=0.1, max=2)
        # Stop early: an attempt with no time left would hide the cause behind DEADLINE_EXCEEDED.
        out_of_time: tenacity.stop.stop_base = tenacity.stop_before_delay(timeout * 0.9)
        if total > timeout:
            # A slow call gets a second attempt even if its replica fails late.
            out_of_time &= tenacity.stop_after_attempt(2)
        return (
            lambda: None if math.isinf(total) else min(per_attempt, deadline - time.monotonic()),
            {
                "retry": tenacity.retry_if_exception(lambda e: may_retry and is_retryable(e)),
                "wait": lambda state: 0 if state.attempt_number < replicas else backoff(state),
                "stop": out_of_time | tenacity.stop_after_attempt(attempts),
                "reraise": True,
            },
        )

    def _start(
        self, opened: Any, method: AnyMethod, request: Any, request_id: str, timeout: float | None
    ) -> Any:
        call = _stub(opened, method)
        return call(request, timeout=timeout, metadata=channel.headers(self._options, request_id))


class Client(_Base):
    """A blocking client, safe to share between threads. Calls raise `RewarmError`.

    Each RPC is a method, which takes its request's fields as keywords, or the request itself. Each
    list also has an `iter_` method that fetches every page:

        with rewarm.Client("127.0.0.1:7411", token=secret) as client:
            for worker in client.iter_workers(pool="gpu"):
                print(worker.worker_id)

    `rewarm.client.channel.Options` describes the options.
    """

    def __init__(self, address: str = DEFAULT_ADDRESS, **options: Unpack[Options]) -> None:
        super().__init__(address, options, grpc)

    def close(self) -> None:
        """Close the connections, including those of any client made by `with_options`."""
        for opened in self._replicas.channels():
            opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _unary(self, method: AnyMethod, request: Message) -> Any:
        timeout, retrying = self._retry_policy(method)
        request_id, is_repeatable = _request_id(request), method.name not in _NOT_REPEATABLE

        def attempt() -> Any:
            replica = self._replicas.next() if is_repeatable else self._probe(request_id)
            with replica.connect(request_id) as opened:
                return self._start(opened, method, request, request_id, timeout())

        return tenacity.Retrying(**retrying)(attempt)

    def _probe(self, request_id: str) -> Replica:
        """Return a replica that has just responded, for a call that cannot be retried."""
        if len(self._replicas.all) == 1:
            return self._replicas.next()
        timeout, retrying = self._retry_policy(None)

        def attempt() -> Replica:
            with (replica := self._replicas.next()).connect(request_id) as opened:
                opened.unary_unary(_HEALTH_CHECK)(b"", timeout=timeout())
            return replica

        return tenacity.Retrying(**retrying)(attempt)

    def _stream(self, method: AnyMethod, request: Any) -> Iterator[Any]:
        request_id, time_left = _request_id(request), self._stream_time_left()
        with self._probe(request_id).connect(request_id, is_stream=True) as opened:
            call = self._start(opened, method, request, request_id, time_left())
            try:
                yield from call
            finally:
                call.cancel()

    def _upload(self, method: AnyMethod, requests: Any) -> Any:
        request_id, time_left = _request_id(None), self._stream_time_left()
        with self._probe(request_id).connect(request_id, is_stream=True) as opened:
            headers = channel.headers(self._options, request_id)
            start = partial(_stub(opened, method).future, timeout=time_left(), metadata=headers)
            return uploads.upload(start, requests)

    def _items(self, method: Paginated[Any, Any, Any, Any], request: Any) -> Iterator[Any]:
        request = copy.copy(request)
        while True:
            page = self._unary(method, request)
            yield from getattr(page, method.field)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token


class AsyncClient(_Base):
    """An asyncio client, with the methods of `Client`. Use it on the loop that it is made on.

    For example:

        async with rewarm.AsyncClient("127.0.0.1:7411", token=secret) as client:
            response = await client.find_restore_candidates(snapshot_id="nightly", limit=3)
    """

    def __init__(self, address: str = DEFAULT_ADDRESS, **options: Unpack[Options]) -> None:
        super().__init__(address, options, grpc.aio)

    async def close(self) -> None:
        """Close the connections, including those of any client made by `with_options`."""
        for opened in self._replicas.channels():
            await opened.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _unary(self, method: AnyMethod, request: Message) -> Any:
        timeout, retrying = self._retry_policy(method)
        request_id, is_repeatable = _request_id(request), method.name not in _NOT_REPEATABLE

        async def attempt() -> Any:
            replica = self._replicas.next() if is_repeatable else await self._probe(request_id)
            with replica.connect(request_id) as opened:
                return await self._start(opened, method, request, request_id, timeout())

        return await tenacity.AsyncRetrying(**retrying)(attempt)

    async def _probe(self, request_id: str) -> Replica:
        """Return a replica that has just responded, for a call that cannot be retried."""
        if len(self._replicas.all) == 1:
            return self._replicas.next()
        timeout, retrying = self._retry_policy(None)

        async def attempt() -> Replica:
            with (replica := self._replicas.next()).connect(request_id) as opened:
                await opened.unary_unary(_HEALTH_CHECK)(b"", timeout=timeout())
            return replica

        return await tenacity.AsyncRetrying(**retrying)(attempt)

    async def _stream(self, method: AnyMethod, request: Any) -> AsyncIterator[Any]:
        request_id, time_left = _request_id(request), self._stream_time_left()
        with (await self._probe(request_id)).connect(request_id, is_stream=True) as opened:
            call = self._start(opened, method, request, request_id, time_left())
            try:
                async for response in call:
                    yield response
            finally:
                call.cancel()

    async def _upload(self, method: AnyMethod, requests: Any) -> Any:
        request_id, time_left = _request_id(None), self._stream_time_left()
        with (await self._probe(request_id)).connect(request_id, is_stream=True) as opened:
            call = self._start(opened, method, None, request_id, time_left())
            return await uploads.upload_async(call, requests)

    async def _items(
        self, method: Paginated[Any, Any, Any, Any], request: Any
    ) -> AsyncIterator[Any]:
        request = copy.copy(request)
        while True:
            page = await self._unary(method, request)
            for item in getattr(page, method.field):
                yield item
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token
