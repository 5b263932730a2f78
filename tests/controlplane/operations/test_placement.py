"""Concurrent placements, within one replica and across several."""

import asyncio
import contextlib
from collections import Counter
from itertools import chain

import pytest

from rewarm import RewarmError
from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm_server.access.caller import ROOT
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.operations import launch, placement, reports
from rewarm_server.operations.context import Namespace
from rewarm_server.scheduling.reservations import ReserveSpec
from rewarm_server.store.mirror import Mirror
from rewarm_server.store.sqlite import SqliteStore
from rewarm_server.workers import registration
from tests.conftest import require_program
from tests.support.builders import host_access_fields, sandbox, status_of, worker
from tests.support.core import POLICY
from tests.support.processes import Redis, Server, eventually

ONE_CPU = {"cpu_millis": 1000}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Return a running Redis, and three replicas that are not started yet."""
    require_program("redis-server")
    folder = tmp_path_factory.mktemp("replicas")
    redis = Redis(folder)
    servers = [Server(folder / name, "--lease-ttl", 3600, redis_url=redis.url) for name in "abc"]
    with contextlib.ExitStack() as stack:
        for each in (redis, *servers):
            stack.callback(lambda each=each: each.popen and each.stop())
        yield redis.start(), servers


@pytest.fixture
def redis(cluster):
    cluster[0].client.flushall()
    return cluster[0]


@pytest.fixture
def replicas(cluster, redis):
    for server in cluster[1]:
        if not server.popen or server.popen.poll() is not None:
            server.start()
        # Listing reads the latest state, so no replica remembers the previous test's.
        assert not server.client().list_workers().workers
    return cluster[1]


async def race(replicas, sandbox_ids, **options):
    """Reserve the ids concurrently across the replicas, and return each one's worker or error."""
    clients = [replica.async_client(timeout=60, **options) for replica in replicas]

    async def reserve(number, sandbox_id):
        try:
            call = clients[number % len(clients)].reserve
            response = await call(sandbox_id=sandbox_id, resources=ONE_CPU, ttl={"seconds": 3600})
        except RewarmError as error:
            return error.code.name
        return response.reservation.worker_id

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


async def test_batches_on_every_replica_fill_every_slot_and_no_more(replicas):
    client = replicas[0].client()
    for number in range(5):
        client.register_worker(worker(f"w{number}", capacity={"cpu_millis": 60_000}))

    async def reserve(number):
        ids = ["shared", *(f"box{number}-{index}" for index in range(60))]
        requests = [
            {"sandbox_id": it, "resources": ONE_CPU, "ttl": {"seconds": 3600}} for it in ids
        ]
        async with replicas[number % 3].async_client(timeout=60) as caller:
            return (await caller.batch_reserve(requests=requests)).results

    singles = race(replicas, [f"single{number}" for number in range(30)])
    placed_singly, *batches = await asyncio.gather(singles, *map(reserve, range(6)))
    answers = {(it.reservation.sandbox_id, it.reservation.worker_id) for it in chain(*batches)}
    placed = Counter([*placed_singly, *(worker_id for _, worker_id in answers if worker_id)])
    del placed["RESOURCE_EXHAUSTED"]
    assert placed == {f"w{number}": 60 for number in range(5)}
    assert {it.error.reason for it in chain(*batches)} == {"", "NO_ROOM"}
    assert [it.sandbox_count for it in client.iter_workers()] == [60] * 5


async def test_concurrent_retries_get_one_worker(replicas):
    client = replicas[0].client()
    for number in range(10):
        client.register_worker(worker(f"w{number}"))
    (winner,) = set(await race(replicas, ["box"] * 30))
    in_use = [member.worker_id for member in client.iter_workers() if member.sandbox_count]
    assert in_use == [winner]


async def test_a_server_killed_during_reserves_leaks_no_capacity(replicas, redis):
    victim, *others = replicas
    client, ids = others[0].client(), [f"box{number}" for number in range(600)]
    for number in range(3):
        client.register_worker(worker(f"w{number}", capacity={"cpu_millis": 200_000}))
    racing = asyncio.create_task(race([victim], ids, retry=False))
    await asyncio.to_thread(
        eventually, lambda: redis.client.hlen("rewarm:{default/fleet}:records") > 30
    )
    victim.kill()
    before = await racing
    assert "UNAVAILABLE" in before
    after = await race(others, ids)
    assert Counter(after) == {"w0": 200, "w1": 200, "w2": 200}
    pairs = zip(before, after, strict=True)
    assert [(old, new) for old, new in pairs if old not in (new, "UNAVAILABLE")] == []


