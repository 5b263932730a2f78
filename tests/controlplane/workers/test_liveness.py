"""Worker leases, tested with real processes."""

import signal
import time

import pytest

from rewarm import v1 as pb
from tests.support.builders import candidate_ids, worker, worker_states
from tests.support.processes import BIN, Process, eventually


def lost_events(client):
    return [event.worker_id for event in client.iter_events(kind=pb.EVENT_KIND_WORKER_LOST)]


def test_a_killed_worker_is_lost_and_then_purged(start_server, start_worker, redis):
    server = start_server("--lease-ttl", 2, "--purge-after", 2, redis_url=redis.url)
    client = server.client()
    process = start_worker(server, "--label", "mark=xyzzy", worker_id="doomed")
    process.wait_for_log('"registered"')
    default_runtime = client.get_worker(worker_id="doomed").worker.default_runtime
    client.reserve(sandbox_id="xyzzy", runtime=default_runtime)
    assert b"xyzzy" in redis.contents(":log")
    process.kill()
    eventually(lambda: worker_states(client) == {"doomed": "LOST"})
    assert candidate_ids(client, default_runtime) == []
    eventually(lambda: worker_states(client) == {})
    # The log is trimmed within two minutes, and the history keeps one event.
    left = redis.contents(":log")
    assert left.count(b"xyzzy") == 0
    assert left.count(b"doomed") == 1
    assert lost_events(client) == ["doomed"]


def test_a_frozen_worker_comes_back(start_server, start_worker):
    server = start_server("--lease-ttl", 2)
    client, process = server.client(), start_worker(server)
    process.wait_for_log('"registered"')
    process.send(signal.SIGSTOP)
    eventually(lambda: worker_states(client) == {"w1": "LOST"})
    process.send(signal.SIGCONT)
    eventually(lambda: worker_states(client) == {"w1": "READY"})


def test_clones_do_not_flap_and_the_survivor_takes_over(start_server, start_worker):
    server = start_server("--lease-ttl", 3)
    client, first = server.client(), start_worker(server)
    first.wait_for_log('"registered"')
    original = client.get_worker(worker_id="w1").worker.instance_id
    clone = start_worker(server)
    first.wait_for_log("INSTANCE_SUPERSEDED")
    owner = client.get_worker(worker_id="w1").worker
    assert first.stop() == 0
    first.start().wait_for_log("INSTANCE_SUPERSEDED", times=2)
    assert client.get_worker(worker_id="w1").worker == owner
    clone.kill()
    eventually(lambda: client.get_worker(worker_id="w1").worker.instance_id == original)


@pytest.mark.parametrize("outage_of", ["server", "redis"])
def test_500_workers_outlast_an_outage_longer_than_the_lease(
    start_server, redis, start_process, tmp_path, outage_of
):
    server = start_server("--lease-ttl", 12, redis_url=redis.url)
    client = server.client()
    command = [BIN / "rewarm", "simulate", "fleet", "--workers", 500, "--server", server.address]
    start_process(Process(command, tmp_path, "fleet")).wait_for_log("500 simulated workers")
    # A busy disk can hold the fleet up for longer than a lease, while it prints that line.
    eventually(lambda: set(worker_states(client).values()) == {"READY"})
    client.reserve(sandbox_id="box", ttl={"seconds": 3600})
    lost_before = lost_events(client)
    before = {member.worker_id: member.revision for member in client.iter_workers(page_size=1000)}
    client.register_worker(worker("dead"))
    leases = redis.client.zrange("rewarm:{default/fleet}:leases", 0, -1, withscores=True)
    last_deadline = max(deadline for key, deadline in leases if key.startswith(b"workers/")) / 1e6
    process = server if outage_of == "server" else redis
    process.kill()
    eventually(lambda: time.time() > last_deadline + 1)
    process.start()
    # Once the dead worker is LOST, the other workers' grace period is over too.
    eventually(lambda: "dead" in lost_events(client), timeout=60)
    after = {member.worker_id: member.revision for member in client.iter_workers(page_size=1000)}
    assert lost_events(client) == ["dead", *lost_before]
    assert after == before | {"dead": after["dead"]}
    assert client.release(sandbox_id="box").released


def test_a_pause_of_purging_is_logged_recorded_and_shown(start_server, run):
    server = start_server("--lease-ttl", 1, "--purge-after", 2)
    client = server.client()
    for number in range(6):
        client.register_worker(worker(f"w{number}"))
    server.wait_for_log("purging paused")
    assert set(worker_states(client).values()) == {"LOST"}
    assert next(client.iter_events(kind=pb.EVENT_KIND_PURGE_PAUSED)).detail.startswith(
        "6 of 6 workers"
    )
    assert "Purging is paused" in run("rewarm", "worker", "list", "--server", server.address).stderr


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda each: each.name)
def test_background_work_moves_when_the_leader_dies_or_hangs(
    start_server, start_worker, redis, fault
):
    def leader_pid():
        record = redis.client.hget("rewarm:{default/fleet}:records", "leader")
        return record and int(record.split(b"/")[1])

    leader = start_server("--lease-ttl", 3, redis_url=redis.url)
    leader.wait_for_log("elected leader")
    other = start_server("--lease-ttl", 3, redis_url=redis.url)
    client = other.client()
    start_worker(other, worker_id="alive").wait_for_log('"registered"')
    client.register_worker(worker("dead"))
    leader.send(fault)
    eventually(lambda: leader_pid() == other.popen.pid)
    eventually(lambda: worker_states(client) == {"alive": "READY", "dead": "LOST"})
    if fault == signal.SIGSTOP:
        leader.send(signal.SIGCONT)
        client.register_worker(worker("later"))
        eventually(lambda: worker_states(leader.client()).get("later") == "LOST")
        assert leader_pid() == other.popen.pid
        assert lost_events(client) == ["later", "dead"]
