"""The SDK when its id is another sandbox's, or when its input or its calls fail."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import rewarm
from rewarm import v1 as pb
from rewarm.sdk import launches
from rewarm.sdk.backends import Backend
from tests.support.builders import refused
from tests.support.processes import eventually
from tests.support.sandboxes import sandbox_state

CALLS = {
    "status": lambda box: box.status(),
    "run": lambda box: box.run("a", env={"KEY": "secret"}),
    "start": lambda box: box.start("a"),
    "processes": lambda box: box.processes(),
    "logs": lambda box: list(box.logs()),
    "checkpoint": lambda box: box.checkpoint(),
    "fork": lambda box: box.fork(),
    "suspend": lambda box: box.suspend(),
    "resume": lambda box: box.resume(),
    "move sandbox": lambda box: box.move(),
    "update": lambda box: box.update(timeout=1),
    "write": lambda box: box.files.write("/f", "secret"),
    "read": lambda box: box.files.read("/f"),
    "list": lambda box: list(box.files.list()),
    "exists": lambda box: box.files.exists("/f"),
    "mkdir": lambda box: box.files.mkdir("/d"),
    "move": lambda box: box.files.move("/f", "/g"),
    "remove": lambda box: box.files.remove("/f"),
    "upload": lambda box: box.files.upload(__file__, "/f"),
}


@pytest.fixture
def replaced(client, fake):
    """The object of a sandbox whose id another sandbox has taken."""
    box = rewarm.Sandbox.from_id("box", client=client)
    box.stop()
    client.create_sandbox(sandbox_id="box", spec={"image": "b"})
    fake.requests.clear()
    return box


@pytest.mark.parametrize("name", CALLS)
def test_a_call_does_not_reach_a_later_sandbox_with_the_id(replaced, fake, name):
    with refused("NOT_FOUND", "SANDBOX_REPLACED"):
        CALLS[name](replaced)
    assert fake.requests == []


def test_a_stop_spares_a_later_sandbox_with_the_id(replaced, client):
    replaced.stop()
    assert client.get_sandbox(sandbox_id="box").sandbox.state == pb.SANDBOX_STATE_RUNNING


async def test_an_interrupted_create_spares_another_sandbox_that_is_starting(
    server, namespace, client, start_fake_worker
):
    class SlowBackend(Backend):
        """Holds the launch back until the cleanup has polled, or waits with no time limit."""

        wait_count = 0

        def spawn(self, coroutine):
            async def delayed():
                await gate.wait()
                return await coroutine

            return super().spawn(coroutine if self.wait_count else delayed())

        async def wait(self, *jobs, seconds=None):
            self.wait_count += 1
            if self.wait_count == 1:
                raise asyncio.CancelledError
            if self.wait_count > 2 and (seconds is None or self.wait_count > 3):
                gate.set()
            await super().wait(*jobs, seconds=seconds)

    fake, gate = start_fake_worker(client), asyncio.Event()
    fake.unblocked.clear()
    with ThreadPoolExecutor() as pool:
        other = pool.submit(client.create_sandbox, sandbox_id="box", spec={"image": "a"})
        try:
            eventually(lambda: fake.requests)
            request = pb.CreateSandboxRequest(sandbox_id="box", spec={"image": "b"})
            async with server.async_client(namespace=namespace, timeout=5) as async_client:
                with pytest.raises(asyncio.CancelledError):
                    await launches.launch(SlowBackend(async_client), [request])
        finally:
            fake.unblocked.set()
        other.result()
    assert client.get_sandbox(sandbox_id="box").sandbox.state == pb.SANDBOX_STATE_RUNNING


@pytest.mark.parametrize(("existed", "state"), [(True, "RUNNING"), (False, "STOPPED")])
async def test_an_interrupted_create_stops_only_a_sandbox_that_it_started(
    server, namespace, client, start_fake_worker, existed, state
):
    start_fake_worker(client)
    if existed:
        rewarm.Sandbox.create(image="a", sandbox_id="box", client=client)
    async with server.async_client(namespace=namespace) as async_client:
        create = rewarm.AsyncSandbox.create(image="a", sandbox_id="box", client=async_client)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await create
    assert sandbox_state(client, "box") == state


def test_only_the_call_that_started_a_sandbox_and_its_retries_have_created_it(
    client, start_fake_worker
):
    start_fake_worker(client)
    created = [
        client.create_sandbox(sandbox_id="box", spec={"image": "a"}, request_id=key).created
        for key in ("first", "second", "first")
    ]
    assert created == [True, False, True]


def test_a_chunk_of_none_is_not_taken_for_the_end(client, fake):
    with pytest.raises(TypeError):
        rewarm.Sandbox.from_id("box", client=client).files.write("/f", [b"half", None, b"rest"])


def test_a_non_blocking_file_without_data_is_not_taken_for_complete(client, fake):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    files = rewarm.Sandbox.from_id("box", client=client).files
    with (
        os.fdopen(reader, "rb", 0) as file,
        os.fdopen(writer, "wb"),
        pytest.raises(ValueError, match="non-b"),
    ):
        files.write("/f", file)
