"""Shedding: under overload, a quick refusal instead of a late answer, and heartbeats last.

Calls that wait for the store are counted here. Those that wait for the CPU cannot be: they queue
inside gRPC, one queue for each RPC. So the server times a call of its own through each busy queue.
"""

import asyncio
import contextlib
import secrets
import time
from collections import Counter

import grpc

from rewarm.errors import OVERLOADED, ResourceExhausted

MAX_CALLS, MAX_BYTES, MAX_WAIT = 10_000, 256 * 2**20, 2.0
# Without these, workers are lost, and an overload becomes an outage.
VITAL, _VITAL_FACTOR = frozenset({"Heartbeat", "RegisterWorker", "ReportMachine"}), 5
PROBE_INTERVAL, _BUSY_CALLS = 0.25, 3


class LoadShedder:
    def __init__(self) -> None:
        self.probe = "rewarm-probe", secrets.token_hex(16)
        """The header with which the server calls itself."""
        self._calls = self._bytes = 0
        self._recent = Counter[tuple[str, str]]()
        self._probing: dict[str, tuple[float, asyncio.Task[None]]] = {}

    def arrive(self, rpc: str, path: str) -> None:
        """Count a call while its token is checked. Raises, or must be followed by `leave`."""
        self._recent[rpc, path] += 1
        if rpc in self._probing:
            _shed(rpc, (time.monotonic() - self._probing[rpc][0]) / MAX_WAIT)
        self.enter(rpc, 0)

    def enter(self, rpc: str, size: int) -> None:
        """Count a call while it is handled. Raises, or must be followed by `leave`."""
        _shed(rpc, max(self._calls / MAX_CALLS, self._bytes / MAX_BYTES))
        self._calls += 1
        self._bytes += size

    def leave(self, size: int) -> None:
        self._calls -= 1
        self._bytes -= size

    async def send_probes(self, own_port: grpc.aio.Channel) -> None:
        recent, self._recent = self._recent, Counter()
        for (rpc, path), calls in recent.items():
            if calls >= _BUSY_CALLS and rpc not in self._probing:
                sending = asyncio.create_task(self._send_probe(own_port, rpc, path))
                self._probing[rpc] = time.monotonic(), sending

    async def _send_probe(self, own_port: grpc.aio.Channel, rpc: str, path: str) -> None:
        try:
            with contextlib.suppress(grpc.RpcError):
                call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = own_port.unary_unary(path)
                await call(b"", metadata=(self.probe,))
        finally:
            del self._probing[rpc]


def _shed(rpc: str, strain: float) -> None:
    if strain >= (_VITAL_FACTOR if rpc in VITAL else 1):
        raise ResourceExhausted(OVERLOADED, "the server is overloaded; try again, with backoff")
