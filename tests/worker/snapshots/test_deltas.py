"""Real sandboxes' snapshots share pages with their ancestors, and outlive them."""

from tests.support.builders import worker_states
from tests.support.processes import eventually
from tests.support.sandboxes import execute
from tests.support.snapshots import (
    checkpoint,
    flip_a_byte,
    layer_dir,
    restore,
    snapshot_dir,
    stored_files,
)

BALLAST = 8_000_000
FILL = f"head -c {BALLAST} /dev/urandom >/tmp/ballast; md5sum /tmp/ballast"


def digest_ballast(client, sandbox_id="box"):
    return execute(client, sandbox_id, "md5sum /tmp/ballast")


def test_a_delta_outlives_its_base_its_worker_s_restart_and_redis(
    start_server, redis, namespace, new_worker, create, store_flags
):
    server = start_server(redis_url=redis.url)
    client = server.client(namespace=namespace)
    first = new_worker("w1", *store_flags, on=server)
    create(via=client, env={"KEY": "secret"})
    expected = execute(client, "box", FILL)
    whole = checkpoint(client, "whole", leave_running=True)
    first.restart()
    delta = checkpoint(client, "delta")
    assert whole.stored_bytes > BALLAST
    assert 0 < delta.stored_bytes < BALLAST / 4

    redis.client.flushall()
    eventually(lambda: "w1" in worker_states(client) and len(list(client.iter_snapshots())) == 2)
    client.delete_snapshot(snapshot_id="whole")
    eventually(lambda: not snapshot_dir(whole).exists())
    new_worker("w2", *store_flags, on=server)
    restore(client, "delta", worker_id="w2")
    assert digest_ballast(client) == expected
    assert client.get_snapshot(snapshot_id="delta").snapshot.stored_bytes == delta.stored_bytes

    # A damaged manifest must not keep the pages, which may hold secrets.
    flip_a_byte(snapshot_dir(delta) / "manifest.json")
    client.delete_snapshot(snapshot_id="delta")
    eventually(lambda: not stored_files(store_flags[1]))
    assert checkpoint(client, "again").stored_bytes > BALLAST


def test_a_cached_base_is_used_unless_it_is_damaged(client, borrow_worker, create):
    source, target = borrow_worker(), borrow_worker()
    create(worker_id=source.id)
    expected = execute(client, "box", FILL)
    whole, _, _ = [checkpoint(client, name, leave_running=True) for name in ("whole", "one", "two")]
    restore(client, "whole", "of-whole", worker_id=target.id)

    (stored := layer_dir(whole)).rename(aside := stored.with_name("aside"))
    restore(client, "one", "of-one", worker_id=target.id)
    assert digest_ballast(client, "of-one") == expected

    aside.rename(stored)
    cached = target.worker_dir / "snapshot-cache" / snapshot_dir(whole).name / "pages.img"
    cached.write_bytes(bytes(cached.stat().st_size))
    restore(client, "two", "of-two", worker_id=target.id)
    assert digest_ballast(client, "of-two") == expected
    assert not cached.exists()


def test_a_checkpoint_does_not_rely_on_a_base_with_a_flipped_byte(client, borrow_worker, create):
    borrow_worker()
    create()
    expected = execute(client, "box", FILL)
    whole = checkpoint(client, "whole", leave_running=True)
    flip_a_byte(layer_dir(whole) / "1")
    assert checkpoint(client, "later").stored_bytes > BALLAST
    restore(client, "later", worker_id=borrow_worker().id)
    assert digest_ballast(client) == expected


def test_a_sandbox_keeps_its_base_through_handovers_until_it_ends(
    client, new_worker, create, store_flags
):
    for worker_id in ("w1", "w2"):
        new_worker(worker_id, *store_flags)
    create()
    execute(client, "box", FILL)
    client.suspend_sandbox(sandbox_id="box")
    client.resume_sandbox(sandbox_id="box")
    eventually(lambda: "manifest.json" not in stored_files(store_flags[1]))
    assert checkpoint(client, "resumed", leave_running=True).stored_bytes < BALLAST / 4
    client.move_sandbox(sandbox_id="box")
    assert checkpoint(client, "moved", leave_running=True).stored_bytes < BALLAST / 4
    for snapshot_id in ("resumed", "moved"):
        client.delete_snapshot(snapshot_id=snapshot_id)
    client.stop_sandbox(sandbox_id="box", grace_period={})
    eventually(lambda: not stored_files(store_flags[1]))
