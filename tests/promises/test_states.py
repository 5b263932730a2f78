"""What every release has stored opens whole."""

import fcntl
import gzip
import json
import re
import shutil
import socket
import sqlite3
from contextlib import closing

import pytest

from rewarm import compat
from rewarm import v1 as pb
from rewarm_agent import memory
from rewarm_server.access import directory
from rewarm_server.fleet import keys
from rewarm_server.snapshots import entries
from rewarm_server.store import base, redis
from rewarm_server.store.sqlite import SqliteStore
from rewarm_worker import stored
from rewarm_worker import v1 as records
from rewarm_worker.accounts import claims
from rewarm_worker.accounts.ledger import Ledger
from rewarm_worker.drivers import trees
from rewarm_worker.sandboxes.folder import Folder
from tests.promises import scene, states
from tests.support.builders import refused, worker
from tests.support.processes import Server, eventually
from tests.support.sandboxes import SMALL, Namespaces, Worker, ended, logs

NEWEST = states.every()[-1]
RECORD_ANEW = "add it to the scene, raise the version, and run `make promises`"
# A revision belongs to one store, and each attempt at Thunder notes its own error.
UNSTABLE = {"redis": {"last_error"}, "sqlite": {"last_error"}, "export": {"last_error", "revision"}}


@pytest.fixture(params=states.every(), ids=lambda each: each.name)
def state(request):
    return request.param


@pytest.fixture
def silent_thunder():
    """It never answers, so the enrollments stay as they were."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield {"THUNDER_API_URL": url, "THUNDER_API_TOKEN": "unused", "REWARM_DEPLOYMENT": "rewarm"}


def part_of(now, then, ignored):
    """Without the fields that have been added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {k: v if k in ignored else part_of(now.get(k), v, ignored) for k, v in then.items()}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [part_of(*pair, ignored) for pair in zip(now, then, strict=True)]
    return now


@pytest.mark.parametrize("source", UNSTABLE)
def test_a_server_opens_it_whole(state, source, request, running, run, tmp_path, silent_thunder):
    url = None
    if source == "redis":
        states.load_redis(state, (store := request.getfixturevalue("redis")).client)
        url = store.url
    server = Server(tmp_path, "--lease-ttl", 3600, redis_url=url, auth=True, env=silent_thunder)
    if source == "sqlite":
        states.load_sqlite(state, server.data_dir)
    client = running(server).client()
    if source == "export":
        env = {"REWARM_SERVER": server.address, "REWARM_TOKEN": server.admin_token}
        assert run("rewarm", "store", "import", state / "export.jsonl.gz", env=env).returncode == 0
        eventually(lambda: list(client.iter_tokens()))

    answers = state / "answers" / ("sqlite.json" if source == "sqlite" else "redis.json")
    for asked in json.loads(answers.read_text()):
        answer = states.ask(client, asked["call"], asked["request"])
        assert part_of(answer, asked["response"], UNSTABLE[source]) == asked["response"], asked
    check_what_no_list_shows(server, client)


def check_what_no_list_shows(server, client):
    tenant = server.client(token=scene.TENANTS_TOKEN)
    assert [each.worker_id for each in tenant.iter_workers()] == ["theirs"]
    with refused("FAILED_PRECONDITION", "INSTANCE_SUPERSEDED"):
        client.register_worker(worker("cpu-0", instance_id="first"))
    assert client.heartbeat(worker_id="cpu-0").report_sequence == 7
    client.register_worker(worker("gone", scene.NEW))
    assert "gone" in {each.worker_id for each in client.iter_events()}
    kept = {each.key: each.value for part in client.export_store() for each in part.records.records}
    assert pb.HostAccess.FromString(kept["access/cpu-0"]).secret.startswith("not-a-secret")
    assert {"failures/", "garbage/", "zones/"} <= {keys.split(key)[0] for key in kept}


def test_a_worker_opens_its_folders(state, running, tmp_path, start_server, rootfs, runsc):
    """As after a reboot and an upgrade: its sandboxes have died, and the store has been lost."""
    host, server = shutil.copytree(state / "host", tmp_path / "host"), start_server()
    # It names a podman that this machine may keep elsewhere.
    shutil.rmtree(host / "ledger/engines")
    inside = running(Namespaces(tmp_path, network=False))
    linked = inside.run(f"ln -s {host} {states.HOST}; cp -a {rootfs} /run/rootfs")
    assert linked.returncode == 0, linked.stderr
    flags = "--allow-path", "/run/rootfs", "--snapshot-store", f"file://{states.HOST}/store"
    ledger = {"REWARM_HOST_DIR": host / "ledger"}
    process = Worker(host / "worker", server, "w1", *flags, env=ledger, prefix=inside.prefix)
    running(process).wait_for_log('"registered"')
    client = server.client()

    web = ended(client, "web")
    assert web.last_snapshot_id == "first"
    assert web.resources == pb.Resources(**SMALL)
    assert ended(client, "pulling").state_reason == "the worker was restarted as it launched"

    assert client.reindex_snapshots() == pb.ReindexSnapshotsResponse(added_count=1, worker_count=1)
    first = client.get_snapshot(snapshot_id="first").snapshot
    assert first.sandbox_id == "web"
    assert first.holder_worker_ids == ["w1"]
    assert dict(first.labels) == {"team": "ml"}
    assert first.HasField("expire_time")
    offered = client.get_worker(worker_id="w1").worker
    assert compat.matching_runtime(as_if_taken_on(offered, first.runtime), offered)

    # The state lacks the memory image, so this starts cold, from the manifest's spec and env.
    client.create_sandbox(sandbox_id="again", snapshot_id="first", allow_cold_start=True)
    assert eventually(lambda: logs(client, "again")) == "grüezi=hello\n"


