"""Descriptors that give each RPC a typed method, blocking on one client and async on the other.

A method takes its request's fields as keywords, or the request itself.
"""

import copy
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
)
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypeVar, overload

from google.protobuf.message import Message

from rewarm import v1 as pb
from rewarm._rpc import request_ids
from rewarm._values.messages import build

if TYPE_CHECKING:
    from rewarm.client.clients import AsyncClient, Client

Fields = ParamSpec("Fields")
Request = TypeVar("Request", bound=Message)
Response = TypeVar("Response", bound=Message)
Request_contra = TypeVar("Request_contra", contravariant=True)
Result_co = TypeVar("Result_co", covariant=True)


class Call(Protocol[Fields, Request_contra, Result_co]):
    @overload
    def __call__(self, request: Request_contra, /) -> Result_co: ...
    @overload
    def __call__(self, *args: Fields.args, **fields: Fields.kwargs) -> Result_co: ...


class Method(Generic[Fields, Request, Response]):
    kind = "unary_unary"

    def __init__(self, request: Callable[Fields, Request], response: type[Response]) -> None:
        self.request: Any = request
        self.response = response
        # A proto file has one service, whose RPC X returns XResponse, or extends sandbox.proto.
        services = response.DESCRIPTOR.file.services_by_name
        (service,) = (services or pb.Sandbox.DESCRIPTOR.file.services_by_name).values()
        self.name = response.DESCRIPTOR.name.removesuffix("Response")
        self.path = f"/{service.full_name}/{self.name}"

    def _bind(self, send: Callable[..., Any]) -> Any:
        def call(request: Request | None = None, /, **fields: Any) -> Any:
            if request is None:
                request = build(self.request, **fields)
            elif fields or type(request) is not self.request:
                raise TypeError(f"{self.name} takes keywords, or one {self.name}Request")
            if getattr(request, "request_id", None) == "":
                # Every retry of this call has this id, and no other call does.
                request = copy.copy(request)
                setattr(request, "request_id", request_ids.new())  # noqa: B010
            return send(self, request)

        return call


class Unary(Method[Fields, Request, Response]):
    @overload
    def __get__(self, client: "Client", owner: type) -> Call[Fields, Request, Response]: ...
    @overload
    def __get__(
        self, client: "AsyncClient", owner: type
    ) -> Call[Fields, Request, Coroutine[Any, Any, Response]]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        return self if client is None else self._bind(client._unary)


class Stream(Method[Fields, Request, Response]):
    kind = "unary_stream"

    @overload
    def __get__(
        self, client: "Client", owner: type
    ) -> Call[Fields, Request, Iterator[Response]]: ...
    @overload
    def __get__(
        self, client: "AsyncClient", owner: type
    ) -> Call[Fields, Request, AsyncIterator[Response]]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        return self if client is None else self._bind(client._stream)


class ClientStream(Method[Fields, Request, Response]):
    """A call that takes an iterable of requests. If the iterable raises, the call is cancelled."""

    kind = "stream_unary"

    @overload
    def __get__(self, client: "Client", owner: type) -> Callable[[Iterable[Request]], Response]: ...
    @overload
    def __get__(
        self, client: "AsyncClient", owner: type
    ) -> Callable[[Iterable[Request] | AsyncIterable[Request]], Coroutine[Any, Any, Response]]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        return self if client is None else partial(client._upload, self)


class BidiStream(Method[Fields, Request, Response]):
    """A bidirectional stream, which takes an iterator and yields a response for each request."""

    kind = "stream_stream"

    @overload
    def __get__(
        self, client: "Client", owner: type
    ) -> Callable[[Iterator[Request]], Iterator[Response]]: ...
    @overload
    def __get__(
        self, client: "AsyncClient", owner: type
    ) -> Callable[[AsyncIterator[Request]], AsyncGenerator[Response, None]]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        return self if client is None else partial(client._stream, self)


Item = TypeVar("Item", bound=Message)


class Paginated(Method[Fields, Request, Response], Generic[Fields, Request, Response, Item]):
    """An iterator over every entry of a paged list, fetched a page at a time."""

    def __init__(self, page: Method[Fields, Request, Response], item: type[Item]) -> None:
        super().__init__(page.request, page.response)
        fields = page.response.DESCRIPTOR.fields
        self.field = next(field.name for field in fields if field.message_type is item.DESCRIPTOR)

    @overload
    def __get__(self, client: "Client", owner: type) -> Call[Fields, Request, Iterator[Item]]: ...
    @overload
    def __get__(
        self, client: "AsyncClient", owner: type
    ) -> Call[Fields, Request, AsyncIterator[Item]]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        return self if client is None else self._bind(client._items)
