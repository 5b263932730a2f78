"""Load balancing across replicas, the failure of one, and overload."""

import asyncio
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import rewarm
from rewarm import v1 as pb
from rewarm.errors import ResourceExhausted
from rewarm_server.rpc import shedding
from rewarm_server.workers.liveness import LEASE_SCALING_THRESHOLD, LeasePolicy
from tests.support.builders import refused, runtime, worker, worker_states
from tests.support.load import background_writes
from tests.support.processes import BIN, PLAIN_HTTP, Process, environment, eventually, free_port
from tests.support.sandboxes import LinuxNamespaces


@pytest.fixture
def replicas(start_server, redis):
    def start():
        http = f"127.0.0.1:{free_port()}"
        server = start_server("--lease-ttl", 9, "--http-listen", http, redis_url=redis.url)
        server.metrics = lambda: httpx.get(f"http://{http}/metrics", **PLAIN_HTTP).text
        return server

    started = [start() for _ in range(3)]
    return started, ",".join(each.address for each in started)


def test_calls_are_balanced_and_a_rolling_restart_fails_none(replicas):
    servers, addresses = replicas
    with (
        rewarm.Client(addresses, timeout=15) as client,
        rewarm.BackgroundRegistration(addresses, worker(), sticky=True),
        background_writes(client) as load,
    ):
        load.wait_for(30)
        assert all('code="OK",rpc="Reserve"' in each.metrics() for each in servers)
        for server in servers:
            assert server.stop() == 0
            load.wait_for(10)
            server.start()
        servers[0].send(signal.SIGSTOP)
        load.wait_for(30)
        assert next(client.watch_workers()).synced
        assert [each.kind for each in client.iter_events()] == []


def test_heartbeats_use_one_stream_and_move_when_its_replica_hangs(replicas):
    servers, addresses = replicas
    with rewarm.BackgroundRegistration(addresses, worker(), sticky=True) as registration:

        def receiving_heartbeats(candidates):
            registration.report([])
            return [each for each in candidates if 'rpc="StreamHeartbeats"' in each.metrics()]

        (first,) = eventually(lambda: receiving_heartbeats(servers))
        assert not any('rpc="Heartbeat"' in each.metrics() for each in servers)
        first.send(signal.SIGSTOP)
        (second,) = eventually(
            lambda: receiving_heartbeats([each for each in servers if each is not first])
        )
        assert list(second.client().iter_events()) == []


def test_a_heartbeat_stream_answers_each_heartbeat_and_fails_like_the_unary_call(server, client):
    token = client.issue_token(role=pb.ROLE_WORKER, pool="default")
    worker_client = server.client(token=token.secret)
    worker_client.register_worker(worker())

    def send_heartbeats(*worker_ids):
        return worker_client.stream_heartbeats(
            pb.StreamHeartbeatsRequest(worker_id=each, report_sequence=n)
            for n, each in enumerate(worker_ids, 1)
        )

    assert [each.report_sequence for each in send_heartbeats("w1", "w1")] == [1, 2]
    with refused("NOT_FOUND"):
        list(send_heartbeats("w1", "unknown"))
    with refused("INVALID_ARGUMENT"):
        list(send_heartbeats("not an id"))
    endless = worker_client.stream_heartbeats(
        iter(lambda: pb.StreamHeartbeatsRequest(worker_id="w1"), None)
    )
    next(endless)
    client.revoke_token(token_id=token.token.token_id)
    with refused("UNAUTHENTICATED"):
        list(endless)


def test_leases_grow_with_the_fleet_to_cap_the_heartbeat_rate():
    policy = LeasePolicy(lease=30, purge_after=100)
    assert policy.scaled_to(LEASE_SCALING_THRESHOLD) == policy
    scaled = policy.scaled_to(100_000)
    assert 100_000 / scaled.heartbeat_interval == 2000
    assert scaled.purge_after == 150


async def test_a_flood_is_shed_and_heartbeats_are_not(start_server):
    server = start_server()
    async with (
        server.async_client(timeout=120, retry=False) as client,
        server.async_client(retry=False) as worker_client,
    ):
        await worker_client.register_worker(worker())
        batch = pb.BatchFindRestoreCandidatesRequest(requests=[{"runtime": runtime()}] * 1000)
        flood = asyncio.gather(
            *(client.batch_find_restore_candidates(batch) for _ in range(600)),
            return_exceptions=True,
        )
        while not flood.done():
            await worker_client.heartbeat(worker_id="w1")
        outcomes = Counter(getattr(each, "reason", "OK") for each in flood.result())
        assert set(outcomes) == {"OK", "OVERLOADED"}
        await worker_client.with_options(retry=True).batch_find_restore_candidates(batch)


