"""Reserve, Release and the expiry of reservations."""

from rewarm import compat
from rewarm import v1 as pb
from rewarm_server.fleet import keys
from rewarm_server.scheduling import reservations
from tests.support.builders import count_rejections, refused, runtime, sandbox, status_of, worker
from tests.support.core import InMemoryCore
from tests.support.processes import eventually

ONE_CPU = {"cpu_millis": 1000}
OLD = runtime(build="old")


def free_cpus(client, worker_id="w1"):
    return client.get_worker(worker_id=worker_id).worker.free.cpu_millis / 1000


def test_a_retry_returns_the_same_reservation_however_it_is_spelled(client):
    client.register_worker(worker())
    request = {"sandbox_id": "box", "resources": ONE_CPU}
    first = client.reserve(runtime=runtime("avx"), exclude_worker_ids=["a", "b"], **request)
    assert first.reservation.start == pb.START_KIND_WARM
    assert first.reservation.cold_reason == ""
    respelled = runtime("AVX", architecture="x86_64", name="other")
    assert client.reserve(runtime=respelled, exclude_worker_ids=["b", "a"], **request) == first
    assert free_cpus(client) == 3


def test_a_different_request_for_a_reserved_id_is_refused(client):
    client.register_worker(worker())
    request = {"sandbox_id": "box", "resources": ONE_CPU, "runtime": runtime("avx")}
    client.reserve(exclude_worker_ids=["a", "b"], **request)
    with refused("ALREADY_EXISTS"):
        client.reserve(**request)
    assert free_cpus(client) == 3


def test_a_repeated_release_frees_capacity_once(client):
    client.register_worker(worker())
    for sandbox_id in ("box", "other"):
        client.reserve(sandbox_id=sandbox_id, resources=ONE_CPU)
    assert client.release(sandbox_id="box").released
    assert not client.release(sandbox_id="box").released
    assert free_cpus(client) == 3


def test_a_retry_succeeds_after_its_snapshot_is_deleted(client):
    client.register_worker(worker())
    client.create_snapshot(snapshot_id="s", worker_id="w1")
    first = client.reserve(sandbox_id="box", snapshot_id="s")
    client.delete_snapshot(snapshot_id="s")
    assert client.reserve(sandbox_id="box", snapshot_id="s") == first
    assert (
        status_of(client.reserve, sandbox_id="new", snapshot_id="s", allow_cold_start=True)
        == "NOT_FOUND"
    )


def test_refusals_say_why_and_leave_the_id_free(client):
    client.register_worker(worker())
    with refused("FAILED_PRECONDITION", "NO_COMPATIBLE_WORKER") as error:
        client.reserve(sandbox_id="box", runtime=OLD)
    assert count_rejections(error.value.rejections) == {"ATTRIBUTE": 1}
    assert 'the snapshot has "old"' in error.value.message
    with refused("RESOURCE_EXHAUSTED", "NO_ROOM") as error:
        client.reserve(sandbox_id="box", runtime=runtime(), resources={"cpu_millis": 4001})
    assert count_rejections(error.value.rejections) == {"NO_ROOM": 1}
    assert client.reserve(sandbox_id="box", runtime=runtime()).reservation.worker_id == "w1"


def test_a_refusal_with_very_long_details_still_arrives(client):
    for number in range(14):
        fields = (
            {"unhealthy_reason": f"{number}" + "é" * 1000}
            if number % 2
            else {"default": runtime(build=f"{number}" + "é" * 200)}
        )
        client.register_worker(worker(f"{number:0253}", **fields))
    with refused("FAILED_PRECONDITION", "NO_COMPATIBLE_WORKER") as error:
        client.reserve(sandbox_id="box", runtime=runtime())
    assert error.value.rejections


