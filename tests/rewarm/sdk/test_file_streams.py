"""Reads and writes whose streams are cut."""

import io

import pytest

import rewarm
from rewarm._host import v1 as calls
from rewarm.errors import Unavailable
from rewarm.sdk import file_streams
from tests.support.builders import refused
from tests.support.fake_worker import CHUNK, FakeWorker

CONTENT = b"a" * len(CHUNK) + b"bc"


class CuttingWorker(FakeWorker):
    """Cuts the first `cut_count` transfers after their first chunk."""

    cut_count, grows, written = 1, False, None
    reason = "SANDBOX_CONNECTION_LOST"

    def cut(self):
        if self.cut_count:
            self.cut_count -= 1
            raise Unavailable(self.reason, "the transfer was cut")

    def Read(self, request):  # noqa: N802
        offset = request.request.offset
        size = len(CONTENT) + (offset if self.grows else 0)
        first = {"file": {"size_bytes": size}, "data": CONTENT[offset : offset + len(CHUNK)]}
        yield calls.ReadResponse(output=first)
        self.cut()
        yield calls.ReadResponse(output={"data": CONTENT[offset + len(CHUNK) :]})

    def Write(self, requests):  # noqa: N802
        data = b""
        for request in requests:
            if data := data + request.request.data:
                self.cut()
        self.written = data
        return calls.WriteResponse()


@pytest.fixture
def worker(client):
    worker = CuttingWorker(client)
    yield worker
    worker.stop()


@pytest.fixture
def files(client, worker):
    return rewarm.Sandbox.create(image="a", client=client).files


# A checkpoint gives the first reason. The second is gRPC's own, as when the worker is killed.
each_cut = pytest.mark.parametrize("reason", ["SANDBOX_CONNECTION_LOST", "UNAVAILABLE"])


@each_cut
def test_a_read_continues_where_it_was_cut(files, worker, reason):
    worker.reason = reason
    assert files.read_bytes("/f") == CONTENT
    assert worker.cut_count == 0


def test_a_read_does_not_join_two_versions_of_a_file(files, worker):
    worker.grows = True
    with refused("UNAVAILABLE", "READ_INTERRUPTED"):
        files.read_bytes("/f")


@each_cut
def test_a_write_of_bytes_starts_again(files, worker, reason):
    worker.reason = reason
    files.write("/f", CONTENT)
    assert worker.written == CONTENT


async def test_a_write_of_a_file_starts_again_at_its_first_position(server, namespace, worker):
    (file := io.BytesIO(b"skip" + CONTENT)).seek(4)
    async with server.async_client(namespace=namespace) as client:
        box = await rewarm.AsyncSandbox.create(image="a", client=client)
        await box.files.write("/f", file)
    assert worker.written == CONTENT


def test_an_upload_reports_each_byte_once(files, worker, tmp_path):
    (tmp_path / "f").write_bytes(CONTENT)
    sizes = []
    files.upload(tmp_path / "f", "/f", on_progress=sizes.append)
    assert worker.written == CONTENT
    assert sum(sizes) == len(CONTENT)


def test_a_write_of_an_iterator_is_not_repeated(files, worker):
    with refused("UNAVAILABLE", "SANDBOX_CONNECTION_LOST"):
        files.write("/f", iter([b"half", b"rest"]))
    assert worker.written is None


@pytest.mark.parametrize("call", [lambda it: it.read("/f"), lambda it: it.write("/f", "text")])
def test_a_transfer_that_is_always_cut_gives_up(files, worker, call):
    worker.cut_count = file_streams.MAX_ATTEMPTS
    with refused("UNAVAILABLE", "SANDBOX_CONNECTION_LOST"):
        call(files)