def test_a_lagging_replica_does_not_place_a_sandbox_that_runs_elsewhere(replicas):
    one, other = (replica.client() for replica in replicas[:2])
    for worker_id in ("runs-it", "idle"):
        other.register_worker(worker(worker_id))
    for number in range(1, 11):
        one.heartbeat(
            worker_id="runs-it", report_sequence=number, sandboxes=[sandbox(f"box{number}")]
        )
        assert (
            status_of(other.reserve, sandbox_id=f"box{number}", worker_id="idle")
            == "ALREADY_EXISTS"
        )


class AcceptingWorker:
    """Accepts every launch, so that only the control plane limits what is placed."""

    async def call(self, request, _response_type):
        return calls.LaunchResponse(sandbox=request.sandbox)


@pytest.fixture
async def namespaces(tmp_path):
    """Return one namespace as each of two replicas has it."""
    store = SqliteStore(tmp_path / "store.sqlite3")
    mirrors = [Mirror(store, keys.partition("n"), Fleet, stale_after=3600) for _ in range(2)]
    opened = [Namespace("n", store, mirror, POLICY, thunder=None) for mirror in mirrors]
    for namespace in opened:
        namespace.worker_clients.connect = lambda _: contextlib.nullcontext(AcceptingWorker())
    yield opened
    for namespace in opened:
        await namespace.close()
    await store.close()


async def launch_one(namespace, sandbox_id):
    spec = {"image": "busybox", "resources": ONE_CPU}
    await launch.launch_sandbox(
        namespace, pb.CreateSandboxRequest(sandbox_id=sandbox_id, spec=spec)
    )


async def reserve_one(namespace, sandbox_id):
    request = pb.ReserveRequest(sandbox_id=sandbox_id, resources=ONE_CPU)
    await placement.reserve(namespace, ReserveSpec(request, None))


@pytest.mark.parametrize("free_cpus", [1, 5])
async def test_concurrent_launches_and_reserves_never_overbook_a_worker(namespaces, free_cpus):
    capacity = {"cpu_millis": 64_000, "memory_bytes": 2**40}
    running = [sandbox("running", cpu_millis=(64 - free_cpus) * 1000)]
    request = worker(capacity=capacity, sandboxes=running, **host_access_fields())
    await reports.register_worker(namespaces[0], request, ROOT)
    # Both replicas see the free capacity before either takes any.
    await namespaces[1].mirror.latest()

    async def attempt(place, namespace, sandbox_id):
        try:
            await place(namespace, sandbox_id)
        except RewarmError as error:
            return error.reason
        return "OK"

    attempts = [
        attempt(place, namespace, f"{place.__name__}-{replica}-{number}")
        for number in range(5)
        for place in (launch_one, reserve_one)
        for replica, namespace in enumerate(namespaces)
    ]
    results = Counter(await asyncio.gather(*attempts))
    assert results == {"OK": free_cpus, "NO_ROOM": len(attempts) - free_cpus}
    fleet = await namespaces[0].mirror.latest()
    assert fleet.capacity.sandbox_count(fleet.worker("w1")) == 1 + free_cpus


async def test_a_repeated_launch_on_a_lagging_replica_leaves_a_deleted_worker(namespaces):
    lagging, other = namespaces
    await reports.register_worker(lagging, worker("w1", **host_access_fields()), ROOT)
    await launch_one(lagging, "box")
    await reports.register_worker(lagging, worker("w2", **host_access_fields()), ROOT)
    deletion = pb.DeleteWorkerRequest(worker_id="w1")
    await other.mirror.transact(lambda fleet: registration.deregister(fleet, deletion, ROOT))
    await launch_one(lagging, "box")
    assert lagging.mirror.view.sandboxes.get("box").sandbox.worker_id == "w2"
