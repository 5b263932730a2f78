"""Calls the handlers of Rewarm's RPCs directly, validated and audited as gRPC's calls are."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any, NamedTuple, TypeVar, cast

from google.protobuf.message import Message

from rewarm import v1 as pb
from rewarm._values.text import snake_case
from rewarm_server import validation
from rewarm_server.api import SERVICES
from rewarm_server.gateway.limits import Pacer
from rewarm_server.rpc import audit
from rewarm_server.rpc.call import Call

T = TypeVar("T")
Response = TypeVar("Response", bound=Message)


class Rpcs(NamedTuple):
    """The RPCs of a caller that has been admitted, and whose role is scheduler or admin."""

    call: Call
    peer: str
    pacer: Pacer

    async def run(self, request: Message, _: type[Response]) -> Response:
        rpc, handler = _prepare(request)
        if audit.is_audited(self.call.caller, rpc):
            return cast(Response, await audit.run(handler, request, self.call, self.peer))
        return cast(Response, await handler(request, self.call))

    def stream(
        self, request: Message, _: type[Response]
    ) -> contextlib.aclosing[AsyncGenerator[Response]]:
        return contextlib.aclosing(self._paced(_prepare(request)[1](request, self.call)))

    async def upload(self, first: pb.WriteFileRequest, chunks: AsyncIterator[bytes]) -> None:
        await _prepare(first)[1](first, self.call, self._paced(chunks))

    def resuming(self) -> "Rpcs":
        """Return a copy whose calls resume a suspended sandbox. By default they fail on one."""
        return self._replace(call=self.call._replace(may_resume=True))

    def audit_access_token(self, sandbox: pb.Sandbox) -> None:
        """Audit that the caller gets the sandbox's access token, as GetSandboxUrl would."""
        if audit.is_audited(self.call.caller, "GetSandboxUrl"):
            request = pb.GetSandboxUrlRequest(sandbox_id=sandbox.sandbox_id)
            audit.record(self.call, self.peer, request, None, "OK")

    async def _paced(self, items: AsyncIterator[T]) -> AsyncGenerator[T]:
        try:
            async for item in items:
                await self.pacer.take_turn()
                yield item
        finally:
            if isinstance(items, AsyncGenerator):
                await items.aclose()


def _prepare(request: Message) -> tuple[str, Callable[..., Any]]:
    validation.check(request, first_only=True)
    rpc = request.DESCRIPTOR.name.removesuffix("Request")
    name = snake_case(rpc)
    return rpc, next(getattr(each, name) for each in SERVICES.values() if hasattr(each, name))
