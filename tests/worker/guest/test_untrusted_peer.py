"""The client against a fake init that sends anything."""

import asyncio
import contextlib
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rewarm import v1 as pb
from rewarm.errors import RewarmError
from rewarm_worker.guest import ConnectionLost, GuestClient, ProtocolError, messages, protocol
from rewarm_worker.guest.protocol import FrameType, Payload, encode_fields, encode_frame
from tests.worker.guest.harness import Result, stream

HELLO = encode_frame(0, FrameType.HELLO, encode_fields(protocol.MAGIC, protocol.VERSION))
PROCESS = ["p-1", "true", 2, 0, 0, 0, 0, 0]
FILE = ["name", "", 0o100644, 0, 0, 0, 0, 0]
CALLS = [
    lambda client: Result.collect(client.exec(pb.ExecSandboxRequest(command=["a"], stdin=b"a"))),
    lambda client: Result.collect(client.attach_process(pb.AttachProcessRequest())),
    lambda client: client.start_process(pb.StartProcessRequest(command=["a"])),
    lambda client: client.list_processes(pb.ListProcessesRequest()),
    lambda client: client.write_file(stream(pb.WriteFileRequest(path="a", data=b"a"))),
    lambda client: read_all(client.read_file(pb.ReadFileRequest())),
    lambda client: client.list_files(pb.ListFilesRequest()),
    lambda client: client.make_directory(pb.MakeDirectoryRequest()),
]

fields = st.one_of(
    st.integers(-1, 40),
    st.integers(-(2**63), 2**63 - 1),
    st.binary(max_size=20).map(lambda data: data.replace(b"\0", b"")),
)


@st.composite
def payloads(draw):
    """Draw a valid payload with a few fields replaced, since random bytes fail at the first."""
    valid = [[*PROCESS, 0], [1, *PROCESS], [*FILE, 1], ["", 1, *FILE], [0, 0, "output"], [3, 2]]
    values = list(draw(st.sampled_from(valid)))
    for index, value in draw(st.lists(st.tuples(st.integers(0, 9), fields), max_size=2)):
        values[index % len(values)] = value
    return encode_fields(*values)


frames = st.builds(encode_frame, st.sampled_from([1, 1, 1, 2]), st.integers(1, 10), payloads())


async def read_all(responses):
    return [response async for response in responses]


@contextlib.asynccontextmanager
async def fake_init(greeting=HELLO, handshake_seconds=10):
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=theirs)
    try:
        writer.write(greeting)
        streams = await asyncio.open_connection(sock=ours)
        client = await GuestClient.connect(*streams, handshake_seconds)
        with contextlib.closing(client):
            yield client, reader, writer
    finally:
        writer.transport.abort()
        await asyncio.sleep(0)


@settings(max_examples=400)
@given(st.sampled_from(CALLS), st.lists(frames, max_size=4), st.binary(max_size=20))
def test_any_response_gives_a_result_or_a_printable_api_error(call, responses, trailer):
    async def run():
        async with asyncio.timeout(30), fake_init() as (client, reader, writer):
            calling = asyncio.create_task(call(client))
            await reader.read(1)
            writer.write(b"".join(responses) + trailer)
            writer.write_eof()
            (outcome,) = await asyncio.gather(calling, return_exceptions=True)
            return outcome

    if isinstance(outcome := asyncio.run(run()), BaseException):
        assert isinstance(outcome, RewarmError), repr(outcome)
        assert outcome.message.isprintable()


@pytest.mark.parametrize("greeting", [b"", HELLO[:-1], b"sh: not found, and so on\n"])
async def test_a_peer_that_does_not_greet_fails_the_handshake(greeting):
    with pytest.raises(ConnectionLost):
        async with fake_init(greeting, handshake_seconds=0.05):
            pass


@pytest.mark.parametrize(
    "flood",
    [
        encode_frame(1, FrameType.DATA, encode_fields(0, 0) + b"x") * 5000,
        encode_frame(1, FrameType.DATA, encode_fields(0, 0) + bytes(200_000)) * 6,
        encode_frame(1, FrameType.CREDIT, encode_fields(2**40)),
        encode_frame(9, FrameType.DONE),
        protocol.HEADER.pack(2**31, 1, FrameType.DATA),
    ],
    ids=["tiny frames", "large frames", "credit", "unknown call", "huge frame"],
)
async def test_a_peer_that_ignores_a_limit_is_disconnected(flood):
    async with fake_init() as (client, reader, writer):
        listing = asyncio.create_task(client.list_processes(pb.ListProcessesRequest()))
        await reader.read(1)
        writer.write(flood)
        with pytest.raises(ProtocolError):
            await listing
        assert client.is_closed


async def test_closing_wakes_a_call_whose_peer_does_not_read():
    async with fake_init() as (client, reader, _):
        request = pb.StartProcessRequest(command=["a" * 1_000_000])
        starts = asyncio.gather(
            *(client.start_process(request) for _ in range(3)), return_exceptions=True
        )
        await reader.read(1)
        client.close()
        assert all(isinstance(error, ConnectionLost) for error in await starts)


@pytest.mark.parametrize("name", ["..", "a/b", ""])
def test_a_listed_name_cannot_leave_its_directory(name):
    with pytest.raises(ProtocolError):
        messages.parse_page(Payload(encode_fields("", 1, name, *FILE[1:])), b"", 10)
