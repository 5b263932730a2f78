"""A format from the future is refused with its number and a remedy, and is left as it is."""

import gzip
import json
import re
import shutil
import sqlite3
from contextlib import closing

import pytest

from rewarm._host.locations import Location
from rewarm.errors import FailedPrecondition, SetupError
from rewarm_agent.memory import Memory
from rewarm_server.store.sqlite import SqliteStore
from rewarm_worker.accounts.ledger import Ledger
from rewarm_worker.snapshots import manifests
from tests.promises import states
from tests.support.builders import refused
from tests.support.processes import free_port

STATE, LATER = states.every()[-1], 99
CLEAR = rf"has format {LATER}, and this \w+ reads up to \d+: upgrade Rewarm$"


@pytest.fixture
def host(tmp_path):
    return shutil.copytree(STATE / "host", tmp_path / "host")


def from_the_future(text):
    return json.dumps(json.loads(text) | {"format": LATER, "new_field": 1})


def postdate(folder, pattern):
    """Gives a check that those files have not changed."""
    written = {path: from_the_future(path.read_text()) for path in folder.glob(pattern)}
    for path, text in written.items():
        path.write_text(text)
    return lambda: written and all(path.read_text() == text for path, text in written.items())


def test_redis(redis, run):
    states.load_redis(STATE, redis.client)
    for key in redis.client.scan_iter("*:meta"):
        redis.client.hset(key, "format", LATER)
    before = states.dump_redis(redis.client)
    flags = "--no-auth", "--listen", f"127.0.0.1:{free_port()}", "--redis-url", redis.url
    done = run("rewarm-server", *flags)
    assert done.returncode
    assert re.search(CLEAR, done.stderr), done.stderr
    assert states.dump_redis(redis.client) == before


def test_the_embedded_store(tmp_path):
    path = states.load_sqlite(STATE, tmp_path / "data")
    with closing(sqlite3.connect(path)) as db:
        db.execute(f"PRAGMA user_version = {LATER}")
    before = path.read_bytes()
    with pytest.raises(SetupError, match=CLEAR):
        SqliteStore(path)
    assert path.read_bytes() == before


def test_an_export(server, client, namespace, run, tmp_path):
    first, *_, count = gzip.decompress((STATE / "export.jsonl.gz").read_bytes()).splitlines()
    (tmp_path / "later").write_bytes(gzip.compress(f"{from_the_future(first)}\n".encode() + count))
    done = run("rewarm", "store", "import", "later", "--server", server.address)
    assert done.returncode
    assert re.search(CLEAR, done.stderr), done.stderr

    with_old_fields = json.loads(first) | {"format": LATER, "namespace": namespace}
    with refused("FAILED_PRECONDITION", "FORMAT_TOO_NEW") as caught:
        states.ask(client, "import_store", {"records": with_old_fields})
    assert re.search(f"the export {CLEAR}", str(caught.value))
    assert list(client.iter_workers()) == []


def test_the_ledgers_layout(host):
    (host / "ledger/format").write_text(f"{LATER}\n")
    with pytest.raises(SetupError, match=CLEAR):
        Ledger(host / "ledger")
    assert (host / "ledger/format").read_text() == f"{LATER}\n"


@pytest.mark.parametrize("pattern", ["intents/*", "engines/*"])
def test_the_ledgers_records(host, pattern):
    ledger, is_untouched = Ledger(host / "ledger"), postdate(host / "ledger", pattern)

    def refuse(accounts):
        raise FailedPrecondition("HOST_UNFIT", accounts.trouble)

    with pytest.raises(FailedPrecondition, match=CLEAR):
        ledger.admit(refuse)
    assert is_untouched()


def test_a_sandboxs_record(host, server, run, runsc):
    is_untouched = postdate(host, "worker/data/workers/w1/sandboxes/*/record.json")
    flags = "--worker-id", "w1", "--sandbox-class", "gvisor", "--data-dir", host / "worker/data"
    env = {"REWARM_SERVER": server.address, "REWARM_HOST_DIR": host / "empty"}
    done = run("rewarm-worker", *flags, env=env)
    assert done.returncode
    assert re.search(CLEAR, done.stderr), done.stderr
    assert is_untouched()


def test_a_workers_folder_with_its_identity_and_its_caches(host, run):
    own = host / "worker/data/workers/w1"
    (own / "format").write_text(f"{LATER}\n")
    is_untouched = postdate(own, "identity.json")
    flags = "--worker-id", "w1", "--sandbox-class", "gvisor", "--data-dir", host / "worker/data"
    done = run("rewarm-worker", *flags, "--server", f"127.0.0.1:{free_port()}")
    assert re.search(CLEAR, done.stderr), done.stderr
    assert is_untouched()


def test_a_manifest():
    encoded = from_the_future(next(STATE.rglob("manifest.json")).read_text()).encode()
    with pytest.raises(FailedPrecondition, match=CLEAR):
        manifests.parse(Location("", "default", "first", manifests.digest(encoded)), encoded)


def test_an_agents_memory(host):
    is_untouched = postdate(host, "agent/agent.json")
    with pytest.raises(SetupError, match=CLEAR):
        Memory.load(host / "agent")
    assert is_untouched()
