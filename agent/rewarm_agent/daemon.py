"""The agent's parts, put together."""

import asyncio
from collections.abc import Callable
from urllib.parse import quote

from rewarm._app import logs
from rewarm._system import files, tasks
from rewarm._system.machine import host_id
from rewarm.client.clients import AsyncClient
from rewarm_agent import health
from rewarm_agent.memory import Memory, exclusively
from rewarm_agent.node import NodeKeeper
from rewarm_agent.reloading import Reloader
from rewarm_agent.reporter import Reporter
from rewarm_agent.settings import Settings


async def serve(first: Settings, read_again: Callable[[], Settings], stop: asyncio.Event) -> None:
    _accept(first)
    machine_id = host_id() if first.machine_id is None else first.machine_id
    data_dir = first.data_dir or files.state_dir() / f"agent-{quote(machine_id, safe='')}"
    with exclusively(files.make_data_dir(data_dir)) as memory:
        reloader = Reloader(first, lambda: _accept(read_again()))
        await _follow(reloader, Reporter(machine_id, first.pool), memory, stop)


def _accept(settings: Settings) -> Settings:
    settings.check()
    logs.configure(settings.log_level)
    return settings


async def _follow(
    reloader: Reloader, reporter: Reporter, memory: Memory, stop: asyncio.Event
) -> None:
    """Start afresh with each new set of settings."""
    while not stop.is_set():
        settings = reloader.settings
        async with AsyncClient(settings.server, **settings.options()) as client:
            keeper = NodeKeeper(settings, memory, reporter, client)
            tending = _tend(settings, memory, reporter, keeper)
            await tasks.until_set(stop, reloader.reloaded(), reporter.run(client), tending)
            if stop.is_set() and not settings.thunder_keep_node:
                await keeper.unenroll()


async def _tend(settings: Settings, memory: Memory, reporter: Reporter, keeper: NodeKeeper) -> None:
    if not await health.initialise(settings, memory, reporter):
        # A script that has failed is run again only after a reload or a restart.
        await asyncio.Event().wait()
    if settings.thunder_installer:
        await tasks.first_of(
            health.watch(settings, reporter), keeper.run(settings.thunder_installer)
        )
    reporter.set_thunder("")
    await health.watch(settings, reporter)
