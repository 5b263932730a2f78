"""The calls on a sandbox's processes and files, as the server forwards them to a worker."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest

import rewarm
from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm.errors import RewarmError, Unavailable
from tests.support.builders import refused, status_of, worker_states
from tests.support.processes import eventually, free_port

UNARY = {
    "start_process": {"command": ["a"], "env": {"KEY": "hunter2"}, "request_id": "r"},
    "write_process": {"process_id": "p", "stdin": b"hunter2"},
    "resize_process": {"process_id": "p", "tty": {"rows": 1}},
    "signal_process": {"process_id": "p", "signal": 9},
    "list_processes": {},
    "list_files": {"path": "/d", "page_size": 100},
    "stat_file": {"path": "-f $(x)\n"},
    "make_directory": {"path": "/d", "mode": 0},
    "move_file": {"path": "/a", "new_path": "/b"},
    "remove_file": {"path": "/d", "recursive": True},
}
CALLS = UNARY | {
    "exec_sandbox": {"command": ["a"], "stdin": b"hunter2", "env": {"KEY": "hunter2"}},
    "attach_process": {"process_id": "p", "offset": 4},
    "read_file": {"path": "/f"},
    "write_file": {"path": "/f", "data": b"hunter2"},
}


def call(client, name, **overrides):
    fields = {"sandbox_id": "box"} | CALLS[name] | overrides
    if name == "write_file":
        return client.write_file([pb.WriteFileRequest(**fields)])
    result = getattr(client, name)(**fields)
    return list(result) if isinstance(result, Iterator) else result


@pytest.mark.parametrize("name", UNARY)
def test_a_unary_call_reaches_the_worker_unchanged(client, fake, name):
    call(client, name)
    forwarded = getattr(fake.requests[-1], name)
    assert forwarded == type(forwarded)(sandbox_id="box", **UNARY[name])
    assert fake.requests[-1].launch_id in fake.launches


def test_streams_carry_the_request_and_the_workers_responses(client, fake):
    assert call(client, "exec_sandbox")[0].stdout == b"hunter2"
    assert call(client, "attach_process")[0].next_offset == 5
    assert len(call(client, "read_file")) == fake.file_chunks


def test_a_worker_without_init_takes_only_a_plain_exec(client, start_fake_worker):
    old = start_fake_worker(client, has_init=False)
    client.create_sandbox(sandbox_id="box", spec={"image": "a"})
    for name in CALLS:
        with refused("FAILED_PRECONDITION", "SANDBOX_HAS_NO_INIT") as caught:
            call(client, name)
        assert name.title().replace("_", "") in caught.value.message
    list(client.exec_sandbox(sandbox_id="box", command=["a"]))
    assert not old.requests[-1].HasField("options")


def test_each_call_is_audited_without_its_content(server, client, fake):
    for name in CALLS:
        call(client, name)
    server.wait_for_log("WriteFile")
    assert "hunter2" not in server.log


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        *((name, "path", "a\0") for name, fields in CALLS.items() if "path" in fields),
        ("move_file", "new_path", "a\0"),
        ("write_file", "symlink_target", "a\0"),
        ("exec_sandbox", "working_dir", "a\0"),
        ("exec_sandbox", "env", {"KEY": "hunter2\0"}),
        ("start_process", "env", {"KEY=hunter2": ""}),
        ("start_process", "command", [""]),
        ("start_process", "user", "a b"),
    ],
)
def test_a_bad_field_is_refused_by_name(client, name, field, value):
    with refused("INVALID_ARGUMENT") as caught:
        call(client, name, **{field: value})
    assert caught.value.message.startswith(field)
    assert "hunter2" not in caught.value.message


def test_a_page_token_wraps_the_workers_cursor_for_one_directory(client, fake):
    cursor = fake.cursor = "c" * 600
    token, fake.cursor = call(client, "list_files").next_page_token, ""
    assert not call(client, "list_files", page_token=token).next_page_token
    assert fake.requests[-1].list_files.page_token == cursor
    with refused("INVALID_ARGUMENT"):
        call(client, "list_files", page_token=token, path="/other")


@pytest.mark.parametrize("cursor", ["c" * 601, "é"], ids=["long", "not ASCII"])
def test_an_invalid_cursor_is_not_passed_on(client, fake, cursor):
    fake.cursor = cursor
    with refused("INTERNAL", "WORKER_BUG"):
        call(client, "list_files")


@pytest.mark.parametrize(
    "name", ["exec_sandbox", "write_process", "signal_process", "move_file", "write_file"]
)
def test_a_call_that_is_not_safe_to_repeat_is_sent_once(server, namespace, fake, name):
    fake.error, before = Unavailable("UNAVAILABLE", "the connection was lost"), len(fake.requests)
    replicas = f"{server.address},127.0.0.1:{free_port()}"
    client = rewarm.Client(replicas, token=server.admin_token, namespace=namespace)
    with client, refused("UNAVAILABLE", "WORKER_UNREACHABLE"):
        call(client, name)
    assert len(fake.requests) == before + 1


def test_a_call_to_a_silent_worker_names_it_before_the_deadline(client, fake):
    released = threading.Event()
    fake.Ping = lambda _: released.wait(30) and calls.PingResponse()
    try:
        # A ping takes 3 s to fail, so a second one would outlast the call.
        with refused("UNAVAILABLE", "WORKER_UNREACHABLE"):
            call(client.with_options(timeout=6), "exec_sandbox")
    finally:
        released.set()


def test_a_call_does_not_wait_for_a_lost_worker(start_server, start_fake_worker):
    server = start_server("--lease-ttl", 3)
    fake = start_fake_worker(client := server.client())

    def create_within_the_lease():
        fake.register()
        with contextlib.suppress(RewarmError):
            return client.create_sandbox(sandbox_id="box", spec={"image": "a"})

    eventually(create_within_the_lease)
    fake.stop()
    eventually(lambda: worker_states(client) == {"w1": "LOST"})
    with refused("UNAVAILABLE", "WORKER_UNREACHABLE"):
        call(client, "exec_sandbox")
    assert server.log.count('"rpc": "Ping"') == 1


def test_every_retry_of_start_process_has_the_same_request_id(client, fake):
    fake.error = Unavailable("UNAVAILABLE", "the connection was lost")
    status_of(call, client.with_options(timeout=3), "start_process", request_id="")
    first, *retries = (request.start_process.request_id for request in fake.requests[1:])
    assert first
    assert set(retries) == {first}


def test_calls_that_a_sandbox_stalls_do_not_overload_the_server(
    start_server, start_fake_worker, tmp_path
):
    lower_limit = "from rewarm_server.rpc import shedding\nshedding.MAX_BYTES = 2**20"
    (tmp_path / "sitecustomize.py").write_text(lower_limit)
    client = start_server(env={"PYTHONPATH": str(tmp_path)}).client(retry=False)
    fake = start_fake_worker(client)
    client.create_sandbox(sandbox_id="box", spec={"image": "a"})
    fake.unblocked.clear()
    with ThreadPoolExecutor() as pool:
        pool.submit(call, client, "write_process", stdin=bytes(2**21))
        eventually(lambda: len(fake.requests) == 2)
        code = status_of(client.list_pools)
        fake.unblocked.set()
    assert code == "OK"


@pytest.mark.parametrize("name", [name for name in CALLS if "process_id" not in CALLS[name]])
def test_a_call_with_a_uid_reaches_only_that_sandbox(client, fake, name):
    with refused("NOT_FOUND", "SANDBOX_REPLACED"):
        call(client, name, sandbox_uid="earlier")
    assert len(fake.requests) == 1
    call(client, name, sandbox_uid=client.get_sandbox(sandbox_id="box").sandbox.uid)


def test_a_uid_is_no_option_that_needs_init(client, start_fake_worker):
    old = start_fake_worker(client, has_init=False)
    uid = client.create_sandbox(sandbox_id="box", spec={"image": "a"}).sandbox.uid
    list(client.exec_sandbox(sandbox_id="box", command=["a"], sandbox_uid=uid))
    assert not old.requests[-1].HasField("options")


@pytest.mark.parametrize("name", UNARY)
def test_a_call_into_a_sandbox_outlasts_the_default_timeout(client, fake, name, monkeypatch):
    monkeypatch.setattr("rewarm.client.clients.DEFAULT_TIMEOUT", 0)
    assert status_of(call, client, name) == "OK"


def test_a_checkpoint_first_delivers_an_update_that_the_worker_has_missed(
    client, start_fake_worker
):
    # With virtual GPUs, the fake has every capability, and so takes updates.
    fake = start_fake_worker(client, has_virtual_gpus=True)
    client.create_sandbox(sandbox_id="box", spec={"image": "a"})
    client = client.with_options(retry=False)
    fake.error = Unavailable("UNAVAILABLE", "the connection was lost")
    with refused("UNAVAILABLE", "WORKER_UNREACHABLE"):
        client.update_sandbox(sandbox_id="box", egress={"deny": ["0.0.0.0/0"]})
    fake.error = None
    fake.requests.clear()
    status_of(client.checkpoint_sandbox, sandbox_id="box", snapshot_id="s")
    assert fake.requests[0].sandbox.egress.deny == ["0.0.0.0/0"]
