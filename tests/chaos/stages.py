"""The real processes of a run. Leaving a stage ends them all."""

import asyncio
import contextlib
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import redis

from tests.chaos.fleet import LEASE
from tests.chaos.link import Link
from tests.support.processes import Server
from tests.support.redis_sets import Sentinels
from tests.support.thunder import Thunder

TERMS = "--lease-ttl", LEASE, "--purge-after", 3600


@dataclass
class Stage:
    thunder: Thunder
    servers: list[Server]
    store: Sentinels | None = None
    links: list[Link] = field(default_factory=list)


@contextlib.asynccontextmanager
async def replicated(folder, planted=(), terms=TERMS):
    """Three replicas on a Redis whose failover keeps each acknowledged write."""
    async with contextlib.AsyncExitStack() as stack:
        thunder, store = _thunder(folder), Sentinels(folder / "redis")
        stack.callback(store.stop)
        await start(stack, thunder, store)
        set_patience(store, CALM_MILLIS)
        links = [await stack.enter_async_context(Link(store)) for _ in range(3)]
        flags = *terms, "--redis-wait-replicas=1"
        servers = [
            _server(folder / f"replica{n}", thunder, planted, *flags, url=it.url)
            for n, it in enumerate(links)
        ]
        await start(stack, *servers)
        yield Stage(thunder, servers, store, links)


@contextlib.asynccontextmanager
async def embedded(folder, planted=(), terms=TERMS, small_disk=True):
    """One server on SQLite. A small disk needs root."""
    async with contextlib.AsyncExitStack() as stack:
        thunder = _thunder(folder)
        server = _server(folder / "server", thunder, planted, *terms)
        if small_disk:
            server.data_dir.mkdir()
            mount = ["mount", "-t", "tmpfs", "-o", "size=32m,mode=700", "none", server.data_dir]
            await asyncio.to_thread(subprocess.run, mount, check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", server.data_dir], check=True)
        await start(stack, thunder, server)
        yield Stage(thunder, [server])


# Between faults, a busy machine must not pass for a dead master.
CALM_MILLIS = 30_000


def set_patience(store, millis):
    for port in store.ports:
        with redis.Redis("127.0.0.1", port, protocol=2) as sentinel:
            sentinel.execute_command("SENTINEL SET", "main", "down-after-milliseconds", millis)


def _thunder(folder):
    # The awkward answer: only a revoke of the client itself ends it.
    return Thunder(folder / "thunder", used_token_delete="leaves-live")


def _server(folder, thunder, planted, *flags, url=None):
    env = dict(thunder.settings)
    if planted:
        env |= {"PYTHONPATH": Path(__file__).parent / "planted", "PLANTED": ",".join(planted)}
    usual = "--thunder-reap-interval", 1, "--thunder-token-ttl", 10
    return Server(folder, *usual, *flags, redis_url=url, env=env)


async def start(stack, *processes):
    for process in processes:
        if not isinstance(process, Sentinels):
            stack.callback(lambda process=process: process.popen and process.kill())
    starts = (asyncio.to_thread(each.start) for each in processes)
    # All must have finished starting before any is cleared away.
    for result in await asyncio.gather(*starts, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
