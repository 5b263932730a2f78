"""Creating, stamping, listing and deleting snapshots."""

import zlib

import pytest

from rewarm import compat
from rewarm import v1 as pb
from rewarm._host import protocol
from tests.support.builders import (
    candidate_ids,
    count_rejections,
    host_access_fields,
    refused,
    runtime,
    sandbox,
    snapshot_location,
    status_of,
    worker,
)
from tests.support.processes import eventually

NARROW, WIDE, UPGRADED = runtime("avx"), runtime("avx,avx512f"), runtime(build="newer")


def stamp(client, snapshot_id, **fields):
    return client.create_snapshot(snapshot_id=snapshot_id, **fields).snapshot.runtime


def test_a_snapshot_records_what_it_is_given_and_the_workers_default(client):
    client.register_worker(worker(default=runtime(name="runsc 2")))
    given = {"size_bytes": 5, "labels": {"a": "b"}, "location": "s3://x", "worker_id": "w1"}
    given["stored_bytes"] = 3
    created = client.create_snapshot(snapshot_id="s", holder_worker_ids=["a"], **given).snapshot
    assert client.get_snapshot(snapshot_id="s").snapshot == created
    assert created == pb.Snapshot(
        snapshot_id="s",
        runtime=runtime(name="runsc 2"),
        runtime_id=compat.runtime_id(runtime()),
        holder_worker_ids=["a", "w1"],
        create_time=created.create_time,
        **given,
    )


def test_a_stamp_never_changes(client):
    client.register_worker(worker())
    first = client.create_snapshot(snapshot_id="s", worker_id="w1")
    client.register_worker(worker(default=UPGRADED))
    assert client.create_snapshot(snapshot_id="s", worker_id="w1") == first
    for other in ({"runtime": UPGRADED}, {"worker_id": "w1", "size_bytes": 1}):
        assert status_of(client.create_snapshot, snapshot_id="s", **other) == "ALREADY_EXISTS"
    assert client.get_snapshot(snapshot_id="s").snapshot == first.snapshot


def test_a_warm_sandboxs_next_snapshot_keeps_the_original_runtime(client):
    client.register_worker(worker("narrow", NARROW))
    client.register_worker(worker("wide", WIDE))
    client.create_snapshot(snapshot_id="first", worker_id="narrow")
    client.reserve(sandbox_id="box", snapshot_id="first", worker_id="wide")
    assert stamp(client, "reserved", worker_id="wide", sandbox_id="box") == NARROW
    client.heartbeat(worker_id="wide", sandboxes=[sandbox("box")], report_sequence=1)
    client.release(sandbox_id="box")
    client.heartbeat(worker_id="wide", sandboxes=[sandbox("box")], report_sequence=2)
    assert stamp(client, "reported", worker_id="wide", sandbox_id="box") == NARROW
    assert candidate_ids(client, snapshot_id="reported") == ["narrow", "wide"]


@pytest.mark.parametrize("known_by", ["reservation", "report"])
def test_a_cold_sandbox_keeps_the_default_runtime_that_it_started_with(client, known_by):
    reported = {"sandboxes": [sandbox("box")]} if known_by == "report" else {}
    client.register_worker(worker(default=WIDE, **reported))
    if not reported:
        client.reserve(sandbox_id="box")
    client.register_worker(worker(default=UPGRADED, **reported))
    assert stamp(client, "s", worker_id="w1", sandbox_id="box") == WIDE


def test_a_restore_that_fell_back_to_a_cold_start_is_stamped_with_the_default(client):
    client.register_worker(worker(default=WIDE))
    client.reserve(sandbox_id="box", runtime=NARROW)
    client.heartbeat(worker_id="w1", sandboxes=[sandbox("box")], report_sequence=1)
    client.report_restore(sandbox_id="box", outcome=pb.RESTORE_OUTCOME_STARTED_COLD)
    assert stamp(client, "reserved", worker_id="w1", sandbox_id="box") == WIDE
    client.release(sandbox_id="box")
    assert stamp(client, "reported", worker_id="w1", sandbox_id="box") == WIDE


def test_a_reported_runtime_id_is_looked_up_and_never_guessed(client):
    client.register_worker(
        worker(default=WIDE, sandboxes=[sandbox("box", compat.runtime_id(NARROW))])
    )
    with refused("FAILED_PRECONDITION", "RUNTIME_UNKNOWN"):
        stamp(client, "s", worker_id="w1", sandbox_id="box")
    with refused("NOT_FOUND", "SANDBOX_NOT_FOUND"):
        stamp(client, "s", worker_id="w1", sandbox_id="elsewhere")
    client.create_snapshot(snapshot_id="origin", runtime=NARROW)
    assert stamp(client, "s", worker_id="w1", sandbox_id="box") == NARROW


