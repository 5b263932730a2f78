"""WriteFile, which commits a file only if its caller ends the stream."""

import asyncio
import contextlib
import hashlib
import itertools
import subprocess
import sys
import threading
import time

import pytest

from rewarm import v1 as pb
from rewarm.errors import ResourceExhausted
from tests.support.builders import refused, status_of
from tests.support.fake_worker import CHUNK
from tests.support.processes import eventually

FIRST = pb.WriteFileRequest(sandbox_id="box", path="/f")
MORE = pb.WriteFileRequest(data=CHUNK)
STALLED_CLIENT = """
import sys, time, rewarm
from rewarm import v1 as pb

def requests():
    yield pb.WriteFileRequest(sandbox_id="box", path="/f", data=b"half")
    time.sleep(60)

rewarm.Client(sys.argv[1], namespace=sys.argv[2], token=input()).write_file(requests())
"""


def endless():
    return itertools.chain([FIRST], itertools.repeat(MORE))


def test_every_chunk_reaches_the_worker_before_the_commit(client, fake):
    repeated = pb.WriteFileRequest(sandbox_id="box", path="/f", data=b"end")
    assert client.write_file([FIRST, MORE, repeated]).file.size_bytes == len(CHUNK) + 3
    assert fake.writes.get(timeout=30) == hashlib.sha256(CHUNK + b"end").digest()


async def test_the_async_client_writes_a_file(server, namespace, fake):
    async with server.async_client(namespace=namespace) as client:
        assert (await client.write_file([FIRST, MORE])).file.size_bytes == len(CHUNK)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_an_iterator_that_raises_commits_nothing(client, fake, error):
    def requests(chunks):
        yield FIRST
        assert fake.write_started.wait(30)
        yield from [MORE] * chunks
        raise error

    for attempt in range(30):
        fake.write_started.clear()
        with pytest.raises(error):
            client.write_file(requests(attempt % 3))
        assert fake.writes.get(timeout=30) is None


@pytest.mark.parametrize("ending", ["raise", "cancel", "raise CancelledError"])
async def test_an_interrupted_async_write_commits_nothing(server, namespace, fake, ending):
    async def requests():
        yield FIRST
        assert await asyncio.to_thread(fake.write_started.wait, 30)
        yield MORE
        if ending == "raise":
            raise OSError
        if ending == "raise CancelledError":
            raise asyncio.CancelledError
        writing.cancel()
        await asyncio.sleep(60)

    async with server.async_client(namespace=namespace) as client:
        for _ in range(30):
            fake.write_started.clear()
            writing = asyncio.create_task(client.write_file(requests()))
            assert (await asyncio.wait([writing], timeout=20))[0]
            with pytest.raises(OSError if ending == "raise" else asyncio.CancelledError):
                await writing
            assert await asyncio.to_thread(fake.writes.get, timeout=30) is None


def test_a_write_that_misses_its_deadline_commits_nothing(client, fake):
    def requests():
        yield FIRST
        assert fake.writes.get(timeout=30) is None

    with refused("DEADLINE_EXCEEDED"):
        client.with_options(timeout=1.5).write_file(requests())


def test_a_killed_client_commits_nothing(server, namespace, fake):
    command = [sys.executable, "-c", STALLED_CLIENT, server.address, namespace]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as process:
        print(server.admin_token, file=process.stdin, flush=True)
        has_started = fake.write_started.wait(30)
        process.kill()
    assert has_started
    assert fake.writes.get(timeout=30) is None


def test_revoking_the_token_ends_a_write_without_a_commit(server, client, fake):
    issued = client.issue_token(role=pb.ROLE_SCHEDULER)

    def requests():
        yield FIRST
        assert fake.write_started.wait(30)
        client.revoke_token(token_id=issued.token.token_id)

    with refused("UNAUTHENTICATED"):
        server.client(token=issued.secret).write_file(requests())
    assert fake.writes.get(timeout=30) is None


@pytest.mark.parametrize(
    ("later", "code"),
    [
        ({"path": "/other"}, "INVALID_ARGUMENT"),
        ({"mode": 0}, "INVALID_ARGUMENT"),
        ({"data": 4 * 2**20 + 1}, "INVALID_ARGUMENT"),
        ({"data": 21 * 2**20}, "RESOURCE_EXHAUSTED"),
    ],
    ids=str,
)
def test_a_bad_later_message_commits_nothing(client, fake, later, code):
    def requests():
        yield FIRST
        assert fake.write_started.wait(30)
        yield pb.WriteFileRequest(**later | {"data": bytes(later.get("data", 0))})

    with refused(code):
        client.write_file(requests())
    assert fake.writes.get(timeout=30) is None


@pytest.mark.parametrize(
    "requests",
    [
        [],
        [{"path": "/f"}],
        [{"sandbox_id": "box"}],
        [{"sandbox_id": "box", "path": "/f", "modify_time": {"nanos": -1}}],
        [{"sandbox_id": "box", "path": "/f", "symlink_target": "t", "data": b"x"}],
        [{"sandbox_id": "box", "path": "/f", "symlink_target": "t"}, {"data": b"x"}],
    ],
)
def test_a_malformed_stream_is_refused(client, fake, requests):
    with refused("INVALID_ARGUMENT"):
        client.write_file(pb.WriteFileRequest(**fields) for fields in requests)


async def test_a_workers_error_reaches_a_caller_that_is_still_sending(
    server, namespace, client, fake
):
    fake.error = ResourceExhausted("DISK_FULL", "the file does not fit")
    async with server.async_client(namespace=namespace) as async_client:
        for _ in range(50):
            with refused("RESOURCE_EXHAUSTED", "DISK_FULL"):
                client.write_file(endless())
            with refused("RESOURCE_EXHAUSTED", "DISK_FULL"):
                await async_client.write_file(endless())


def test_a_workers_error_reaches_a_caller_that_ends_its_stream_just_then(client, fake):
    def requests(count):
        yield FIRST
        yield from [pb.WriteFileRequest(data=b"x")] * count

    fake.error = ResourceExhausted("DISK_FULL", "the file does not fit")
    # Streams of many lengths make some end while the server handles the error.
    for attempt in range(600):
        with refused("RESOURCE_EXHAUSTED", "DISK_FULL"):
            client.with_options(timeout=15).write_file(requests(attempt % 12))


def test_a_stalled_worker_stalls_the_caller(client, fake):
    fake.unblocked.clear()
    sent = []

    def requests():
        for request in itertools.islice(endless(), 64):
            sent.append(request)
            yield request

    writing = threading.Thread(target=status_of, args=(client.write_file, requests()))
    writing.start()
    eventually(lambda: len(sent) > 1)
    time.sleep(1)
    sent_while_stalled = len(sent)
    fake.unblocked.set()
    writing.join()
    assert sent_while_stalled < 12
    assert fake.writes.get(timeout=30)


def test_large_files_pass_through_with_flat_memory(server, client, fake):
    fake.file_chunks, before = 300, server.resident_bytes
    client.write_file(itertools.islice(endless(), 300))
    with contextlib.closing(client.read_file(sandbox_id="box", path="/f")) as responses:
        next(responses)
        time.sleep(1)
        assert server.resident_bytes - before < 100 * 2**20
        assert sum(1 for _ in responses) == 299
