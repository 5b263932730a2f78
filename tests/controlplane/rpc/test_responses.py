"""Ending a stream while its first response is on its way."""

import asyncio

import grpc
import pytest

from rewarm_server.rpc.responses import ResponseWriter


@pytest.mark.parametrize("cancellations", [1, 3])
@pytest.mark.parametrize("steps", range(1, 6))
async def test_the_status_arrives_whenever_the_first_write_is_cancelled(steps, cancellations):
    async def handle(_, context):
        writing = asyncio.ensure_future(ResponseWriter(context).write(b"first"))
        for _ in range(steps):
            await asyncio.sleep(0)
        for _ in range(cancellations):
            writing.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([writing])
        await context.abort(grpc.StatusCode.ABORTED, "watch again")

    methods = {"Watch": grpc.unary_stream_rpc_method_handler(handle)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Test", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            with pytest.raises(grpc.RpcError) as caught:
                [it async for it in channel.unary_stream("/Test/Watch")(b"", timeout=30)]
    finally:
        await server.stop(None)
    assert caught.value.details() == "watch again"
