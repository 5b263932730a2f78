"""Opens and pools the gateway's HTTP connections to sandboxes, and wakes suspended sandboxes."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

import h11

from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._system.tasks import finishes_within
from rewarm._values.sandboxes import is_suspended
from rewarm.errors import FailedPrecondition, NotFound, RewarmError, Unavailable
from rewarm_server.access.grants import Grant
from rewarm_server.fleet.state import Fleet
from rewarm_server.gateway.limits import MAX_HEAD_BYTES, MAX_WAIT_SECONDS, STALL_SECONDS, Limits
from rewarm_server.keyed_lock import KeyedLock
from rewarm_server.namespaces.registry import Namespaces
from rewarm_server.operations import guest, lifecycle
from rewarm_server.operations.context import Namespace
from rewarm_server.operations.lifecycle import Deadline, Target
from rewarm_server.sandboxes import records
from rewarm_server.worker_clients import Tunnel

# Waits out a sandbox's handover, and resumes the sandbox or raises if it is then suspended.
Waker = Callable[[], Awaitable[object]]

# Common web servers close an idle connection after two seconds or more.
_IDLE_SECONDS = 1.0
SWEEP_INTERVAL = 0.1
# Only a running launch gives these errors, so reading the store and retrying would not help.
_FINAL_REASONS = ("PORT_CLOSED", "TOO_MANY_CONNECTIONS", "SANDBOX_LIMIT_REACHED")


class Upstream:
    """One HTTP/1.1 connection to a port of one launch."""

    def __init__(self, tunnel: Tunnel, launch_id: str, cleanup: contextlib.AsyncExitStack) -> None:
        self.tunnel = tunnel
        self.launch_id = launch_id
        self.http = h11.Connection(h11.CLIENT, MAX_HEAD_BYTES)
        self.idle_since = 0.0
        self.close = cleanup.aclose

    async def send(self, *events: h11.Event) -> None:
        if data := b"".join(self.http.send(event) or b"" for event in events):
            await self.write(data)

    async def write(self, data: bytes) -> None:
        # Time out, since we do not read from the caller meanwhile, and would not see it leave.
        if not await finishes_within(STALL_SECONDS, self.tunnel.write(data)):
            message = f"the server in the sandbox has read nothing for {STALL_SECONDS} s"
            raise Unavailable("SANDBOX_STALLED", message)

    async def receive(self) -> h11.Event:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.tunnel.read())
        assert isinstance(event, h11.Event)
        return event


class Upstreams:
    def __init__(self, namespaces: Namespaces, limits: Limits) -> None:
        self._namespaces = namespaces
        self._limits = limits
        self._waking = KeyedLock()
        self._idle = defaultdict[Grant, list[Upstream]](list)

    async def open(self, grant: Grant, waker: Waker | None, *, is_long_lived: bool) -> Upstream:
        """Connect to the port. If the sandbox is suspended or moving, wait until it runs.

        Without a `waker`, any suspended sandbox is resumed.
        """
        request = calls.TunnelRequest(port=grant.port, is_long_lived=is_long_lived)
        try:
            async with asyncio.timeout(MAX_WAIT_SECONDS), contextlib.AsyncExitStack() as stack:
                tunnel = await self._connect(grant, waker, request, stack)
                return Upstream(tunnel, request.launch_id, stack.pop_all())
        except TimeoutError:
            message = f"the sandbox has not answered within {MAX_WAIT_SECONDS} s"
            raise Unavailable("WAKE_TIMED_OUT", message) from None

    async def wake(self, grant: Grant, waker: Waker) -> None:
        """Call `waker` unless the sandbox runs. Requests take turns, or each would place it."""
        mirror = self._namespaces.get(grant.namespace).mirror
        if _find_running(mirror.view, grant):
            return
        with self._limits.waiting(grant):
            async with self._waking.acquire(grant.uid):
                if not _find_running(mirror.view, grant):
                    await waker()

    def take_idle(self, grant: Grant) -> Upstream | None:
        """Return a connection from an earlier request. The server may have closed it since."""
        idle = self._idle.get(grant)
        return idle.pop() if idle and self._is_current(grant, idle[-1]) else None

    async def release(self, grant: Grant, upstream: Upstream, *, may_keep: bool) -> None:
        """Close a connection, or keep it for another request if its exchange is complete."""
        http = upstream.http
        is_complete = http.our_state is http.their_state is h11.DONE
        if may_keep and is_complete and http.trailing_data == (b"", False):
            http.start_next_cycle()
            upstream.idle_since = time.monotonic()
            self._idle[grant].append(upstream)
        else:
            await self._close(upstream)

    async def sweep(self, idle_seconds: float = _IDLE_SECONDS) -> None:
        """Close the idle connections that are old, or that a checkpoint would have to wait for."""
        cutoff, stale = time.monotonic() - idle_seconds, list[Upstream]()
        for grant, idle in list(self._idle.items()):
            is_current = bool(idle) and self._is_current(grant, idle[-1])
            while idle and (not is_current or idle[0].idle_since <= cutoff):
                stale.append(idle.pop(0))
            if not idle:
                del self._idle[grant]
        await asyncio.gather(*map(self._close, stale))

    async def _close(self, upstream: Upstream) -> None:
        try:
            # Pace the closing too, since a thousand callers can leave at once.
            await self._limits.chunks.take_turn()
        finally:
            await upstream.close()

    def _is_current(self, grant: Grant, upstream: Upstream) -> bool:
        launch = _find_running(self._namespaces.get(grant.namespace).mirror.view, grant)
        return launch is not None and launch.launch_id == upstream.launch_id

    async def _connect(
        self,
        grant: Grant,
        waker: Waker | None,
        request: calls.TunnelRequest,
        stack: contextlib.AsyncExitStack,
    ) -> Tunnel:
        namespace = await self._open_namespace(grant.namespace)
        # Reach a running sandbox without reading the store, so that this works in a store outage.
        if launch := _find_running(fleet := namespace.mirror.view, grant):
            request.launch_id = launch.launch_id
            try:
                connecting = namespace.worker_clients.for_sandbox(fleet, launch, enters=True)
                return await (await stack.enter_async_context(connecting)).open_tunnel(request)
            except RewarmError as error:
                if error.reason in _FINAL_REASONS:
                    raise
                await stack.aclose()
        target = Target(grant.sandbox_id, grant.uid, Deadline.within(MAX_WAIT_SECONDS))
        # Only the waker may resume the sandbox, even if another suspend follows at once.
        unless_suspended = target._replace(deadline=target.deadline._replace(may_resume=False))
        while True:
            await self.wake(grant, waker or partial(lifecycle.wake, namespace, target))
            try:
                with self._limits.waiting(grant):
                    opening = guest.open_tunnel(namespace, unless_suspended, request)
                    return await stack.enter_async_context(opening)
            except FailedPrecondition:
                sandbox = records.find(namespace.mirror.view, grant.sandbox_id, grant.uid)
                if not is_suspended(sandbox):
                    raise

    async def _open_namespace(self, name: str) -> Namespace:
        if self._namespaces.only not in ("", name):
            raise NotFound("NAMESPACE_NOT_SERVED", "this gateway serves another namespace")
        self._namespaces.check_limit(name)
        await self._namespaces.ensure_open(name)
        return self._namespaces.get(name)


def _find_running(fleet: Fleet, grant: Grant) -> pb.Sandbox | None:
    """Return the sandbox's launch if it runs, and no handover or stop is pending."""
    record = fleet.sandboxes.get(grant.sandbox_id)
    if record is None or record.HasField("intent") or record.suspends_again:
        return None
    launch = record.sandbox
    is_running = launch.state == pb.SANDBOX_STATE_RUNNING and not records.is_stopped(record, launch)
    return launch if is_running and records.uid_of(launch) == grant.uid else None
