"""Admits requests: to the API by a Rewarm token, and into a sandbox by that sandbox's secrets."""

import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple

from aiohttp import web

from rewarm import v1 as pb
from rewarm._values.sandboxes import is_suspended
from rewarm.client.channel import NAMESPACE_HEADER
from rewarm.errors import NotFound, PermissionDenied, Unauthenticated
from rewarm_server.access.caller import ANONYMOUS, Caller
from rewarm_server.access.grants import Grant
from rewarm_server.gateway.context import Gateway
from rewarm_server.gateway.e2b import fields, identity, pausing
from rewarm_server.gateway.e2b.calls import Rpcs
from rewarm_server.gateway.e2b.errors import not_running_error
from rewarm_server.gateway.e2b.identity import Options, Secrets
from rewarm_server.operations import handovers
from rewarm_server.operations.context import Namespace
from rewarm_server.rpc.call import Call
from rewarm_server.rpc.streams import StreamLimit
from rewarm_server.sandboxes import records
from rewarm_server.web.auth import is_loopback_host

_SANDBOX_CALLER = Caller("e2b-sandbox", pb.ROLE_SCHEDULER)
# The SDK gives up after a minute. A call that waits for capacity says why before then.
_WAIT_SECONDS = 50


def derive_secrets(gateway: Gateway, namespace: str, sandbox: pb.Sandbox) -> Secrets:
    # The token of port 0 is a safe seed, since GetSandboxUrl never issues it.
    seed = gateway.signer.sign(Grant(namespace, sandbox.sandbox_id, sandbox.uid, 0))
    return Secrets.derive(seed, namespace, sandbox.sandbox_id)


async def _find(namespace: Namespace, name: str) -> pb.Sandbox | None:
    sandbox = records.get(await namespace.mirror.latest(), name)
    return sandbox if sandbox and identity.is_served(sandbox) else None


def _rpcs(request: web.Request, gateway: Gateway, caller: Caller, namespace: Namespace) -> Rpcs:
    call = Call(caller, namespace, gateway.namespaces, lambda: _WAIT_SECONDS, may_resume=False)
    return Rpcs(call, request.remote or "", gateway.limits.chunks)


class ApiCall(NamedTuple):
    """A request to the API, whose key has been accepted."""

    request: web.Request
    gateway: Gateway
    rpcs: Rpcs

    @property
    def namespace(self) -> Namespace:
        return self.rpcs.call.namespace

    async def find_sandbox(self) -> pb.Sandbox:
        """Return the sandbox that the path names. With a key, the id's proof is not needed."""
        name, _ = identity.parse_id(self.request.match_info["id"])
        if sandbox := await _find(self.namespace, name):
            return sandbox
        raise NotFound("SANDBOX_NOT_FOUND", "the sandbox is unknown, or has ended")


@contextlib.asynccontextmanager
async def admit(
    request: web.Request, gateway: Gateway, limit: StreamLimit
) -> AsyncIterator[ApiCall]:
    # Require the header even under --no-auth, since a page of another origin cannot send it.
    if not (key := request.headers.get("X-API-Key", "")) or not key.isascii():
        raise Unauthenticated("TOKEN_MISSING", "set E2B_API_KEY to a Rewarm token")
    headers = (
        ("authorization", f"Bearer {key}"),
        (NAMESPACE_HEADER, request.headers.get(NAMESPACE_HEADER, "")),
    )
    # Even listing needs CreateSandbox's role, since a listed id gives access to a sandbox's ports.
    caller, name = await gateway.authenticator.admit(headers, "CreateSandbox")
    # DNS rebinding: a site that resolves its name to 127.0.0.1 could otherwise use the API.
    is_local = is_loopback_host(request.host) or gateway.origin.label_of(request.host)
    if caller is ANONYMOUS and not is_local:
        raise PermissionDenied("LOOPBACK_ONLY", "under --no-auth, call localhost or its address")
    with limit.acquire(name, caller.token_id, fields.body_size(request)):
        if request.method != "GET":
            gateway.namespaces.check_limit(name)
            await gateway.namespaces.ensure_open(name)
        yield ApiCall(
            request, gateway, _rpcs(request, gateway, caller, gateway.namespaces.get(name))
        )


class Guest(NamedTuple):
    """The sandbox that a request is for. The request has proved that it knows the secret id."""

    sandbox: pb.Sandbox
    secrets: Secrets
    rpcs: Rpcs

    @property
    def ref(self) -> identity.Ref:
        return identity.ref(self.sandbox)

    def grant(self, port: int) -> Grant:
        sandbox = self.sandbox
        return Grant(self.rpcs.call.namespace.name, sandbox.sandbox_id, sandbox.uid, port)

    async def reload(self) -> pb.Sandbox:
        """Return the sandbox as it is now. Raise if it has been killed."""
        sandbox = await _find(self.rpcs.call.namespace, self.sandbox.sandbox_id)
        if sandbox is None or sandbox.uid != self.sandbox.uid:
            raise not_running_error()
        return sandbox

    async def wake(self) -> None:
        """Resume the sandbox if it is suspended. Raise if it is paused without `auto_resume`."""
        await handovers.settle(self.rpcs.call.namespace, self.sandbox.sandbox_id)
        sandbox = await self.reload()
        if identity.is_paused(sandbox) and not Options.of(sandbox).auto_resume:
            raise not_running_error()
        if identity.is_paused(sandbox):
            timeout = max(sandbox.lifecycle.timeout.seconds, pausing.DEFAULT_TIMEOUT)
            await pausing.resume(self.rpcs, sandbox, timeout)
        elif is_suspended(sandbox):
            request = pb.ResumeSandboxRequest(**self.ref)
            await self.rpcs.resuming().run(request, pb.ResumeSandboxResponse)


async def find_guest(request: web.Request, gateway: Gateway, sandbox_id: str) -> Guest:
    """Return the sandbox with this E2B id. A wrong id gets the same error as an ended sandbox."""
    name, namespace_hash = identity.parse_id(sandbox_id)
    for namespace in list(gateway.namespaces):
        is_candidate = identity.hash_namespace(namespace.name) == namespace_hash
        if is_candidate and (sandbox := await _find(namespace, name)):
            secrets = derive_secrets(gateway, namespace.name, sandbox)
            if identity.is_equal(sandbox_id, secrets.sandbox_id):
                return Guest(sandbox, secrets, _rpcs(request, gateway, _SANDBOX_CALLER, namespace))
    raise not_running_error()
