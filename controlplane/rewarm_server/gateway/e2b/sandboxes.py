"""The API's routes that create, change and end a sandbox."""

import asyncio
import contextlib
import secrets
from copy import copy

from aiohttp import web

from rewarm import v1 as pb
from rewarm._values.sandboxes import is_suspended
from rewarm._values.text import quote
from rewarm._values.times import duration, seconds
from rewarm.errors import AlreadyExists, FailedPrecondition, NotFound, RewarmError
from rewarm_server import validation
from rewarm_server.gateway.e2b import egress, errors, fields, identity, pausing, views
from rewarm_server.gateway.e2b.access import ApiCall
from rewarm_server.gateway.e2b.fields import Fields
from rewarm_server.gateway.e2b.identity import Options, ref
from rewarm_server.operations import handovers

MAX_FORKS, _FORKS_AT_ONCE = 100, 10
# If the gateway dies during a fork, its snapshot expires.
_FORK_SNAPSHOT_SECONDS = 3600


def _read_timeout(body: Fields) -> int:
    return body.number("timeout", pausing.DEFAULT_TIMEOUT, high=pausing.MAX_TIMEOUT)


def _read_new_sandbox(body: Fields) -> tuple[pb.CreateSandboxRequest, Options]:
    network = body.child("network")
    options = Options(
        template=validation.check_id("templateID", body.text("templateID")),
        auto_pause=body.flag("autoPause"),
        auto_resume=body.child("autoResume").flag("enabled"),
        public=network.flag("allowPublicTraffic", default=True),
    )
    body.flag("secure")  # A call into a sandbox always needs its token.
    body.require_default("autoPauseMemory", default=True)
    network.require_default("exposeLocalhostPorts", default=True)
    metadata = body.text_map("metadata")
    if metadata != identity.user_metadata(metadata):
        raise body.invalid("metadata", f'keys may not start with "{identity.RESERVED_METADATA}"')
    resources = pb.Resources(
        cpu_millis=1000 * body.number("cpuCount", high=100_000),
        memory_bytes=body.number("memoryMB") << 20,
    )
    rules = egress.read(network, has_internet=body.flag("allow_internet_access", default=True))
    spec = pb.SandboxSpec(
        env=body.text_map("envVars"),
        resources=resources,
        egress=rules if rules.ListFields() else None,
    )
    return pb.CreateSandboxRequest(spec=spec, metadata=metadata | options.to_metadata()), options


async def _start(
    call: ApiCall, request: pb.CreateSandboxRequest, options: Options, lifetime: int
) -> views.Json:
    request = copy(request)
    request.sandbox_id = identity.new_name(call.namespace.mirror.now())
    request.lifecycle.CopyFrom(pausing.to_lifecycle(options, max(lifetime, pausing.START_TIMEOUT)))
    sandbox = (await call.rpcs.run(request, pb.CreateSandboxResponse)).sandbox
    if lifetime < pausing.START_TIMEOUT:
        await pausing.set_timeout(call.rpcs, sandbox, lifetime)
    return views.describe_fully(call, sandbox)


async def create(call: ApiCall) -> web.Response:
    with await fields.read(call.request) as body:
        request, options = _read_new_sandbox(body)
        timeout = _read_timeout(body)
    if await is_template(call, options.template):
        # A template whose variants are still being built starts cold.
        request.template_id, request.allow_cold_start = options.template, True
    else:
        request.snapshot_id = options.template
    try:
        return web.json_response(await _start(call, request, options, timeout), status=201)
    except NotFound as error:
        if error.reason != "SNAPSHOT_NOT_FOUND":
            raise
        message = (
            f"no template or snapshot is named {quote(options.template)}; "
            "make one with `rewarm template apply`"
        )
        raise NotFound("TEMPLATE_NOT_FOUND", message) from None


async def is_template(call: ApiCall, name: str) -> bool:
    return (await call.namespace.mirror.latest()).templates.get(name) is not None


async def get(call: ApiCall) -> web.Response:
    if (sandbox := await call.find_sandbox()).state == pb.SANDBOX_STATE_CHECKPOINTING:
        # E2B has no state between running and paused, so wait for the outcome.
        with contextlib.suppress(RewarmError):
            await handovers.settle(call.namespace, sandbox.sandbox_id)
        sandbox = await call.find_sandbox()
    call.rpcs.audit_access_token(sandbox)
    return web.json_response(views.describe_fully(call, sandbox))


