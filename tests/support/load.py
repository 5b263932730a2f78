"""Callers that keep writing while a test breaks something."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from tests.support.builders import runtime
from tests.support.processes import eventually


@contextlib.contextmanager
def writing(client, prefix="load", callers=3):
    """Records a snapshot, reserves and releases, over and over. A failed call fails the block."""
    written, numbers, done = [], itertools.count(), threading.Event()

    def call():
        while not done.is_set():
            name = f"{prefix}-{next(numbers)}"
            client.create_snapshot(snapshot_id=name, runtime=runtime())
            written.append(name)
            client.reserve(sandbox_id=name, runtime=runtime())
            client.release(sandbox_id=name)

    def wait_for(more):
        goal = len(written) + more
        eventually(lambda: len(written) >= goal or any(each.done() for each in calling), 90)

    with ThreadPoolExecutor(callers) as pool:
        calling = [pool.submit(call) for _ in range(callers)]
        try:
            yield SimpleNamespace(written=written, wait_for=wait_for)
        finally:
            done.set()
    for each in calling:
        each.result()
