"""rewarm-worker."""

import os
from functools import partial

from rewarm import logs, program
from rewarm_worker.daemon import serve
from rewarm_worker.settings import Settings

app = program.new_app("rewarm-worker", "Registers this host's runtimes, and runs sandboxes.")


@app.default
def run(*, settings: Settings) -> None:
    logs.configure(settings.log_level)
    # Children exec at once, so gRPC need not stop its threads for each.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    program.run_until_stopped(partial(serve, settings))


def main() -> None:
    program.run(app)
