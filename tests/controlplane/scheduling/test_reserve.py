import asyncio
import contextlib
from collections import Counter

import pytest

from rewarm import RewarmError, compat
from rewarm import v1 as pb
from tests.conftest import program
from tests.support.builders import outcome, reasons, refused, runtime, sandbox, worker
from tests.support.processes import Redis, Server, eventually

ONE_CPU = {"cpu_millis": 1000}
OLD = runtime(build="old")


def free_cpus(client, worker_id="w1"):
    return client.get_worker(worker_id=worker_id).worker.free.cpu_millis / 1000


def test_a_retry_is_the_same_reservation_and_another_request_is_refused(client):
    client.register_worker(worker())
    asked = {"sandbox_id": "box", "resources": ONE_CPU}
    first = client.reserve(runtime=runtime("avx"), exclude_worker_ids=["a", "b"], **asked)
    assert first.reservation.start == pb.START_KIND_WARM
    assert first.reservation.cold_reason == ""
    respelled = runtime("AVX", architecture="x86_64", name="other")
    assert client.reserve(runtime=respelled, exclude_worker_ids=["b", "a"], **asked) == first
    with refused("ALREADY_EXISTS"):
        client.reserve(runtime=runtime("avx"), **asked)
    assert free_cpus(client) == 3
    client.reserve(sandbox_id="other", resources=ONE_CPU)
    assert [client.release(sandbox_id="box").released for _ in range(2)] == [True, False]
    assert free_cpus(client) == 3


def test_a_retry_outlives_its_snapshot(client):
    client.register_worker(worker())
    client.create_snapshot(snapshot_id="s", worker_id="w1")
    first = client.reserve(sandbox_id="box", snapshot_id="s")
    client.delete_snapshot(snapshot_id="s")
    assert client.reserve(sandbox_id="box", snapshot_id="s") == first
    assert (
        outcome(client.reserve, sandbox_id="new", snapshot_id="s", allow_cold_start=True)
        == "NOT_FOUND"
    )


def test_refusals_say_why_and_leave_the_id_free(client):
    client.register_worker(worker())
    with refused("FAILED_PRECONDITION", "NO_COMPATIBLE_WORKER") as error:
        client.reserve(sandbox_id="box", runtime=OLD)
    assert reasons(error.value.rejections) == {"ATTRIBUTE": 1}
    assert 'the snapshot has "old"' in error.value.message
    with refused("RESOURCE_EXHAUSTED", "NO_ROOM") as error:
        client.reserve(sandbox_id="box", runtime=runtime(), resources={"cpu_millis": 4001})
    assert reasons(error.value.rejections) == {"NO_ROOM": 1}
    assert client.reserve(sandbox_id="box", runtime=runtime()).reservation.worker_id == "w1"


def test_a_refusal_with_very_long_details_still_arrives(client):
    for number in range(14):
        unwell = (
            {"unhealthy_reason": f"{number}" + "é" * 1000}
            if number % 2
            else {"default": runtime(build=f"{number}" + "é" * 200)}
        )
        client.register_worker(worker(f"{number:0253}", **unwell))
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
    asked = {"sandbox_id": "box", "runtime": runtime(), "resources": ONE_CPU}
    assert {each: outcome(client.reserve, worker_id=each, **asked) for each in expected} == expected


def test_virtual_gpus_take_no_physical_ones(client):
    client.register_worker(worker(capacity={"gpu_count": 1, "gpu_virtualized": True}))
    client.reserve(sandbox_id="virtual", resources={"gpu_count": 4, "gpu_virtualized": True})
    physical = [
        outcome(client.reserve, sandbox_id=each, resources={"gpu_count": 1}) for each in "ab"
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
        sandboxes=[sandbox(each, **ONE_CPU) for each in ("own", "box")],
    )
    assert free_cpus(client) == 2
    with refused("ALREADY_EXISTS", "SANDBOX_RUNNING"):
        client.reserve(sandbox_id="own")
    client.heartbeat(worker_id="w1", report_sequence=3)
    assert free_cpus(client) == 4
    assert not client.release(sandbox_id="box").released


def test_only_an_unreported_reservation_lapses(client):
    client.register_worker(worker())
    client.reserve(sandbox_id="runs", resources=ONE_CPU)
    client.heartbeat(worker_id="w1", report_sequence=1, sandboxes=[sandbox("runs")])
    for sandbox_id in ("runs", "never"):
        client.reserve(sandbox_id=sandbox_id, resources=ONE_CPU, ttl={"nanos": 1000})
    eventually(lambda: free_cpus(client) == 3)
    assert client.release(sandbox_id="runs").released


def test_a_cold_start_only_when_asked_and_on_a_default_of_the_same_class(client):
    client.register_worker(
        worker("microvm", runtime(sandbox_class="microvm"), [runtime(build="x")])
    )
    asked = {"sandbox_id": "box", "runtime": OLD}
    assert outcome(client.reserve, allow_cold_start=True, **asked) == "FAILED_PRECONDITION"
    client.register_worker(worker("gvisor"))
    assert outcome(client.reserve, **asked) == "FAILED_PRECONDITION"
    assert outcome(client.reserve, sandbox_class="microvm", **asked) == "INVALID_ARGUMENT"
    cold = client.reserve(allow_cold_start=True, **asked).reservation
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


