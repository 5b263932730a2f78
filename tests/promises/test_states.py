"""Today's server and worker open every recorded state whole."""

import gzip
import json
import re
import shutil
import socket

import pytest

from rewarm import compat
from rewarm import v1 as pb
from rewarm_worker.drivers.gvisor.builds import probe
from rewarm_worker.system.host import probe_host
from tests.promises import seed, states
from tests.support.builders import refused, worker
from tests.support.processes import Server, eventually
from tests.support.sandboxes import SMALL_RESOURCES, LinuxNamespaces, Worker, logs, wait_until_ended

# A revision is specific to one store, and each attempt to reach Thunder records its own error.
UNSTABLE_FIELDS = {
    "redis": {"last_error"},
    "sqlite": {"last_error"},
    "export": {"last_error", "revision"},
}


@pytest.fixture
def silent_thunder():
    """Settings for a Thunder that never answers, so the enrollments stay as recorded."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield {"THUNDER_API_URL": url, "THUNDER_API_TOKEN": "unused", "REWARM_DEPLOYMENT": "rewarm"}


def without_new_fields(actual, recorded, ignored):
    """Return `actual` with only the recorded fields, and the recorded values of ignored ones."""
    if isinstance(actual, dict) and isinstance(recorded, dict):
        return {
            key: value if key in ignored else without_new_fields(actual.get(key), value, ignored)
            for key, value in recorded.items()
        }
    if isinstance(actual, list) and isinstance(recorded, list) and len(actual) == len(recorded):
        return [without_new_fields(*pair, ignored) for pair in zip(actual, recorded, strict=True)]
    return actual


@pytest.mark.parametrize("source", UNSTABLE_FIELDS)
def test_a_server_opens_the_state_whole(
    state, source, request, start_process, run, tmp_path, silent_thunder
):
    url = None
    if source == "redis":
        states.load_redis(state, (store := request.getfixturevalue("redis")).client)
        url = store.url
    server = Server(tmp_path, "--lease-ttl", 3600, redis_url=url, auth=True, env=silent_thunder)
    if source == "sqlite":
        states.load_sqlite(state, server.data_dir)
    client = start_process(server).client()
    if source == "export":
        env = {"REWARM_SERVER": server.address, "REWARM_TOKEN": server.admin_token}
        result = run("rewarm", "store", "import", state / "export.jsonl.gz", env=env)
        assert result.returncode == 0
        assert ("brings back what was deleted" in result.stderr) == (state.name == "0.1.0")
        eventually(lambda: list(client.iter_tokens()))

    answers = state / "answers" / ("sqlite.json" if source == "sqlite" else "redis.json")
    for query in json.loads(answers.read_text()):
        actual, recorded = states.call(client, query["call"], query["request"]), query["response"]
        assert without_new_fields(actual, recorded, UNSTABLE_FIELDS[source]) == recorded, query
    check_unlisted_records(server, client)


def check_unlisted_records(server, client):
    """Check the records that no list RPC returns, by their effects and in an export."""
    tenant = server.client(token=seed.TENANT_TOKEN)
    assert [each.worker_id for each in tenant.iter_workers()] == ["theirs"]
    with refused("FAILED_PRECONDITION", "INSTANCE_SUPERSEDED"):
        client.register_worker(worker("cpu-0", instance_id="first"))
    assert client.heartbeat(worker_id="cpu-0").report_sequence == 7
    client.register_worker(worker("gone", seed.NEW))
    assert "gone" in {each.worker_id for each in client.iter_events()}
    records = (record for part in client.export_store() for record in part.records.records)
    exported = {record.key: record.value for record in records}
    assert pb.HostAccess.FromString(exported["access/cpu-0"]).secret.startswith("not-a-secret")
    assert {"failures", "garbage", "zones"} <= {key.partition("/")[0] for key in exported}


def test_a_worker_opens_its_folders(state, start_process, tmp_path, start_server, rootfs, runsc):
    """This is like a reboot and an upgrade: the sandboxes have died, and the store is empty."""
    host, server = shutil.copytree(state / "host", tmp_path / "host"), start_server()
    # The record has a path to podman, which may be different on this machine.
    shutil.rmtree(host / "ledger/engines")
    namespaces = start_process(LinuxNamespaces(tmp_path, network=False))
    linked = namespaces.run(f"ln -s {host} {states.HOST}; cp -a {rootfs} /run/rootfs")
    assert linked.returncode == 0, linked.stderr
    flags = "--allow-path", "/run/rootfs", "--snapshot-store", f"file://{states.HOST}/store"
    ledger = {"REWARM_HOST_DIR": host / "ledger"}
    process = Worker(host / "worker", server, "w1", *flags, env=ledger, prefix=namespaces.prefix)
    start_process(process).wait_for_log('"registered"')
    client = server.client()

    web = wait_until_ended(client, "web")
    assert web.last_snapshot_id == "first"
    assert web.resources == pb.Resources(**SMALL_RESOURCES)
    assert (
        wait_until_ended(client, "pulling").state_reason
        == "the worker was restarted as it launched"
    )

    assert client.reindex_snapshots().problems == []
    if list(host.rglob("suspended")):
        asleep = client.get_sandbox(sandbox_id="asleep").sandbox
        assert asleep.state == pb.SANDBOX_STATE_SUSPENDED
        assert asleep.metadata == {"user": "zoë"}
        assert logs(client, "asleep") == "grüezi=hello\n"
    first = client.get_snapshot(snapshot_id="first").snapshot
    assert first.sandbox_id == "web"
    assert first.holder_worker_ids == ["w1"]
    assert dict(first.labels) == {"team": "ml"}
    assert first.HasField("expire_time")
    registered = client.get_worker(worker_id="w1").worker
    assert compat.matching_runtime(with_host_attributes(registered, first.runtime), registered)

    # The state has no checkpoint files, so this starts cold, from the manifest's spec and env.
    client.create_sandbox(sandbox_id="again", snapshot_id="first", allow_cold_start=True)
    assert eventually(lambda: logs(client, "again")) == "grüezi=hello\n"


def with_host_attributes(worker, runtime):
    """Return the runtime as if it had been recorded on the worker's host.

    Its schema, keys and spec_version are unchanged, and an upgraded worker must still match them.
    """
    host = {entry.key: entry.value for entry in worker.default_runtime.compat_version.attributes}
    if compat.Runtime.from_proto(runtime).attribute("spec_version") == "1":
        # Release 0.1 stamped every flag.
        host["cpu_features"] = ",".join(probe(None).cpu_features or probe_host().cpu.features)
    for entry in runtime.compat_version.attributes:
        if entry.key in ("architecture", "cpu_features", "gvisor_asset_hash", "platform"):
            entry.value = host[entry.key]
    return runtime


def test_a_state_holds_no_secret(state):
    contents = [path.read_bytes() for path in state.rglob("*") if path.is_file()]
    contents.append(gzip.decompress((state / "export.jsonl.gz").read_bytes()))
    assert not re.findall(
        rb"rewarm_[0-9a-f]{64}|PRIVATE KEY|tcapi_|/tmp/|/home/", b"".join(contents)
    )
