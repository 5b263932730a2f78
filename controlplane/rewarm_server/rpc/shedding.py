"""Load shedding: an overloaded server refuses calls quickly, and refuses heartbeats last.

Calls that wait for the store are counted here. Calls that wait for the CPU cannot be, since they
queue inside gRPC, in one queue per RPC. So the server times a probe call through each busy queue.
"""

import asyncio
import contextlib
import secrets
import time
from collections import Counter

import grpc

from rewarm.errors import OVERLOADED, ResourceExhausted

MAX_CALLS = 10_000
MAX_BYTES = 256 * 2**20
MAX_WAIT = 2.0
# These RPCs get higher limits, since refusing them would make workers LOST.
_CRITICAL_RPCS = frozenset({"Heartbeat", "RegisterWorker", "ReportMachine"})
_CRITICAL_FACTOR = 5
PROBE_INTERVAL = 0.25
_MIN_CALLS_TO_PROBE = 3


class LoadShedder:
    def __init__(self) -> None:
        self.probe_header = "rewarm-probe", secrets.token_hex(16)
        self._calls = self._bytes = 0
        self._arrivals = Counter[tuple[str, str]]()
        self._probes: dict[str, tuple[float, asyncio.Task[None]]] = {}

    def arrive(self, rpc: str, path: str) -> None:
        """Count a call during auth, or raise if overloaded. On success, call `leave` later."""
        self._arrivals[rpc, path] += 1
        if rpc in self._probes:
            _check_load(rpc, (time.monotonic() - self._probes[rpc][0]) / MAX_WAIT)
        self.enter(rpc, 0)

    def enter(self, rpc: str, size: int) -> None:
        """Count a call being handled, or raise if overloaded. On success, call `leave` later."""
        _check_load(rpc, max(self._calls / MAX_CALLS, self._bytes / MAX_BYTES))
        self._calls += 1
        self._bytes += size

    def leave(self, size: int) -> None:
        self._calls -= 1
        self._bytes -= size

    async def send_probes(self, channel: grpc.aio.Channel) -> None:
        arrivals, self._arrivals = self._arrivals, Counter()
        for (rpc, path), calls in arrivals.items():
            if calls >= _MIN_CALLS_TO_PROBE and rpc not in self._probes:
                task = asyncio.create_task(self._send_probe(channel, rpc, path))
                self._probes[rpc] = time.monotonic(), task

    async def _send_probe(self, channel: grpc.aio.Channel, rpc: str, path: str) -> None:
        try:
            with contextlib.suppress(grpc.RpcError):
                call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(path)
                await call(b"", metadata=(self.probe_header,))
        finally:
            del self._probes[rpc]


def _check_load(rpc: str, load: float) -> None:
    if load >= (_CRITICAL_FACTOR if rpc in _CRITICAL_RPCS else 1):
        raise ResourceExhausted(OVERLOADED, "the server is overloaded; retry with backoff")
