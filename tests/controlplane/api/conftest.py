import contextlib

import pytest

from tests.support.fake_worker import FakeWorker


@pytest.fixture
def start_fake_worker():
    with contextlib.ExitStack() as stack:

        def start(client, *args, **options):
            fake = FakeWorker(client, *args, **options)
            stack.callback(fake.stop)
            return fake

        yield start


@pytest.fixture
def fake(client, start_fake_worker):
    """A fake worker with init, which runs the sandbox "box"."""
    worker = start_fake_worker(client)
    client.create_sandbox(sandbox_id="box", spec={"image": "a"})
    return worker
