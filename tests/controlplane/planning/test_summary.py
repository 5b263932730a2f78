import time

import rewarm
from rewarm import compat
from rewarm import v1 as pb
from tests.support.builders import host_access_fields, refused, runtime, worker

OLD = runtime(build="old")


def test_the_summary_counts_states_and_the_free_capacity_of_ready_workers(client):
    for name, pool in (("a", "big"), ("b", "big"), ("c", "big"), ("d", "sick"), ("e", "sick")):
        capacity = pb.Capacity(cpu_millis=1500, memory_bytes=2**30 + 1, gpu_count=2, gpu_type="t4")
        request = worker(name, pool=pool)
        request.capacity.CopyFrom(capacity)
        request.unhealthy_reason = "disk" * (name == "e")
        client.register_worker(request)
    client.drain_worker(worker_id="d")
    client.reserve(sandbox_id="box", worker_id="a", resources=pb.Resources(cpu_millis=700))
    summary = client.get_fleet_summary()
    free = {"free_cpu_millis": 3800, "free_memory_bytes": 3 * 2**30 + 3, "free_gpu_count": 6}
    unready = {"draining_count": 1, "unhealthy_count": 1}
    assert summary.total == pb.WorkerTally(worker_count=5, ready_count=3, **unready, **free)
    assert list(summary.pools) == [
        pb.WorkerTally(pool="sick", worker_count=2, **unready),
        pb.WorkerTally(pool="big", worker_count=3, ready_count=3, **free),
    ]
    assert summary.pool_count == 2
    assert summary.runtime_count == 1
    assert summary.drain_count == 1


def test_rewarm_workers_on_one_host_count_its_free_capacity_once(client):
    def register(name, machine_id, **fields):
        client.register_worker(worker(name, machine_id=machine_id, **fields))

    def free_cpus():
        summary = client.get_fleet_summary()
        return {it.pool: it.free_cpu_millis / 1000 for it in (summary.total, *summary.pools)}

    for name, pool in (("a", "one"), ("b", "one"), ("c", "two")):
        register(name, "host", pool=pool, **host_access_fields())
    assert free_cpus() == {"": 4, "one": 4, "two": 4}
    client.drain_worker(worker_id="a")
    assert free_cpus() == {"": 4, "one": 4, "two": 4}
    register("c", "other-host", pool="two", **host_access_fields())
    assert free_cpus() == {"": 8, "one": 4, "two": 4}
    # Other workers keep no ledger, so each has its own part of the machine.
    for name in "de":
        register(name, "host", pool="one")
    assert free_cpus() == {"": 16, "one": 12, "two": 4}


def test_runtimes_are_listed_with_their_worker_counts(client):
    client.register_worker(worker("a", restorable=[OLD]))
    client.register_worker(worker("b"))
    listed = {
        entry.runtime_id: (
            compat.runtime_id(entry.runtime),
            entry.worker_count,
            entry.default_worker_count,
        )
        for entry in client.iter_runtimes(page_size=1)
    }
    old, new = compat.runtime_id(OLD), compat.runtime_id(runtime())
    assert listed == {old: (old, 1, 0), new: (new, 2, 2)}


def test_a_query_can_be_limited_to_one_worker(client):
    client.register_worker(worker("fits", OLD))
    client.register_worker(worker("newer"))
    fits, newer, unknown = (
        client.find_restore_candidates(runtime=OLD, worker_id=worker_id, explain=True)
        for worker_id in ("fits", "newer", "unknown")
    )
    assert [candidate.worker_id for candidate in fits.candidates] == ["fits"]
    assert len(fits.rejections) == 0
    assert [(rejection.attribute, rejection.worker_ids) for rejection in newer.rejections] == [
        ("gvisor_asset_hash", ["newer"])
    ]
    assert len(newer.candidates) == 0
    assert unknown == pb.FindRestoreCandidatesResponse()


def test_get_machine_returns_only_a_reported_machine(client):
    client.report_machine(machine_id="m", pool="p", unhealthy_reason="disk")
    assert client.get_machine(machine_id="m").machine.unhealthy_reason == "disk"
    with refused("NOT_FOUND", "MACHINE_NOT_FOUND"):
        client.get_machine(machine_id="other")


def test_get_caller_describes_the_token_and_the_server(server, client):
    issued = client.issue_token(role=pb.ROLE_AGENT, pool="p", subject_id="m", ttl={"seconds": 600})
    before = time.time()
    response = server.client(token=issued.secret).get_caller()
    issued.token.ClearField("create_time")
    assert response.token == issued.token
    assert response.server_version == rewarm.__version__
    assert before - 30 < response.server_time.seconds < time.time() + 30