async def kill(call: ApiCall) -> web.Response:
    request = pb.StopSandboxRequest(**ref(await call.find_sandbox()), grace_period=duration(0))
    await call.rpcs.run(request, pb.StopSandboxResponse)
    return web.Response(status=204)


async def pause(call: ApiCall) -> web.Response:
    with await fields.read(call.request) as body:
        body.require_default("memory", default=True)
    if identity.is_paused(sandbox := await call.find_sandbox()):
        raise AlreadyExists("SANDBOX_PAUSED", "the sandbox is paused already")
    await pausing.pause(call.rpcs, sandbox)
    return web.Response(status=204)


async def connect(call: ApiCall) -> web.Response:
    """Resume the sandbox if it is paused. Otherwise the timeout may only grow."""
    with await fields.read(call.request) as body:
        timeout = _read_timeout(body)
        body.require_default("memory", default=True)
    sandbox = await call.find_sandbox()
    # A pause that is under way, or that failed halfway, has changed the timeout's action.
    action = pausing.to_lifecycle(Options.of(sandbox), timeout).on_timeout
    if identity.is_paused(sandbox) or sandbox.lifecycle.on_timeout != action:
        await pausing.resume(call.rpcs, sandbox, timeout)
    else:
        if is_suspended(sandbox):
            # Its timeout runs on during the resume, and must not pass meanwhile.
            timeout = max(timeout, pausing.START_TIMEOUT)
        if call.namespace.mirror.now() + timeout > seconds(sandbox.timeout_time):
            await pausing.set_timeout(call.rpcs, sandbox, timeout)
        # Resume anyway: the timeout may have begun a pause, and the call puts this caller in the
        # audit log, since the response has the sandbox's tokens.
        request = pb.ResumeSandboxRequest(**ref(sandbox))
        await call.rpcs.resuming().run(request, pb.ResumeSandboxResponse)
    return web.json_response(views.describe_fully(call, sandbox))


async def find_running(call: ApiCall) -> pb.Sandbox:
    if identity.is_paused(sandbox := await call.find_sandbox()):
        raise FailedPrecondition("SANDBOX_PAUSED", "the sandbox is paused; connect to it first")
    return sandbox


async def set_timeout(call: ApiCall) -> web.Response:
    with await fields.read(call.request) as body:
        timeout = _read_timeout(body)
    await pausing.set_timeout(call.rpcs, await find_running(call), timeout)
    return web.Response(status=204)


async def set_network(call: ApiCall) -> web.Response:
    with await fields.read(call.request) as body:
        rules = egress.read(body, has_internet=body.flag("allow_internet_access", default=True))
    request = pb.UpdateSandboxRequest(**ref(await call.find_sandbox()), egress=rules)
    await call.rpcs.run(request, pb.UpdateSandboxResponse)
    return web.Response(status=204)


async def fork(call: ApiCall) -> web.Response:
    with await fields.read(call.request) as body:
        timeout, count = _read_timeout(body), body.number("count", 1, low=1, high=MAX_FORKS)
    source, snapshot_id = await find_running(call), f"fork-{secrets.token_hex(8)}"
    checkpoint = pb.CheckpointSandboxRequest(
        **ref(source),
        snapshot_id=snapshot_id,
        leave_running=True,
        ttl=duration(_FORK_SNAPSHOT_SECONDS),
    )
    await call.rpcs.resuming().run(checkpoint, pb.CheckpointSandboxResponse)
    request = pb.CreateSandboxRequest(
        snapshot_id=snapshot_id,
        metadata=source.metadata,
        pool=source.constraints.pool,
        labels=source.constraints.labels,
    )
    if source.HasField("egress"):
        request.spec.egress.CopyFrom(source.egress)

    slots = asyncio.Semaphore(_FORKS_AT_ONCE)

    async def start_one() -> views.Json:
        try:
            async with slots:
                return {"sandbox": await _start(call, request, Options.of(source), timeout)}
        except RewarmError as error:
            return {"error": errors.to_rest(error)}

    results = await asyncio.gather(*(start_one() for _ in range(count)))
    with contextlib.suppress(RewarmError):
        deletion = pb.DeleteSnapshotRequest(snapshot_id=snapshot_id)
        await call.rpcs.run(deletion, pb.DeleteSnapshotResponse)
    return web.json_response(results, status=201)
