"""The snapshot store on a real S3 server, behind a proxy that is slow or faulty."""

import asyncio
import contextlib
import json
import os
import random
import re
import secrets
import ssl
from functools import partial

import pytest
import trustme
from aiohttp import web
from structlog.testing import capture_logs

from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm._objects import backend, file_part
from rewarm._objects.s3_client import S3Client
from rewarm.cli.checks import snapshot_store as doctor
from rewarm.errors import FailedPrecondition, SetupError
from rewarm_worker.snapshots.object_store import ObjectStore
from rewarm_worker.snapshots.uploads import UploadEntry
from tests.support.processes import environment
from tests.support.s3 import KEYS, S3Proxy, S3Server, error, hang, once

MIB, REAL_ENVIRON = 2**20, os.environ
CONTENT = random.Random(0).randbytes(17 * MIB)
FIRST_PART, LAST_PART, COMPLETE = r"partNumber=1\b", r"partNumber=2\b", "POST .*uploadId"
DENIED = error(403, "AccessDenied")


@pytest.fixture(scope="module")
def weed(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")).running() as server:
        yield server


@pytest.fixture
async def proxy(weed):
    async with S3Proxy(weed.url) as proxy:
        yield proxy


@pytest.fixture
def env(monkeypatch, tmp_path, proxy):
    settings = KEYS | {"AWS_ENDPOINT_URL": proxy.url, "AWS_MAX_ATTEMPTS": 1}
    monkeypatch.setattr(os, "environ", environment(tmp_path, **settings))
    return os.environ


@pytest.fixture
async def open_store(env):
    async with contextlib.AsyncExitStack() as stack:

        async def start(url=None):
            store = ObjectStore(url or f"s3://snapshots/{secrets.token_hex(4)}")
            await stack.enter_async_context(store.opened())
            await until(lambda: store.why_unusable(), lambda why: "not answered" not in why)
            return store

        yield start


@pytest.fixture
async def store(open_store):
    store = await open_store()
    assert await store.why_unusable() == ""
    return store


@pytest.fixture
def short_stall(store, monkeypatch):
    monkeypatch.setattr(backend, "STALL_SECONDS", 2)


@pytest.fixture
def long_drain(monkeypatch):
    """Loopback's buffers can take a whole part at once, which would earn it no time to drain."""
    monkeypatch.setattr(file_part, "_DRAIN_FACTOR", 10_000)


@pytest.fixture
def big(tmp_path):
    """A file of two parts."""
    (tmp_path / "big").write_bytes(CONTENT)
    return tmp_path / "big"


async def until(read, condition=bool):
    async with asyncio.timeout(60):
        while not condition(value := await read()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return value


async def unfinished_uploads(store):
    client, prefix = S3Client(), store.url.removeprefix("s3://snapshots/")
    page = await client.call("list_multipart_uploads", Bucket="snapshots", Prefix=prefix)
    await client.close()
    return page.get("Uploads", [])


async def failure(call):
    with pytest.raises(FailedPrecondition) as caught:
        await call
    assert caught.value.reason == "SNAPSHOT_UNREACHABLE"
    return str(caught.value)


async def names(store, prefix):
    return sorted([name async for name, _ in store.list(prefix)])


def every_call(store, file):
    return (
        partial(store.put, "n/k"),
        partial(store.upload, "n/k", file, pb.Progress()),
        partial(store.read, "n/k"),
        partial(store.has, "n/k"),
        partial(store.download, "n/k", file.with_name("copy"), pb.Progress()),
        partial(store.delete, "n/k"),
        partial(names, store, "n"),
    )


@pytest.mark.parametrize("kind", ["bucket", "folder"])
async def test_objects_are_stored_listed_and_deleted(open_store, big, tmp_path, kind):
    store = await open_store((tmp_path / "store").as_uri() if kind == "folder" else None)
    sent, received, copy = pb.Progress(), pb.Progress(), tmp_path / "copy"
    await store.put("n/a/empty")
    await store.put("n/ab", b"text")
    await store.upload("n/a/big", big, sent)
    assert await store.download("n/a/big", copy, received)
    assert copy.read_bytes() == CONTENT
    assert sent.done_bytes == received.done_bytes == len(CONTENT)
    assert await store.size("n/a/big") == len(CONTENT)
    assert await store.size("n/a/empty") == 0
    assert await store.read("n/a/empty") == b""
    assert await store.read("n/ab") == b"text"
    assert await store.read("n/a/big") == b""
    assert await names(store, "n/a") == ["big", "empty"]
    await store.delete_all("n/a")
    await store.delete("n/absent")
    assert await names(store, "n") == ["ab"]
    assert await store.read("n/a/big") is None
    assert not await store.has("n/a/big")
    assert not await store.download("n/a/big", copy, received)


@pytest.mark.parametrize("kind", ["s3", "file"])
async def test_a_listing_can_skip_the_dot_folders(store, tmp_path, kind):
    store = store if kind == "s3" else ObjectStore(tmp_path.as_uri())
    for name in (".pages/copies/a/0", ".unfinished/w/a", "0/d/m", "A/d/m", "z/d/m"):
        await store.put(f"ns/{name}")
    assert {name async for name, _ in store.list("ns", after=".~")} == {"0/d/m", "A/d/m", "z/d/m"}


async def test_a_listing_has_every_page(store):
    for start in range(0, 1001, 13):
        await asyncio.gather(*(store.put(f"n/{number:04}") for number in range(start, start + 13)))
    assert await names(store, "n") == [f"{number:04}" for number in range(1001)]


@pytest.mark.usefixtures("short_stall", "long_drain")
async def test_a_steady_transfer_may_take_longer_than_a_stall(store, proxy, big, tmp_path):
    proxy.bytes_per_second = 4 * MIB
    await store.upload("n/big", big, pb.Progress())
    await store.download("n/big", tmp_path / "copy", pb.Progress())
    assert (tmp_path / "copy").read_bytes() == CONTENT


@pytest.mark.usefixtures("short_stall", "long_drain")
async def test_a_slow_upload_has_time_to_drain_from_the_receiver_s_buffers(store, proxy, big):
    async def drain(request):
        status, headers, _ = await proxy.fetch(request)
        await asyncio.sleep(1.5 * backend.STALL_SECONDS)
        return web.Response(status=status, headers=headers)

    os.truncate(big, 16 * MIB)
    proxy.bytes_per_second, proxy.faults["PUT"] = 8 * MIB, drain
    await store.upload("n/big", big, pb.Progress())
    assert await store.size("n/big") == 16 * MIB


@pytest.mark.usefixtures("short_stall")
async def test_completing_an_upload_may_take_longer_than_a_stall(store, proxy, big):
    proxy.faults[COMPLETE] = lambda _: asyncio.sleep(2 * backend.STALL_SECONDS)
    await store.upload("n/big", big, pb.Progress())
    assert await store.size("n/big") == len(CONTENT)


@pytest.mark.parametrize(
    ("request_line", "fault", "cause"),
    [
        (FIRST_PART, hang, "stalled"),
        (LAST_PART, hang, "stalled"),
        (LAST_PART, error(500, "InternalError"), "500 InternalError"),
        (COMPLETE, error(400, "InvalidPart"), "400 InvalidPart"),
        (COMPLETE, error(200, "InternalError"), "InternalError"),
    ],
)
@pytest.mark.usefixtures("short_stall")
async def test_a_failed_upload_is_aborted(store, proxy, big, request_line, fault, cause):
    proxy.faults[request_line] = fault
    assert cause in await failure(store.upload("n/big", big, pb.Progress()))
    assert await unfinished_uploads(store) == []
    assert not await store.has("n/big")


@pytest.mark.parametrize("request_line", [LAST_PART, COMPLETE])
async def test_a_cancelled_upload_is_aborted(store, proxy, big, request_line):
    async def cancel(request):
        uploading.cancel()
        await hang(request)

    proxy.faults[request_line] = cancel
    await asyncio.wait([uploading := asyncio.create_task(store.upload("n/b", big, pb.Progress()))])
    assert uploading.cancelled()
    assert await unfinished_uploads(store) == []


async def test_deleting_a_prefix_aborts_the_uploads_that_were_left_under_it(store, proxy, big):
    proxy.faults[f"{LAST_PART}|DELETE .*uploadId"] = error(503, "SlowDown")
    for key in ("n/s/big", "n/s2/big"):
        await failure(store.upload(key, big, pb.Progress()))
    proxy.faults.clear()
    await store.delete_all("n/s")
    (left,) = await unfinished_uploads(store)
    assert left["Key"].endswith("n/s2/big")


@pytest.mark.parametrize("fault", [DENIED, error(501, "NotImplemented")])
async def test_deleting_needs_no_bulk_call_and_no_listing_of_uploads(store, proxy, fault):
    await store.put("n/s/file")
    proxy.faults[r"\?(delete|uploads)"] = fault
    await store.delete_all("n/s")
    assert await names(store, "n") == []


async def test_a_transfer_survives_errors_and_lost_replies(env, open_store, proxy, big, tmp_path):
    async def lose_reply(request):
        await proxy.fetch(request)
        proxy.faults[COMPLETE] = error(404, "NoSuchUpload")
        return web.Response(status=504)

    async def fail_after_reading(request):
        await request.content.read()
        return web.Response(status=503)

    del env["AWS_MAX_ATTEMPTS"]
    store, progress = await open_store(), pb.Progress()
    proxy.faults = {FIRST_PART: once(fail_after_reading), COMPLETE: lose_reply}
    await store.upload("n/big", big, progress)
    assert progress.done_bytes == len(CONTENT)
    proxy.faults = {"GET": partial(proxy.forward, cut_after=7 * MIB)}
    await store.download("n/big", tmp_path / "copy", progress)
    assert (tmp_path / "copy").read_bytes() == CONTENT


@pytest.mark.parametrize("size", [0, 156 * 2**30, 157 * 2**30, 2**40 + 1, 5 * 2**40])
def test_parts_are_within_the_limits_of_s3(size):
    assert 5 * MIB <= backend.part_bytes(size) <= 5 * 2**30
    assert size <= 10_000 * backend.part_bytes(size)


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (403, "RequestTimeTooSkewed"),
        (404, "NoSuchBucket"),
        (400, "ExpiredToken"),
        (503, "SlowDown"),
    ],
)
async def test_every_failure_has_the_code_and_no_secret(store, proxy, big, status, code):
    proxy.faults[""] = error(status, code, "Refused {} of " + KEYS["AWS_SECRET_ACCESS_KEY"])
    for call in every_call(store, big):
        message = await failure(call())
        assert f"{status} {code}: Refused" in message
        assert KEYS["AWS_SECRET_ACCESS_KEY"] not in message
        assert not re.search("[0-9a-f]{64}", message)