@pytest.mark.parametrize(("calls", "size"), [(shedding.MAX_CALLS, 0), (1, shedding.MAX_BYTES)])
def test_the_calls_and_bytes_in_progress_are_bounded(calls, size):
    load = shedding.LoadShedder()
    for _ in range(calls):
        load.enter("Reserve", size)
    with pytest.raises(ResourceExhausted):
        load.arrive("Reserve", "")
    load.arrive("Heartbeat", "")
    load.leave(0)
    load.leave(size)
    load.arrive("Reserve", "")


def test_a_store_outage_fails_readiness_probes_but_not_liveness_probes(start_server, redis):
    http, probes = (f"127.0.0.1:{free_port()}" for _ in range(2))
    client = start_server(
        "--http-listen", http, "--health-listen", probes, redis_url=redis.url
    ).client()
    client.register_worker(worker())

    def probe_results():
        results = {}
        with grpc.insecure_channel(probes) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            for name, service in (("grpc liveness", "liveness"), ("grpc readiness", "")):
                results[name] = check(health_pb2.HealthCheckRequest(service=service)).status == 1
        for path in ("healthz", "readyz"):
            results[path] = httpx.get(f"http://{http}/{path}", **PLAIN_HTTP).is_success
        return results

    healthy = {"grpc liveness": True, "grpc readiness": True, "healthz": True, "readyz": True}
    assert probe_results() == healthy
    assert worker_states(client) == {"w1": "READY"}
    assert (
        'rewarm_workers{namespace="default",state="ready"} 1.0'
        in httpx.get(f"http://{http}/metrics", **PLAIN_HTTP).text
    )
    redis.kill()
    eventually(lambda: probe_results() == healthy | {"grpc readiness": False, "readyz": False})


@pytest.fixture
def replicas_behind_one_name(root, start_process, tmp_path):
    """Return two servers behind the name "replicas", and a function to run a script beside them.

    Each server has its own store, so that a test can tell which one answered.
    """
    private = start_process(LinuxNamespaces(tmp_path))
    (tmp_path / "hosts").write_text("127.0.0.2 replicas\n127.0.0.3 replicas\n")
    assert private.run(f"mount --bind {tmp_path}/hosts /etc/hosts").returncode == 0
    servers = []
    for number in (2, 3):
        command = [
            *private.prefix,
            BIN / "rewarm-server",
            "--no-auth",
            "--lease-ttl=9",
            f"--listen=127.0.0.{number}:7411",
        ]
        servers.append(start_process(Process(command, tmp_path / str(number), "server")))
        servers[-1].wait_for_log('"serving"')

    def run(script):
        command = [*private.prefix, sys.executable, "-c", script]
        env = environment(tmp_path, no_proxy="replicas")
        subprocess.run(command, env=env, check=True, timeout=120, cwd=Path(__file__).parents[2])

    return servers, run


def test_a_client_balances_and_fails_over_between_replicas_behind_one_name(
    replicas_behind_one_name,
):
    servers, run = replicas_behind_one_name
    script = f"""
import os, rewarm
client = rewarm.Client("replicas:7411", allow_plaintext=True)
client.apply_pool(pool={{"name": "on-one"}})
seen = set()
while len(seen) < 2:
    seen.add(len(client.list_pools().pools))
os.kill({servers[0].popen.pid}, 9)
assert len(set([len(client.list_pools().pools) for _ in range(99)][50:])) == 1
"""
    run(script)


def test_a_worker_leaves_a_hung_replica_without_waiting_for_pings(replicas_behind_one_name):
    servers, run = replicas_behind_one_name
    script = f"""
import os, signal, rewarm
from tests.support.builders import worker, worker_states
from tests.support.processes import eventually
from rewarm.client import channel
assert channel.KEEPALIVE_OPTIONS
channel.KEEPALIVE_OPTIONS = ()
pids = {[each.popen.pid for each in servers]}
direct = [rewarm.Client(f"127.0.0.{{number}}:7411") for number in (2, 3)]
with rewarm.BackgroundRegistration("replicas:7411", worker(), sticky=True, allow_plaintext=True):
    own = 0 if worker_states(direct[0]) else 1
    os.kill(pids[own], signal.SIGSTOP)
    eventually(lambda: worker_states(direct[1 - own]), 60)
"""
    run(script)
