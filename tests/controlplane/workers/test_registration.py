import pytest

from rewarm import compat
from rewarm import v1 as pb
from tests.support.builders import candidates, refused, runtime, sandbox, states, worker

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
    assert response.heartbeat_interval.seconds * 3 == response.lease_ttl.seconds == 3600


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
    assert client.get_worker(worker_id="w1").worker.revision == first.revision > 0
    assert log() == written != []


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
def test_any_one_change_writes(client, change):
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
def test_a_class_once_set_is_binding(client, attempt):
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
    assert states(client) == {}


def test_a_worker_without_a_class_takes_any_mix(client):
    client.register_worker(worker(restorable=[MICROVM]))
    assert candidates(client) == candidates(client, MICROVM) == ["w1"]


def test_unknown_ids(client):
    for call in (client.get_worker, client.heartbeat, client.drain_worker):
        with refused("NOT_FOUND", "WORKER_NOT_FOUND"):
            call(worker_id="nobody")
    assert not client.delete_worker(worker_id="nobody").deleted


def test_lists_are_paged_and_carry_runtime_ids(client):
    for number in range(7):
        client.register_worker(worker(f"w{number}", restorable=[OLD], pool=f"p{number % 2}"))
    first = client.list_workers(page_size=3)
    client.delete_worker(worker_id="w2")
    rest = client.list_workers(page_token=first.next_page_token)
    assert [each.worker_id for each in (*first.workers, *rest.workers)] == [
        f"w{n}" for n in range(7)
    ]
    assert not rest.next_page_token
    assert [each.worker_id for each in client.iter_workers(pool="p1", page_size=1)] == [
        "w1",
        "w3",
        "w5",
    ]
    listed = first.workers[0]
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


def test_reports_are_taken_in_order_and_silence_is_no_report(client):
    def running():
        return [each.sandbox_id for each in client.get_worker(worker_id="w1").worker.sandboxes]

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


def test_only_resume_lifts_a_drain(client):
    client.register_worker(worker(sandboxes=[sandbox("stays")]))
    client.drain_worker(worker_id="w1", reason="disk")
    drained = client.get_worker(worker_id="w1").worker
    assert drained.state_reason == "drained: disk"
    assert drained.sandbox_count == 1
    client.heartbeat(worker_id="w1", unhealthy_reason="hot")
    client.heartbeat(worker_id="w1")
    client.delete_worker(worker_id="w1")
    assert [each.reason for each in client.iter_drains()] == ["disk"]
    client.register_worker(worker(instance_id="rebooted", pool="other"))
    assert states(client) == {"w1": "DRAINING"}
    assert candidates(client) == []
    assert client.resume_worker(worker_id="w1").resumed
    assert candidates(client) == ["w1"]


def test_a_pools_drain_covers_later_workers_and_is_lifted_on_its_own(client):
    client.register_worker(worker("a", pool="p"))
    assert client.drain_worker(pool="p").worker_count == 1
    client.register_worker(worker("b", pool="p"))
    client.register_worker(worker("c", pool="q"))
    client.drain_worker(worker_id="a")
    assert not client.resume_worker(worker_id="b").resumed
    assert candidates(client) == ["c"]
    client.resume_worker(pool="p")
    assert candidates(client) == ["b", "c"]


@pytest.mark.parametrize("listed", [[], [sandbox("adopted")]], ids=["no list", "no number"])
def test_every_registration_starts_the_count_of_reports_anew(client, listed):
    client.register_worker(worker(sandboxes=[sandbox("old")], report_sequence=20))
    client.register_worker(worker(sandboxes=listed))
    answer = client.heartbeat(worker_id="w1", sandboxes=[sandbox("new")], report_sequence=1)
    (running,) = client.get_worker(worker_id="w1").worker.sandboxes
    assert answer.report_sequence == 1
    assert running.sandbox_id == "new"
