"""The entry point of rewarm-worker."""

import gc
import os
from functools import partial

from rewarm._app import program
from rewarm_worker.settings import Settings

app = program.new_app("rewarm-worker", usage="--sandbox-class CHOICE [OPTIONS]")


@app.default
def run(*, settings: Settings) -> None:
    """Register this host's runtimes, and run sandboxes.

    $ rewarm-worker --sandbox-class gvisor --token-file worker.token
    $ rewarm-worker --sandbox-class gvisor --runsc ./new --restorable-runsc ./old
    $ rewarm-worker --sandbox-class microvm --kernel /vmlinuz
    """
    # Child processes exec at once, so gRPC need not stop its threads for each fork.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    # These are imported late, so that --help stays fast. The garbage collector is off meanwhile,
    # and skips their objects afterwards, since modules are never freed.
    gc.disable()
    from rewarm._app import logs
    from rewarm._system import tasks
    from rewarm_worker.daemon import serve

    gc.freeze()
    gc.enable()
    logs.configure(settings.log_level)
    tasks.run_until_stopped(partial(serve, settings))


def main() -> None:
    program.run(app)
