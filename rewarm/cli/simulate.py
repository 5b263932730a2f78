"""rewarm simulate"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from rewarm._app.flags import Count, Pairs, Seconds
from rewarm._app.settings import DAEMON_HELP, SETTING
from rewarm._app.variables import read_variable
from rewarm._setup_errors import SetupError
from rewarm._values.addresses import Address
from rewarm._values.text import count
from rewarm._values.units import parse_pairs
from rewarm.cli import output
from rewarm.cli.common import Common, noun
from rewarm.cli.lazy import clients

if TYPE_CHECKING:
    import asyncio

app = noun("simulate")


@app.command
def fleet(
    *,
    workers: Annotated[Count, Parameter(validator=validators.Number(gte=1, lte=100_000))] = 20,
    prefix: str = "sim",
    common: Common = Common(),
) -> None:
    """Keep a mixed fleet of fake workers alive until Ctrl-C. They run nothing.

    $ rewarm simulate fleet --workers 500

    Args:
        workers: The number of workers.
        prefix: The prefix of their ids and pools.
    """
    from rewarm._app import logs
    from rewarm._system import tasks
    from rewarm.simulate import fleet as simulated

    logs.configure("error")
    # Fail here if the server is down, since the workers would retry silently.
    common.connect().list_pools(page_size=1)
    common = common.pinned()

    async def announce() -> None:
        output.echo(f"{count(workers, 'simulated worker')} registered. Ctrl-C removes them.")

    async def run(stop: asyncio.Event) -> None:
        requests = (simulated.build_worker(number, prefix) for number in range(workers))
        async with clients.AsyncClient(common.server, **common.options()) as client:
            await tasks.run_until(stop, simulated.keep_alive(client, requests, announce))

    tasks.run_until_stopped(run)


@app.command(default_parameter=SETTING, help_epilogue=DAEMON_HELP)
def thunder(
    *,
    listen: str = "127.0.0.1:7420",
    switch: Pairs = (),
    fault_rate: Annotated[float, Parameter(validator=validators.Number(gte=0, lte=1))] = 0,
    latency: Annotated[Seconds, Parameter(validator=validators.Number(gte=0, lte=600))] = 0,
    seed: int = 0,
    config: Path | None = None,
) -> None:
    """Simulate Thunder Compute's API and installer, until Ctrl-C.

    It accepts the token in THUNDER_API_TOKEN, or else generates one.

    $ rewarm simulate thunder --latency 200ms --fault-rate 0.2

    Args:
        listen: The loopback address to listen on.
        switch: Choose a failure, or how an undocumented part of Thunder behaves. Repeatable.
        fault_rate: The share of API calls that fail, half of them after taking effect.
        latency: The delay before each response.
        seed: The random seed for the faults.
        config: A TOML file of settings.
    """
    from rewarm._system import tasks
    from rewarm.simulate.thunder import faults, model, server

    address = Address.parse(listen)
    if not address.is_loopback:
        raise SetupError(f"{address} is not on loopback, and anyone could control the simulator")
    address, api_token = address.check_free(), read_variable("THUNDER_API_TOKEN")
    switches = parse_pairs("--switch", switch)
    state = model.Thunder(api_token or f"tcapi_{os.urandom(8).hex()}", switches)
    url = f"http://{address}"
    simulator = server.Simulator(state, url, latency=latency, seed=seed)
    simulator.faults.replace(faults.random_faults(fault_rate), state.now())

    async def run(stop: asyncio.Event) -> None:
        async with server.serving(simulator, address):
            token = "" if api_token else f" THUNDER_API_TOKEN={state.api_token}"
            output.echo("A simulated Thunder is serving. It has no real GPUs. Ctrl-C stops it.")
            output.echo(f"  For the server:  export THUNDER_API_URL={url}{token}")
            output.echo(f"  For an agent:    --thunder-installer {url}/install.sh")
            await stop.wait()

    tasks.run_until_stopped(run)
