"""A sandbox's progress, shown while a slow call waits for it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from rewarm._values import units
from rewarm._values.text import printable
from rewarm.cli import output
from rewarm.cli.lazy import clients, errors, pb

_INTERVAL = 0.5


@contextlib.contextmanager
def show(client: clients.Client, sandbox_id: str) -> Iterator[None]:
    """Show progress: as a spinner on a terminal, and otherwise as a line for each step."""
    from rich.console import Console
    from rich.text import Text

    done, console = threading.Event(), Console(stderr=True, markup=False)

    def watch() -> None:
        last = ""
        with console.status("") if console.is_terminal else contextlib.nullcontext() as status:
            while not done.wait(_INTERVAL):
                with contextlib.suppress(errors.RewarmError):
                    progress = client.get_sandbox(sandbox_id=sandbox_id).sandbox.progress
                    if status:
                        status.update(Text(printable(describe(progress)) or "waiting"))
                    elif progress.step not in ("", last):
                        output.warn(f"{sandbox_id}: {describe(progress)}")
                    last = progress.step

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def describe(progress: pb.Progress) -> str:
    done, total = map(units.format_bytes, (progress.done_bytes, progress.total_bytes))
    if progress.total_bytes:
        return f"{progress.step}: {done} of {total}"
    return f"{progress.step}: {done}" if progress.done_bytes else progress.step
