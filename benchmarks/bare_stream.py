"""A gRPC server that only takes or gives bytes, as a baseline for the file API."""

import asyncio
import sys

import grpc
import uvloop

from rewarm import v1 as pb
from rewarm.sdk.data import CHUNK_BYTES


async def _take(requests, _):
    size = sum([len(request.data) async for request in requests])
    return pb.WriteFileResponse(file={"size_bytes": size})


async def _give(request, _):
    chunk = bytes(CHUNK_BYTES)
    for _ in range(request.offset // CHUNK_BYTES):
        yield pb.ReadFileResponse(data=chunk)


def write(channel: grpc.Channel, requests) -> pb.WriteFileResponse:
    codecs = pb.WriteFileRequest.SerializeToString, pb.WriteFileResponse.FromString
    return channel.stream_unary("/Bare/Take", *codecs)(requests)


def read(channel: grpc.Channel, size: int):
    codecs = pb.ReadFileRequest.SerializeToString, pb.ReadFileResponse.FromString
    return channel.unary_stream("/Bare/Give", *codecs)(pb.ReadFileRequest(offset=size))


async def _serve(address: str) -> None:
    handlers = {
        "Take": grpc.stream_unary_rpc_method_handler(
            _take, pb.WriteFileRequest.FromString, pb.WriteFileResponse.SerializeToString
        ),
        "Give": grpc.unary_stream_rpc_method_handler(
            _give, pb.ReadFileRequest.FromString, pb.ReadFileResponse.SerializeToString
        ),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Bare", handlers)])
    server.add_insecure_port(address)
    await server.start()
    print("serving", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1]))