def as_if_taken_on(worker, runtime):
    """Its schema, its keys and its spec_version stay: an upgrade must not strand it."""
    here = {each.key: each.value for each in worker.default_runtime.compat_version.attributes}
    for entry in runtime.compat_version.attributes:
        if entry.key in ("architecture", "cpu_features", "gvisor_asset_hash", "platform"):
            entry.value = here[entry.key]
    return runtime


def test_the_ledger_counts_an_intent_while_it_is_held(state, tmp_path):
    folder = shutil.copytree(state / "host/ledger", tmp_path / "ledger")
    (engine,) = folder.glob("engines/*")
    assert stored.loads(records.Engine, engine.read_bytes()).path.endswith("/podman")
    engine.unlink()
    ledger, (intent,) = Ledger(folder), folder.glob("intents/*")
    assert ledger.read() == claims.Accounts()
    with intent.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        (claim,) = ledger.read().claims.values()
    assert claim.sandbox_id == "pulling"
    assert claim.resources == pb.Resources(**SMALL)


def test_what_a_worker_would_drop_as_too_old_or_as_another_machines(state):
    (own,) = state.glob("host/worker/data/workers/*")
    folders = {each.record.sandbox.sandbox_id: each for each in map(Folder.load, own.glob("sa*/*"))}
    job, web = folders["job"].record, folders["web"]
    assert job.sandbox.exit_code == 3
    assert job.torn_down
    assert web.env == {"GREETING": "grüezi=hello"}
    label = json.loads((web.path / "config.json").read_text())["annotations"][claims.LABEL]
    assert claims.parse(label) == web.record.claim
    assert stored.loads(records.Identity, (own / "identity.json").read_bytes()).port


def test_the_digest_of_a_rootfs_never_changes(tmp_path):
    """Manifests hold it, and a restore on files with another digest is refused."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/a").write_text("program")
    (tmp_path / "bin/a").chmod(0o755)
    (tmp_path / "link").symlink_to("bin/a")
    assert trees.format_1_digest(tmp_path).startswith("blake3:e7fc8f286e3f995f921c83f8ee49f64a")


def test_an_agent_remembers(state, monkeypatch):
    monkeypatch.setattr(memory, "boot_id", lambda: states.BOOT_ID)
    found = memory.Memory.load(state / "host/agent")
    assert found.scripts_done == ["/run/init.sh"]
    assert found.node.pool == "gpu"
    assert found.node.address == "192.0.2.7"


def test_the_newest_has_todays_formats():
    dump = json.loads((NEWEST / "redis.json").read_text())
    host = (NEWEST / "host/ledger/format").read_text()
    own = (NEWEST / "host/worker/data/workers/w1/format").read_text()
    agent = json.loads((NEWEST / "host/agent/agent.json").read_text())["format"]
    found = int(dump["rewarm:{system}:meta"]["hash"]["format"]), int(host), int(own), agent
    todays = base.FORMAT, stored.HOST_LAYOUT, stored.WORKER_LAYOUT, memory.FORMAT
    assert found == todays, RECORD_ANEW


async def test_the_newest_has_every_kind_of_key_and_table(tmp_path):
    dump = json.loads((NEWEST / "redis.json").read_text())
    named = {name for key in dump.values() for content in key.values() for name in content}
    kinds = {
        value
        for module in (keys, entries, directory)
        for name, value in vars(module).items()
        if name.isupper() and isinstance(value, str) and (module is keys or value.endswith("/"))
    }
    assert len(kinds) > 20
    assert kinds - {keys.split(name)[0] for name in named} == set(), RECORD_ANEW
    assert (
        set(redis._keys(directory.SYSTEM)) - {re.sub("{.*}", "{system}", key) for key in dump}
        == set()
    ), RECORD_ANEW

    await SqliteStore(tmp_path / "new").close()
    with (
        closing(sqlite3.connect(tmp_path / "new")) as new,
        closing(sqlite3.connect(shutil.copy(NEWEST / "store.sqlite3", tmp_path))) as old,
    ):
        schema = "SELECT type, name, sql FROM sqlite_master ORDER BY name"
        tables = new.execute(schema).fetchall()
        assert tables == old.execute(schema).fetchall(), RECORD_ANEW
        for name in (name for kind, name, _ in tables if kind == "table"):
            assert old.execute(f"SELECT count(*) FROM {name}").fetchone()[0], RECORD_ANEW


def test_the_newest_has_every_kind_of_a_workers_records():
    examples = {
        "Claim": "intents/*.json",
        "Engine": "engines/*.json",
        "Identity": "identity.json",
        "Manifest": "manifest.json",
        "SandboxRecord": "record.json",
        "Upload": ".uploads/*/*",
    }
    messages = records.Claim.DESCRIPTOR.file.message_types_by_name
    alone = {name for name, each in messages.items() if "format" in each.fields_by_name}
    assert examples.keys() == alone
    written = {
        name: max(json.loads(each.read_text())["format"] for each in NEWEST.rglob(path))
        for name, path in examples.items()
    }
    assert written == stored.FORMATS, RECORD_ANEW


def test_it_holds_no_secret(state):
    texts = [path.read_bytes() for path in state.rglob("*") if path.is_file()]
    texts.append(gzip.decompress((state / "export.jsonl.gz").read_bytes()))
    assert not re.findall(rb"rewarm_[0-9a-f]{64}|PRIVATE KEY|tcapi_|/tmp/|/home/", b"".join(texts))
