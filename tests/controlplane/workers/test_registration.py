"""Registering, listing and deleting workers, and their reports."""

import pytest

from rewarm import compat
from rewarm import v1 as pb
from tests.support.builders import candidate_ids, refused, runtime, sandbox, worker, worker_states

OLD, OLDER, MICROVM = runtime(build="old"), runtime(build="older"), runtime(sandbox_class="microvm")


def test_a_worker_is_stored_normalised(client):
    messy = runtime("SSE avx", architecture="x86_64", name="runsc 2")
    response = client.register_worker(
        worker(default=messy, restorable=[OLD, OLDER, OLD], address="h:1")
    )
    stored = client.get_worker(worker_id="w1").worker
    assert stored == response.worker
    assert stored.default_runtime == runtime("avx,sse", name="runsc 2")
    assert list(stored.restorable_runtime_ids) == sorted(map(compat.runtime_id, (OLD, OLDER)))
    assert stored.pool == "default"
    assert stored.address == "h:1"
    assert stored.state == pb.WORKER_STATE_READY


def test_the_heartbeat_interval_is_a_third_of_the_lease(client):
    response = client.register_worker(worker())
    assert response.lease_ttl.seconds == 3600
    assert response.heartbeat_interval.seconds == 1200


def test_the_same_registration_in_any_order_writes_nothing(client, server, namespace):
    def log():
        entries = server.redis.client.xrange(f"rewarm:{{{namespace}/fleet}}:log")
        return [entry for entry in entries if b"w1" in entry[1][b"commit"]]

    renamed = runtime(build="old", name="again")
    first = client.register_worker(
        worker(restorable=[OLD, renamed, OLDER], report_sequence=1)
    ).worker
    written = log()
    again = worker(restorable=[OLDER, renamed, OLD], report_sequence=1)
    again.default_runtime.compat_version.attributes.reverse()
    assert client.register_worker(again).worker == first
    client.heartbeat(worker_id="w1", report_sequence=1)
    assert first.revision > 0
    assert client.get_worker(worker_id="w1").worker.revision == first.revision
    assert written
    assert log() == written


@pytest.mark.parametrize(
    "change",
    [
        {"default": runtime(build="newer")},
        {"restorable": [OLDER]},
        {"restorable": []},
        {"capacity": {"cpu_millis": 1}},
        {"labels": {"a": "b"}},
        {"pool": "other"},
    ],
    ids=str,
)
def test_any_changed_field_gives_a_new_revision(client, change):
    before = client.register_worker(worker(restorable=[OLD])).worker
    assert (
        client.register_worker(worker(**{"restorable": [OLD]} | change)).worker.revision
        > before.revision
    )


@pytest.mark.parametrize(
    "attempt",
    [
        worker(default=MICROVM),
        worker(restorable=[OLD, MICROVM]),
        worker(default=MICROVM, sandbox_class="microvm"),
    ],
    ids=["default", "restorable", "class"],
)
def test_a_workers_class_is_fixed_until_it_is_deleted(client, attempt):
    client.register_worker(worker(sandbox_class="gvisor"))
    before = client.register_worker(worker()).worker
    assert before.sandbox_class == "gvisor"
    with refused("FAILED_PRECONDITION", "SANDBOX_CLASS_MISMATCH"):
        client.register_worker(attempt)
    assert client.get_worker(worker_id="w1").worker == before
    client.delete_worker(worker_id="w1")
    assert client.register_worker(attempt).worker.revision > before.revision


def test_a_first_registration_must_agree_with_its_own_class(client):
    with refused("FAILED_PRECONDITION") as error:
        client.register_worker(worker(sandbox_class="gvisor", restorable=[OLD, MICROVM]))
    assert "restorable_runtimes[1] is microvm" in error.value.message
    assert worker_states(client) == {}


def test_a_worker_without_a_class_may_mix_classes(client):
    client.register_worker(worker(restorable=[MICROVM]))
    assert candidate_ids(client) == ["w1"]
    assert candidate_ids(client, MICROVM) == ["w1"]


