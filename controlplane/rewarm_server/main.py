"""rewarm-server."""

import gc
from functools import partial

from rewarm import logs, program
from rewarm_server.server import serve
from rewarm_server.settings import Settings

app = program.new_app("rewarm-server", "Rewarm's control plane.")


@app.default
def run(*, settings: Settings | None = None) -> None:
    settings = settings or Settings()
    logs.configure(settings.log_level)
    # The index is millions of long-lived objects, which a full collection walks for nothing.
    gc.set_threshold(20_000, 20, 100)
    program.run_until_stopped(partial(serve, settings))


def main() -> None:
    program.run(app)
