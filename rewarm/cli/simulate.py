"""rewarm simulate"""

import asyncio
from typing import Annotated

from cyclopts import App, Parameter, validators

from rewarm import logs, program
from rewarm.cli import output
from rewarm.cli.common import Common
from rewarm.client.clients import AsyncClient
from rewarm.simulate import fleet as simulated
from rewarm.text import count

app = App("simulate", help="Run stand-ins against the real API.")


@app.command
def fleet(
    *,
    workers: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=100_000))] = 20,
    prefix: str = "sim",
    common: Common = Common(),
) -> None:
    """Keep a mixed fleet of fake workers alive until Ctrl-C. They run nothing.

    Args:
        workers: How many.
        prefix: What their ids and pools start with.
    """
    logs.configure("error")
    with common.connect() as client:
        # The workers would wait quietly for a server that is not there.
        client.list_pools(page_size=1)
    options = common.options()
    options["token"] = common.token()

    async def announce() -> None:
        output.say(f"{count(workers, 'simulated worker')} registered. Ctrl-C removes them.")

    async def run(stop: asyncio.Event) -> None:
        requests = (simulated.worker(number, prefix) for number in range(workers))
        async with AsyncClient(common.server, **options) as client:
            await program.until_set(stop, simulated.keep_alive(client, requests, announce))

    program.run_until_stopped(run)