@pytest.mark.parametrize("status", [403, 404, 502])
async def test_another_server_s_error_page_is_no_missing_object(store, proxy, big, status):
    proxy.faults[""] = lambda _: asyncio.sleep(0, web.Response(status=status, text="<html><p>No"))
    for call in every_call(store, big):
        assert f"failed: {status}" in await failure(call())


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
async def test_a_probe_that_fails_leaves_no_object(open_store, proxy, method):
    async def deny(request):
        if method == "PUT":
            await proxy.fetch(request)
        return await DENIED(request)

    proxy.faults[f"^{method}"] = once(deny)
    store = await open_store()
    written = next(request for request in proxy.requests if request.method == "PUT")
    assert not await store.has(written.path.rpartition("/")[2])


async def test_a_missing_bucket_is_no_missing_object(store, proxy):
    absent = ObjectStore("s3://absent")
    proxy.faults["PUT"] = DENIED  # SeaweedFS would create the bucket for the probe.
    async with absent.opened():
        assert "404 NoSuchBucket" in await failure(absent.read("n/k"))
        assert "404 NoSuchBucket" in await failure(absent.has("n/k"))


@pytest.mark.parametrize(
    ("request_line", "step"),
    [("", "write"), ("PUT|list-type", "write"), ("GET [^?]*$", "read"), ("list-type", "list")],
)
async def test_a_store_is_unusable_until_it_can_be_read_and_listed(
    open_store, proxy, request_line, step
):
    proxy.faults[request_line] = DENIED
    store = await open_store()
    assert f"cannot {step} there: 403 AccessDenied" in await store.why_unusable()
    proxy.faults.clear()
    await until(store.why_unusable, lambda why: not why)


