"""rewarm-worker."""

import asyncio

from rewarm import AsyncClient, Registration, logs, program
from rewarm_worker import probe
from rewarm_worker.settings import Settings

app = program.new_app("rewarm-worker", "Registers this host's runtimes, and keeps its lease.")


@app.default
def run(*, settings: Settings) -> None:
    logs.configure(settings.log_level)
    request = probe.registration(settings)

    async def serve(stop: asyncio.Event) -> None:
        async with AsyncClient(settings.server, **settings.options()) as client:
            await program.until_set(stop, Registration(client, request).run())

    program.run_until_stopped(serve)


def main() -> None:
    program.run(app)
