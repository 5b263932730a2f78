"""rewarm-agent."""

import asyncio
from functools import partial
from urllib.parse import quote

from rewarm import AsyncClient, files, logs, program
from rewarm.machine import host_id
from rewarm_agent import health
from rewarm_agent.memory import Memory, exclusively
from rewarm_agent.node import NodeKeeper
from rewarm_agent.reloading import Reloader
from rewarm_agent.reporter import Reporter
from rewarm_agent.settings import Settings

app = program.new_app(
    "rewarm-agent", "Prepares a machine, checks its health, and enrolls its GPUs."
)


@app.default
def run(*, settings: Settings | None = None) -> None:
    settings = _checked(settings or Settings())
    machine_id = host_id() if settings.machine_id is None else settings.machine_id
    data_dir = settings.data_dir or files.state_dir() / f"agent-{quote(machine_id, safe='')}"
    with exclusively(files.make_data_dir(data_dir)) as memory:
        program.run_until_stopped(partial(_serve, settings, machine_id, memory))


def _checked(settings: Settings) -> Settings:
    settings.check()
    logs.configure(settings.log_level)
    return settings


def _read_again() -> Settings:
    _, arguments, _ = app.parse_args(exit_on_error=False, print_error=False)
    return _checked(arguments.arguments.get("settings") or Settings())


async def _serve(first: Settings, machine_id: str, memory: Memory, stop: asyncio.Event) -> None:
    reloader = Reloader(first, _read_again)
    reporter = Reporter(machine_id, first.pool)
    while not stop.is_set():
        settings = reloader.settings
        async with AsyncClient(settings.server, **settings.options()) as client:
            keeper = NodeKeeper(settings, memory, reporter, client)
            tending = _tend(settings, memory, reporter, keeper)
            await program.until_set(stop, reloader.reloaded(), reporter.run(client), tending)
            if stop.is_set() and not settings.thunder_keep_node:
                await keeper.unenroll()


async def _tend(settings: Settings, memory: Memory, reporter: Reporter, keeper: NodeKeeper) -> None:
    if not await health.initialise(settings, memory, reporter):
        # A script that has failed is run again only after a reload or a restart.
        await asyncio.Event().wait()
    if settings.thunder_installer:
        await program.first_of(
            health.watch(settings, reporter), keeper.run(settings.thunder_installer)
        )
    reporter.set_thunder("")
    await health.watch(settings, reporter)


def main() -> None:
    program.run(app)
