"""The entry point of rewarm-server."""

import gc
from functools import partial

from rewarm._app import program
from rewarm_server.settings import Settings

app = program.new_app("rewarm-server", usage="[OPTIONS]")


@app.default
def run(*, settings: Settings | None = None) -> None:
    """Rewarm's control plane.

    $ rewarm-server --http-listen 127.0.0.1:7414
    $ rewarm-server --redis-url redis://127.0.0.1:6379 --lease-ttl 90s
    """
    settings = settings or Settings()
    program.hide_password("--redis-url", settings.redis_url)
    # Collect rarely: the index is millions of long-lived objects, which a full collection scans.
    gc.set_threshold(20_000, 20, 100)
    # These are imported late to keep --help fast.
    from rewarm._app import logs
    from rewarm._system import tasks
    from rewarm_server.server import serve

    logs.configure(settings.log_level)
    tasks.run_until_stopped(partial(serve, settings))


def main() -> None:
    program.run(app)