@pytest.mark.parametrize(("request_line", "step"), [("PUT|DELETE", "write"), ("DELETE", "delete")])
async def test_a_read_only_store_is_reported_and_still_serves_restores(
    open_store, proxy, request_line, step
):
    proxy.faults[request_line] = DENIED
    with capture_logs() as lines:
        store = await open_store()
    assert await store.why_unusable() == ""
    assert f"cannot {step} there: 403 AccessDenied" in lines[-1]["reason"]


async def test_a_later_refusal_makes_a_store_unusable_and_an_outage_does_not(store, proxy):
    proxy.faults[""] = error(503, "SlowDown")
    await failure(store.put("n/k"))
    await failure(store.read("n/k"))
    assert await store.why_unusable() == ""
    proxy.faults[""] = DENIED
    await failure(store.put("n/k"))
    assert "AccessDenied" in await until(store.why_unusable)


async def test_doctor_tries_the_bucket(env, proxy):
    check = partial(asyncio.to_thread, doctor.run, "s3://snapshots/doctor")
    assert (await check()).result == "ok"
    proxy.faults["DELETE"] = DENIED
    assert (await check()).detail.endswith("cannot delete there: 403 AccessDenied")


def signed_region(proxy):
    return proxy.requests[-1].headers["Authorization"].split("/")[2]