def test_only_a_local_only_snapshot_is_confined_to_its_holders(client):
    for worker_id in "ab":
        client.register_worker(worker(worker_id))
    client.create_snapshot(snapshot_id="shared", worker_id="a")
    client.create_snapshot(snapshot_id="local", worker_id="a", local_only=True)
    assert candidate_ids(client, snapshot_id="shared") == ["a", "b"]
    assert candidate_ids(client, snapshot_id="local") == ["a"]
    client.update_snapshot_holders(
        snapshot_id="local", add_worker_ids=["b"], remove_worker_ids=["a"]
    )
    assert candidate_ids(client, snapshot_id="local") == ["b"]
    client.update_snapshot_holders(snapshot_id="local", remove_worker_ids=["b"])
    assert count_rejections(client.find_restore_candidates(snapshot_id="local").rejections) == {
        "NOT_HOLDER": 2
    }
    assert client.get_coverage().stranded_count == 1


def test_holders_have_a_limit(client):
    holders = [f"w{number}" for number in range(1000)]
    client.create_snapshot(snapshot_id="s", runtime=NARROW, holder_worker_ids=holders)
    with refused("RESOURCE_EXHAUSTED", "TOO_MANY_HOLDERS"):
        client.update_snapshot_holders(snapshot_id="s", add_worker_ids=["another"])


def test_expired_and_deleted_snapshots_leave_nothing(client, server, namespace):
    local = {"runtime": NARROW, "local_only": True, "holder_worker_ids": ["w1"]}
    client.create_snapshot(snapshot_id="expires", ttl={"nanos": 1000}, **local)
    client.create_snapshot(snapshot_id="deleted", **local)
    eventually(lambda: status_of(client.get_snapshot, snapshot_id="expires") == "NOT_FOUND")
    assert [snapshot.snapshot_id for snapshot in client.iter_snapshots()] == ["deleted"]
    assert client.delete_snapshot(snapshot_id="deleted").deleted
    assert not client.delete_snapshot(snapshot_id="deleted").deleted
    eventually(lambda: client.get_coverage().snapshot_count == 0)
    left = server.redis.client.keys(f"rewarm:{{{namespace}/snapshots/*")
    assert {key.rsplit(b":")[-1] for key in left} == {b"meta"}


def test_an_expired_id_can_be_used_again(client):
    client.create_snapshot(snapshot_id="s", runtime=NARROW, ttl={"nanos": 1000})
    eventually(lambda: status_of(client.get_snapshot, snapshot_id="s") == "NOT_FOUND")
    assert stamp(client, "s", runtime=WIDE) == WIDE
    assert [row.runtime_id for row in client.get_coverage().runtimes] == [compat.runtime_id(WIDE)]


def test_lists_are_in_order_even_when_one_shard_holds_many(client):
    in_one_shard = [
        key for number in range(9000) if zlib.crc32((key := f"a{number}").encode()) % 256 == 7
    ]
    ids = sorted(in_one_shard + [f"s{number}" for number in range(100)])
    for number, snapshot_id in enumerate(ids):
        client.create_snapshot(snapshot_id=snapshot_id, runtime=WIDE if number % 3 else NARROW)
    assert len(in_one_shard) > 20
    assert [snapshot.snapshot_id for snapshot in client.iter_snapshots(page_size=30)] == ids
    narrowed = client.iter_snapshots(runtime_id=compat.runtime_id(NARROW), page_size=30)
    assert [snapshot.snapshot_id for snapshot in narrowed] == ids[::3]


def test_a_container_takes_no_snapshot(client):
    client.register_worker(worker(default=runtime(sandbox_class="container")))
    with refused("FAILED_PRECONDITION", "CLASS_TAKES_NO_SNAPSHOTS"):
        client.create_snapshot(snapshot_id="s", worker_id="w1")


@pytest.mark.parametrize(
    ("store", "label", "caller", "is_kept"),
    [
        ("s3://snapshots", protocol.HANDOVER_LABEL, "w2", False),
        ("s3://snapshots", "other", "w1", True),
        ("", protocol.HANDOVER_LABEL, "w1", False),
        ("", protocol.HANDOVER_LABEL, "w2", True),
    ],
)
def test_a_worker_can_declare_spent_only_a_handovers_snapshot_that_it_can_reach(
    client, namespace, store, label, caller, is_kept
):
    for name in ("w1", "w2"):
        client.register_worker(worker(name, **host_access_fields(store)))
    location = snapshot_location(store, "s", namespace)
    client.create_snapshot(snapshot_id="s", worker_id="w1", location=location, labels={label: "x"})

    client.settle_upload(worker_id=caller, owner_worker_id=caller, location=location, is_spent=True)

    assert bool(list(client.iter_snapshots())) == is_kept
