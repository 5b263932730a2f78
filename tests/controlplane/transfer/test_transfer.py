import pytest

from rewarm import v1 as pb
from rewarm_server.store import base
from tests.support.builders import refused, runtime, sandbox, worker


def populate(client):
    client.register_worker(worker(sandboxes=[sandbox("running", cpu_millis=100)]))
    client.apply_pool(pool={"name": "gpu", "sandbox_class": "gvisor"})
    client.drain_worker(pool="gpu", reason="why")
    client.block_runtime(attribute={"key": "gvisor_asset_hash", "value": "bad"})
    for number in range(30):
        client.create_snapshot(snapshot_id=f"s{number}", runtime=runtime(f"f{number % 3}"))
    client.create_snapshot(
        snapshot_id="local", worker_id="w1", local_only=True, ttl={"seconds": 900}
    )
    client.reserve(sandbox_id="box", snapshot_id="local", resources={"cpu_millis": 500})
    return client.issue_token(role=pb.ROLE_VIEWER).secret


def everything(client):
    known = client.get_worker(worker_id="w1").worker
    known.ClearField("revision")
    lists = client.iter_pools(), client.iter_drains(), client.iter_snapshots()
    return known, [*map(list, lists)], client.get_coverage(), client.list_runtime_blocks()


def test_everything_moves_from_the_embedded_store_to_redis(start_server, redis, run, tmp_path):
    old = start_server("--lease-ttl", 600, auth=True)
    new = start_server("--lease-ttl", 600, redis_url=redis.url, auth=True)
    viewers = [populate(old.client(namespace=each)) for each in ("default", "tenant")]

    def store(verb, server):
        env = {"REWARM_TOKEN": server.admin_token}
        return run("rewarm", "store", verb, "backup", "--server", server.address, env=env)

    assert store("export", old).returncode == 0
    whole = (tmp_path / "backup").read_bytes()
    assert (tmp_path / "backup").stat().st_mode & 0o777 == 0o600
    for damaged in (whole[:-20], b"", b"text"):
        (tmp_path / "backup").write_bytes(damaged)
        assert "is not a whole export" in store("import", new).stderr
    assert list(new.client().iter_workers()) == []

    (tmp_path / "backup").write_bytes(whole)
    assert store("import", new).returncode == 0
    assert store("import", new).stdout.startswith("Imported 0 records")
    for viewer in viewers:
        assert everything(new.client(token=viewer)) == everything(old.client(token=viewer))
    leased = redis.client.zrange("rewarm:{tenant/fleet}:leases", 0, -1)
    assert {b"workers/w1", b"reservations/box"} <= set(leased)


@pytest.mark.parametrize(
    ("records", "code"),
    [
        ({"format": base.FORMAT + 1}, "FAILED_PRECONDITION"),
        (
            {"format": 1, "namespace": "n", "records": [{"key": "workers/w", "value": b"\xff"}]},
            "INVALID_ARGUMENT",
        ),
        ({"format": 1, "namespace": "n", "records": [{"key": "snapshots/s"}]}, "INVALID_ARGUMENT"),
        ({"format": 1, "records": [{"key": "tokens/no-namespace"}]}, "INVALID_ARGUMENT"),
    ],
)
def test_what_no_replica_could_load_is_refused(client, records, code):
    with refused(code):
        client.import_store(records=records)


def test_a_tenants_admin_may_do_neither(server, client):
    tenant = server.client(token=client.issue_token(role=pb.ROLE_ADMIN).secret)
    with refused("PERMISSION_DENIED"):
        list(tenant.export_store())
    with refused("PERMISSION_DENIED"):
        tenant.import_store(records={"format": 1})


def test_what_ends_during_an_export_does_not_last_for_ever(server, client, namespace):
    """Leases are read after the records, so such a one is exported without its own."""
    client.register_worker(worker())
    client.reserve(sandbox_id="box")
    stored = server.redis.client.hgetall(f"rewarm:{{{namespace}/fleet}}:records")
    ended = [b"workers/w1", b"reservations/box"]
    records = [{"key": key, "value": stored[key][16:]} for key in ended]
    client.delete_worker(worker_id="w1")
    client.import_store(records={"format": 1, "namespace": namespace, "records": records})
    assert all(server.redis.client.zmscore(f"rewarm:{{{namespace}/fleet}}:leases", ended))
