"""The agent's main loop, which wires its parts together."""

import asyncio
from collections.abc import Callable
from urllib.parse import quote

from rewarm._app import logs
from rewarm._system import files, tasks
from rewarm._system.machine import host_id
from rewarm.client.clients import AsyncClient
from rewarm_agent import health
from rewarm_agent.node import NodeManager
from rewarm_agent.reloading import Reloader
from rewarm_agent.reporter import Reporter
from rewarm_agent.settings import Settings
from rewarm_agent.state_file import AgentState, lock_state


async def serve(initial: Settings, reload: Callable[[], Settings], stop: asyncio.Event) -> None:
    initial.check()
    logs.configure(initial.log_level)
    machine_id = host_id() if initial.machine_id is None else initial.machine_id
    data_dir = initial.data_dir or files.state_dir() / f"agent-{quote(machine_id, safe='')}"
    with lock_state(files.make_data_dir(data_dir)) as state:
        reloader = Reloader(initial, reload)
        await _run_with_reloads(reloader, Reporter(machine_id, initial.pool), state, stop)


async def _run_with_reloads(
    reloader: Reloader, reporter: Reporter, state: AgentState, stop: asyncio.Event
) -> None:
    """Run the agent's tasks, and restart them whenever the settings are reloaded."""
    while not stop.is_set():
        settings = reloader.settings
        async with AsyncClient(settings.server, **settings.options()) as client:
            node = NodeManager(settings, state, reporter, client)
            managing = _manage_machine(settings, state, reporter, node)
            await tasks.run_until(stop, reloader.wait_for_reload(), reporter.run(client), managing)
            if stop.is_set() and not settings.thunder_keep_node:
                await node.unenroll_if_unused()


async def _manage_machine(
    settings: Settings, state: AgentState, reporter: Reporter, node: NodeManager
) -> None:
    if not await health.run_init_scripts(settings, state, reporter):
        # A script that has failed is run again only after a reload or a restart.
        await asyncio.Event().wait()
    if url := settings.thunder_installer:
        await tasks.race(health.run_checks(settings, reporter), node.run(url))
    reporter.set_thunder("")
    await health.run_checks(settings, reporter)
