"""A program refuses a newer format, names both versions and the fix, and changes nothing."""

import gzip
import json
import re
import sqlite3
from contextlib import closing

import pytest

from tests.promises import states
from tests.promises.newer_format import NEWER, REFUSAL, raise_format, raise_format_of_files
from tests.promises.states import NEWEST
from tests.support.builders import refused
from tests.support.processes import free_port


@pytest.fixture
def run_worker(host, run):
    """Run a worker on the copied state until it exits, and return its result."""
    flags = "--worker-id", "w1", "--sandbox-class", "gvisor", "--data-dir", host / "worker/data"
    return lambda address, host_dir: run(
        "rewarm-worker", *flags, "--server", address, "--host-dir", host / host_dir
    )


def check_refused(result):
    assert result.returncode
    assert re.search(REFUSAL, result.stderr), result.stderr


def test_a_server_refuses_a_newer_redis(redis, run):
    states.load_redis(NEWEST, redis.client)
    for key in redis.client.scan_iter("*:meta"):
        redis.client.hset(key, "format", NEWER)
    before = states.dump_redis(redis.client)
    flags = "--no-auth", "--listen", f"127.0.0.1:{free_port()}", "--redis-url", redis.url
    check_refused(run("rewarm-server", *flags))
    assert states.dump_redis(redis.client) == before


def test_a_server_refuses_a_newer_embedded_store(run, tmp_path):
    path = states.load_sqlite(NEWEST, tmp_path / "data")
    with closing(sqlite3.connect(path)) as db:
        db.execute(f"PRAGMA user_version = {NEWER}")
    before = path.read_bytes()
    flags = "--no-auth", "--listen", f"127.0.0.1:{free_port()}", "--data-dir", path.parent
    check_refused(run("rewarm-server", *flags))
    assert path.read_bytes() == before


def test_the_cli_refuses_a_newer_export(server, run, tmp_path):
    first, *_, count = gzip.decompress((NEWEST / "export.jsonl.gz").read_bytes()).splitlines()
    (tmp_path / "newer").write_bytes(gzip.compress(f"{raise_format(first)}\n".encode() + count))
    check_refused(run("rewarm", "store", "import", "newer", "--server", server.address))


def test_a_server_refuses_a_newer_export(client, namespace):
    first, *_ = gzip.decompress((NEWEST / "export.jsonl.gz").read_bytes()).splitlines()
    records = json.loads(first) | {"format": NEWER, "namespace": namespace}
    with refused("FAILED_PRECONDITION", "FORMAT_TOO_NEW") as caught:
        states.call(client, "import_store", {"records": records})
    assert re.search(f"the export {REFUSAL}", str(caught.value))
    assert list(client.iter_workers()) == []


def test_a_worker_refuses_a_newer_host_dir(host, server, run_worker):
    (host / "ledger/format").write_text(f"{NEWER}\n")
    check_refused(run_worker(server.address, host_dir="ledger"))
    assert (host / "ledger/format").read_text() == f"{NEWER}\n"


def test_a_worker_refuses_a_newer_sandbox_record(host, server, run_worker, runsc):
    is_unchanged = raise_format_of_files(host, "worker/data/workers/w1/sandboxes/*/record.json")
    check_refused(run_worker(server.address, host_dir="empty"))
    assert is_unchanged()


def test_a_worker_refuses_a_newer_data_dir(host, run_worker):
    folder = host / "worker/data/workers/w1"
    (folder / "format").write_text(f"{NEWER}\n")
    is_unchanged = raise_format_of_files(folder, "identity.json")
    check_refused(run_worker(f"127.0.0.1:{free_port()}", host_dir="empty"))
    assert is_unchanged()


def test_an_agent_refuses_a_newer_state_file(host, run):
    is_unchanged = raise_format_of_files(host, "agent/agent.json")
    flags = "--data-dir", host / "agent", "--server", f"127.0.0.1:{free_port()}"
    check_refused(run("rewarm-agent", *flags))
    assert is_unchanged()
