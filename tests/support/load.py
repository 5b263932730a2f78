"""Background writes for tests that inject a fault."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from tests.support.builders import runtime
from tests.support.processes import eventually


@contextlib.contextmanager
def background_writes(client, prefix="load", callers=3):
    """Create snapshots, reserve and release in a loop. A failed call fails the block."""
    written, numbers, done = [], itertools.count(), threading.Event()

    def call():
        while not done.is_set():
            name = f"{prefix}-{next(numbers)}"
            client.create_snapshot(snapshot_id=name, runtime=runtime())
            written.append(name)
            client.reserve(sandbox_id=name, runtime=runtime())
            client.release(sandbox_id=name)

    def wait_for(count):
        target = len(written) + count
        eventually(lambda: len(written) >= target or any(future.done() for future in futures), 90)

    with ThreadPoolExecutor(callers) as pool:
        futures = [pool.submit(call) for _ in range(callers)]
        try:
            yield SimpleNamespace(written=written, wait_for=wait_for)
        finally:
            done.set()
    for future in futures:
        future.result()