def test_a_chosen_worker_gets_the_same_checks(client):
    client.register_worker(worker("fits"))
    client.register_worker(worker("old", OLD))
    client.register_worker(worker("tiny", capacity={"cpu_millis": 1}))
    client.register_worker(worker("drained"))
    client.drain_worker(worker_id="drained")
    expected = {
        "old": "FAILED_PRECONDITION",
        "drained": "FAILED_PRECONDITION",
        "tiny": "RESOURCE_EXHAUSTED",
        "unknown": "NOT_FOUND",
        "fits": "OK",
    }
    request = {"sandbox_id": "box", "runtime": runtime(), "resources": ONE_CPU}
    assert {
        each: status_of(client.reserve, worker_id=each, **request) for each in expected
    } == expected


def test_virtual_gpus_take_no_physical_ones(client):
    client.register_worker(worker(capacity={"gpu_count": 1, "gpu_virtualized": True}))
    client.reserve(sandbox_id="virtual", resources={"gpu_count": 4, "gpu_virtualized": True})
    physical = [
        status_of(client.reserve, sandbox_id=sandbox_id, resources={"gpu_count": 1})
        for sandbox_id in "ab"
    ]
    assert physical == ["OK", "RESOURCE_EXHAUSTED"]


def test_a_sandbox_counts_once_and_is_freed_when_it_ends(client):
    client.register_worker(worker())
    client.reserve(sandbox_id="box", resources=ONE_CPU)
    client.heartbeat(worker_id="w1", report_sequence=1, sandboxes=[sandbox("own", **ONE_CPU)])
    assert free_cpus(client) == 2
    client.heartbeat(
        worker_id="w1",
        report_sequence=2,
        sandboxes=[sandbox(sandbox_id, **ONE_CPU) for sandbox_id in ("own", "box")],
    )
    assert free_cpus(client) == 2
    with refused("ALREADY_EXISTS", "SANDBOX_RUNNING"):
        client.reserve(sandbox_id="own")
    client.heartbeat(worker_id="w1", report_sequence=3)
    assert free_cpus(client) == 4
    assert not client.release(sandbox_id="box").released


def test_only_an_unreported_reservation_expires(client):
    client.register_worker(worker())
    client.reserve(sandbox_id="runs", resources=ONE_CPU)
    client.heartbeat(worker_id="w1", report_sequence=1, sandboxes=[sandbox("runs")])
    for sandbox_id in ("runs", "never"):
        client.reserve(sandbox_id=sandbox_id, resources=ONE_CPU, ttl={"nanos": 1000})
    eventually(lambda: free_cpus(client) == 3)
    assert client.release(sandbox_id="runs").released


def test_a_cold_start_needs_allow_cold_start_and_a_default_runtime_of_the_same_class(client):
    client.register_worker(
        worker("microvm", runtime(sandbox_class="microvm"), [runtime(build="x")])
    )
    request = {"sandbox_id": "box", "runtime": OLD}
    assert status_of(client.reserve, allow_cold_start=True, **request) == "FAILED_PRECONDITION"
    client.register_worker(worker("gvisor"))
    assert status_of(client.reserve, **request) == "FAILED_PRECONDITION"
    assert status_of(client.reserve, sandbox_class="microvm", **request) == "INVALID_ARGUMENT"
    cold = client.reserve(allow_cold_start=True, **request).reservation
    assert cold.worker_id == "gvisor"
    assert cold.start == pb.START_KIND_COLD
    assert cold.runtime_id == compat.runtime_id(runtime())
    assert "gvisor_asset_hash" in cold.cold_reason
    assert (
        client.reserve(sandbox_id="plain", sandbox_class="microvm").reservation.worker_id
        == "microvm"
    )
    warm = client.reserve(sandbox_id="warm", runtime=runtime(), allow_cold_start=True).reservation
    assert warm.start == pb.START_KIND_WARM


def test_a_reservation_conflicts_with_a_change_of_its_machines_health():
    core = InMemoryCore()
    core.register(worker(machine_id="m"))
    spec = reservations.ReserveSpec(pb.ReserveRequest(sandbox_id="box"), None)
    edit, _ = reservations.reserve(core.fleet, spec, core.now, 0.0)
    assert edit.to_transaction({keys.MACHINES + "m": 7}).expect[keys.MACHINES + "m"] == 7
