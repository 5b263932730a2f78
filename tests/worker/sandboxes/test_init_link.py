"""When the link connects and disconnects. Its peer is a real init in a real sandbox."""

import asyncio
import contextlib

import pytest

from rewarm import v1 as pb
from rewarm_worker.guest import ConnectionLost
from rewarm_worker.sandboxes.init_link import InitLink
from tests.worker.drivers.test_contract import harness, shared_harness  # noqa: F401

BRIDGES = "$(ps -o pid,args | awk '/rewarm-init bridg[e]/ { print $1 }')"


@pytest.fixture
async def new_link(harness):  # noqa: F811
    """Return a function that makes a link to one sandbox, and the streams that it has opened."""
    _, handle = await harness.run()
    async with contextlib.AsyncExitStack() as stack:

        def new(**timeouts):
            streams = []

            async def open_stream():
                streams.append(await handle.open_init_stream())
                return streams[-1]

            link = InitLink(open_stream, **timeouts)
            stack.push_async_callback(link.close, "the test has ended")
            return link, streams

        yield new


@pytest.fixture
def bridge_count(request):
    """The bridges of a connected sandbox. A microVM's supervisor does that job from outside it."""
    return 0 if request.node.callspec.params["shared_harness"] == "microvm" else 1


async def run(link, script):
    request = pb.ExecSandboxRequest(command=["sh", "-c", script])
    async with link.use() as client:
        return b"".join([response.stdout async for response in client.exec(request)])


async def test_calls_share_one_connection_that_outlives_a_cancelled_caller(new_link):
    link, streams = new_link()
    first, *others = (asyncio.create_task(run(link, "echo up")) for _ in range(4))
    await asyncio.sleep(0)
    first.cancel()
    assert await asyncio.gather(*others) == [b"up\n"] * 3
    assert len(streams) == 1


async def test_only_an_idle_connection_is_closed(new_link, bridge_count):
    link, streams = new_link(idle_seconds=0.05)
    async with link.use() as client:
        assert await run(link, "sleep 0.3; echo done") == b"done\n"
    await client.wait_closed()
    assert len((await run(link, f"echo {BRIDGES}")).split()) == bridge_count
    assert len(streams) == 2


async def test_a_stream_that_stalls_fails_its_calls_and_is_replaced(new_link, bridge_count):
    link, streams = new_link(answer_seconds=4)
    await run(link, f"kill -STOP {BRIDGES}")
    # The bridge carries no bytes, so stopping it is not enough.
    streams[0].writer.write = lambda _: None
    with pytest.raises(ConnectionLost, match="init did not answer"):
        await run(link, "true")
    assert len((await run(link, f"echo {BRIDGES}")).split()) == bridge_count