async def test_a_profile_gives_the_keys_region_endpoint_and_ca(env, open_store, weed, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    async with S3Proxy(weed.url, tls) as secure:
        env["AWS_ENDPOINT_URL"] = secure.url
        assert "check AWS_CA_BUNDLE" in await (await open_store()).why_unusable()
        env["AWS_CA_BUNDLE"] = str(ca)
        assert await (await open_store()).why_unusable() == ""

        (folder := tmp_path / ".aws").mkdir()
        keys = "".join(f"{name.lower()} = {value}\n" for name, value in KEYS.items())
        (folder / "credentials").write_text(f"[team]\n{keys}")
        settings = f"region = eu-west-3\nendpoint_url = {secure.url}\nca_bundle = {ca}\n"
        (folder / "config").write_text(f"[profile team]\n{settings}")
        for name in (*KEYS, "AWS_CA_BUNDLE", "AWS_ENDPOINT_URL"):
            del env[name]
        env["AWS_PROFILE"] = "team"
        assert await (await open_store()).why_unusable() == ""
        assert signed_region(secure) == "eu-west-3"


@pytest.mark.parametrize(
    "headers", [{"Content-Type": "text/html", "ETag": '"1"'}, {"Content-Type": "text/plain"}]
)
async def test_a_gateways_own_page_is_an_outage_even_with_status_200(store, proxy, big, headers):
    async def page(_):
        return web.Response(body=b"<html>Back soon</html>", headers=headers)

    proxy.faults = {"GET|PUT|POST": page}
    for call in every_call(store, big):
        if call.func != store.delete:
            assert "not valid S3" in await failure(call())


@pytest.mark.parametrize("name", [*KEYS, "AWS_SESSION_TOKEN"])
async def test_a_line_break_in_a_key_is_named(env, open_store, name):
    env[name] = "key\n"
    assert "has a line break" in await (await open_store()).why_unusable()


@pytest.mark.parametrize("name", ["AWS_REGION", "AWS_DEFAULT_REGION"])
async def test_a_variable_gives_the_region(env, open_store, proxy, name):
    env[name] = "ap-south-1"
    await open_store()
    assert signed_region(proxy) == "ap-south-1"


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("AWS_PROFILE", "absent", r"profile \(absent\) could not be found"),
        ("AWS_CA_BUNDLE", "/absent.pem", "the CA bundle /absent.pem is unusable"),
        ("AWS_MAX_ATTEMPTS", "many", "many"),
    ],
)
def test_a_wrong_aws_setting_is_named(env, name, value, cause):
    env[name] = value
    with pytest.raises(SetupError, match=cause):
        ObjectStore("s3://snapshots")


@pytest.mark.parametrize(
    "url", ["s3://", "s3://k:secret@b", "s3://b/a//c", "s3://b/..", "s3://[", "gs://b?x", "ftp://b"]
)
def test_a_malformed_url_is_refused(env, url):
    with pytest.raises(SetupError, match="--snapshot-store takes"):
        ObjectStore(url)


@pytest.mark.parametrize(
    ("scheme", "no_object", "no_bucket"),
    [("gs", "NoSuchKey", "NoSuchBucket"), ("az", "BlobNotFound", "ContainerNotFound")],
)
async def test_other_clouds_tell_a_missing_bucket_from_a_missing_object(
    env, proxy, scheme, no_object, no_bucket
):
    account = dict.fromkeys(("private_key", "private_key_id", "client_email"), "")
    account |= {"gcs_base_url": proxy.url, "disable_oauth": True}
    # obstore reads the real environment.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", REAL_ENVIRON)
        patch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
        patch.setenv("AZURE_STORAGE_ENDPOINT", proxy.url)
        patch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "rewarm")
        patch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "a2V5")
        store = ObjectStore(f"{scheme}://snapshots/prefix")
    assert Location.parse(f"{store.url}/n/s/b3-{'0' * 32}").store_url == store.url
    proxy.faults[""] = error(404, no_object)
    assert await store.read("n/k") is None
    assert not await store.has("n/k")
    proxy.faults[""] = error(404, no_bucket)
    assert f"404 {no_bucket}" in await failure(store.read("n/k"))
    assert f"404 {no_bucket}" in await failure(store.has("n/k"))


async def test_other_workers_can_list_an_unfinished_upload(store):
    """Otherwise a reindex would catalogue it, and nobody would clean up after a dead worker."""
    entry = UploadEntry(store, "default", "w1", "u1")
    await store.put(entry.key)

    folder = entry.key.removesuffix("/w1/u1")
    assert [name async for name, _ in store.list(folder)] == ["w1/u1"]