@pytest.mark.parametrize("rpc", ["get_worker", "heartbeat", "drain_worker"])
def test_an_unknown_worker_is_not_found(client, rpc):
    with refused("NOT_FOUND", "WORKER_NOT_FOUND"):
        getattr(client, rpc)(worker_id="nobody")


def test_deleting_an_unknown_worker_is_not_an_error(client):
    assert not client.delete_worker(worker_id="nobody").deleted


def test_paging_continues_after_the_last_listed_worker_is_deleted(client):
    worker_ids = [f"w{number}" for number in range(7)]
    for worker_id in worker_ids:
        client.register_worker(worker(worker_id))
    first = client.list_workers(page_size=3)
    client.delete_worker(worker_id="w2")
    rest = client.list_workers(page_token=first.next_page_token)
    assert [listed.worker_id for listed in (*first.workers, *rest.workers)] == worker_ids
    assert not rest.next_page_token


def test_a_list_can_be_limited_to_a_pool(client):
    for number in range(7):
        client.register_worker(worker(f"w{number}", pool=f"p{number % 2}"))
    members = client.iter_workers(pool="p1", page_size=1)
    assert [member.worker_id for member in members] == ["w1", "w3", "w5"]


def test_a_list_has_runtime_ids_instead_of_full_runtimes(client):
    client.register_worker(worker(restorable=[OLD]))
    (listed,) = client.list_workers().workers
    assert listed.default_runtime_id == compat.runtime_id(runtime())
    assert not listed.default_runtime.HasField("compat_version")


def test_a_page_of_large_workers_fits_a_default_client(client):
    labels = {f"key{number}": "x" * 1024 for number in range(256)}
    for number in range(20):
        client.register_worker(worker(f"w{number}", labels=labels))
    assert client.list_workers().ByteSize() < 4 * 2**20
    assert len(list(client.iter_workers())) == 20


def test_the_last_new_instance_owns_the_id(client):
    for instance in ("a", "b", "c"):
        owner = client.register_worker(worker(instance_id=instance)).worker
    for earlier in ("a", "b"):
        with refused("FAILED_PRECONDITION", "INSTANCE_SUPERSEDED"):
            client.heartbeat(worker_id="w1", instance_id=earlier)
        with refused("FAILED_PRECONDITION", "INSTANCE_SUPERSEDED"):
            client.register_worker(worker(instance_id=earlier))
        assert not client.delete_worker(worker_id="w1", instance_id=earlier).deleted
    assert client.get_worker(worker_id="w1").worker == owner
    assert client.delete_worker(worker_id="w1", instance_id="c").deleted


def test_reports_apply_in_sequence_and_a_heartbeat_without_one_changes_nothing(client):
    def running():
        return [entry.sandbox_id for entry in client.get_worker(worker_id="w1").worker.sandboxes]

    client.register_worker(worker(instance_id="a"))
    client.heartbeat(worker_id="w1", sandboxes=[sandbox("new")], report_sequence=5)
    client.heartbeat(worker_id="w1", sandboxes=[sandbox("late")], report_sequence=4)
    client.heartbeat(worker_id="w1")
    assert running() == ["new"]
    # A restarted process is the same instance, and counts from 1 again.
    client.register_worker(worker(instance_id="a"))
    assert running() == ["new"]
    client.heartbeat(worker_id="w1", report_sequence=1)
    assert running() == []


@pytest.mark.parametrize("listed", [[], [sandbox("adopted")]], ids=["no list", "no number"])
def test_every_registration_resets_the_report_sequence(client, listed):
    client.register_worker(worker(sandboxes=[sandbox("old")], report_sequence=20))
    client.register_worker(worker(sandboxes=listed))
    response = client.heartbeat(worker_id="w1", sandboxes=[sandbox("new")], report_sequence=1)
    (running,) = client.get_worker(worker_id="w1").worker.sandboxes
    assert response.report_sequence == 1
    assert running.sandbox_id == "new"