def test_a_worker_whose_restores_keep_failing_ranks_last_until_one_succeeds(client):
    def first():
        return client.find_restore_candidates(snapshot_id="s").candidates[0].worker_id

    def restore(sandbox_id, result):
        client.reserve(sandbox_id=sandbox_id, snapshot_id="s", worker_id="holder")
        for _ in range(2):
            client.report_restore(sandbox_id=sandbox_id, outcome=result, detail="exit 128")

    client.register_worker(worker("holder"))
    client.register_worker(worker("other"))
    client.create_snapshot(snapshot_id="s", worker_id="holder")
    ranks = []
    for sandbox_id in "abc":
        restore(sandbox_id, pb.RESTORE_OUTCOME_FAILED)
        ranks.append(first())
    assert ranks == ["holder", "holder", "other"]
    assert [event.detail for event in client.iter_events()] == ["exit 128"] * 3
    restore("d", pb.RESTORE_OUTCOME_SUCCEEDED)
    assert first() == "holder"


@pytest.fixture(scope="module")
def standing(tmp_path_factory):
    """A Redis and three replicas, not yet started."""
    program("redis-server")
    folder = tmp_path_factory.mktemp("replicas")
    redis = Redis(folder)
    servers = [Server(folder / name, "--lease-ttl", 3600, redis_url=redis.url) for name in "abc"]
    with contextlib.ExitStack() as stack:
        for each in (redis, *servers):
            stack.callback(lambda each=each: each.popen and each.stop())
        yield redis.start(), servers


@pytest.fixture
def redis(standing):
    standing[0].client.flushall()
    return standing[0]


@pytest.fixture
def replicas(standing, redis):
    for server in standing[1]:
        if not server.popen or server.popen.poll() is not None:
            server.start()
        # A list reads the latest state, so none remembers the last test's.
        assert not server.client().list_workers().workers
    return standing[1]


async def race(replicas, sandbox_ids, **options):
    """Each id's worker or error, with the calls dealt out over the replicas."""
    clients = [each.async_client(timeout=60, **options) for each in replicas]

    async def reserve(number, sandbox_id):
        try:
            call = clients[number % len(clients)].reserve
            held = await call(sandbox_id=sandbox_id, resources=ONE_CPU, ttl={"seconds": 3600})
        except RewarmError as error:
            return error.code.name
        return held.reservation.worker_id

    results = await asyncio.gather(*(reserve(*each) for each in enumerate(sandbox_ids)))
    await asyncio.gather(*(client.close() for client in clients))
    return results


@pytest.mark.parametrize(("workers", "slots", "callers"), [(5, 8, 200), (1, 90, 90)])
async def test_replicas_fill_every_slot_and_no_more(replicas, workers, slots, callers):
    client = replicas[0].client()
    for number in range(workers):
        client.register_worker(worker(f"w{number}", capacity={"cpu_millis": slots * 1000}))
    results = Counter(await race(replicas, [f"box{number}" for number in range(callers)]))
    assert results.pop("RESOURCE_EXHAUSTED", 0) == callers - workers * slots
    assert results == {f"w{number}": slots for number in range(workers)}


async def test_concurrent_retries_get_one_worker(replicas):
    client = replicas[0].client()
    for number in range(10):
        client.register_worker(worker(f"w{number}"))
    (winner,) = set(await race(replicas, ["box"] * 30))
    assert [each.worker_id for each in client.iter_workers() if each.sandbox_count] == [winner]


async def test_a_server_killed_in_the_midst_of_reserves_leaks_no_room(replicas, redis):
    doomed, *others = replicas
    client, ids = others[0].client(), [f"box{number}" for number in range(600)]
    for number in range(3):
        client.register_worker(worker(f"w{number}", capacity={"cpu_millis": 200_000}))
    racing = asyncio.create_task(race([doomed], ids, retry=False))
    await asyncio.to_thread(
        eventually, lambda: redis.client.hlen("rewarm:{default/fleet}:records") > 30
    )
    doomed.kill()
    before = await racing
    assert "UNAVAILABLE" in before
    after = await race(others, ids)
    assert Counter(after) == {"w0": 200, "w1": 200, "w2": 200}
    assert all(
        first in (second, "UNAVAILABLE") for first, second in zip(before, after, strict=True)
    )


def test_a_failure_counts_once_even_after_the_worker_has_dropped_the_sandbox(client):
    client.register_worker(worker())
    client.reserve(sandbox_id="box", runtime=runtime())
    client.heartbeat(worker_id="w1", report_sequence=1, sandboxes=[sandbox("box")])
    client.heartbeat(worker_id="w1", report_sequence=2)
    failed = {"sandbox_id": "box", "outcome": pb.RESTORE_OUTCOME_FAILED}
    assert outcome(client.report_restore, **failed) == "NOT_FOUND"
    for _ in range(2):
        client.report_restore(worker_id="w1", **failed)
    assert [event.kind for event in client.iter_events()] == [pb.EVENT_KIND_RESTORE_FAILED]


def test_a_replica_that_is_behind_places_no_sandbox_that_runs_elsewhere(replicas):
    one, other = (each.client() for each in replicas[:2])
    for worker_id in ("runs-it", "idle"):
        other.register_worker(worker(worker_id))
    for number in range(1, 11):
        one.heartbeat(
            worker_id="runs-it", report_sequence=number, sandboxes=[sandbox(f"box{number}")]
        )
        assert (
            outcome(other.reserve, sandbox_id=f"box{number}", worker_id="idle") == "ALREADY_EXISTS"
        )
