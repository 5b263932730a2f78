import asyncio
import math
import signal
import subprocess
import threading
import time
from pathlib import Path

import grpc
import psutil
import pytest

import rewarm
from rewarm.client import clients, replicas
from rewarm.errors import SetupError
from tests.support.builders import outcome, refused, runtime, sandbox, states, worker
from tests.support.processes import BIN, Server, eventually, free_port


async def test_the_async_client(server, namespace):
    async with server.async_client(namespace=namespace) as client:
        for worker_id in "abc":
            await client.register_worker(worker(worker_id))
        assert [each.worker_id async for each in client.iter_workers(page_size=2)] == list("abc")
        async for message in client.watch_workers():
            assert len(message.changes) == 3
            break
        with refused("NOT_FOUND", "WORKER_NOT_FOUND"):
            await client.get_worker(worker_id="unknown")


def test_a_call_is_retried_until_the_server_is_there(running, tmp_path):
    server = Server(tmp_path)
    assert outcome(server.client(retry=False).list_workers) == "UNAVAILABLE"
    assert outcome(server.client(timeout=3).list_workers) == "UNAVAILABLE"
    starting = threading.Thread(target=running, args=[server])
    starting.start()
    assert outcome(server.client(timeout=60).list_workers) == "OK"
    starting.join()


def test_a_call_to_a_frozen_server_meets_its_deadline(start_server):
    server = start_server()
    client = server.client()
    client.list_workers()
    server.send(signal.SIGSTOP)
    assert outcome(client.with_options(timeout=0.3).list_workers) == "DEADLINE_EXCEEDED"


def test_no_plaintext_off_loopback_without_saying_so():
    with pytest.raises(SetupError, match="--allow-plaintext"):
        rewarm.Client("control-plane.invalid:7411")


def test_the_methods_are_typed(tmp_path):
    (use := tmp_path / "use.py").write_text(
        "import rewarm\n"
        "async def use(blocking: rewarm.Client, awaited: rewarm.AsyncClient) -> int:\n"
        "    blocking.get_worker(worker='a')\n"
        "    reveal_type(next(blocking.iter_workers(pool='p')))\n"
        "    return (await awaited.get_worker(worker_id='a')).worker.revision\n"
    )
    # With the project's own settings, and so with the cache that `make lint` has left.
    project = Path(__file__).parents[2]
    done = subprocess.run([BIN / "mypy", use], cwd=project, capture_output=True, text=True)
    lines = [line for line in done.stdout.splitlines() if "use.py:" in line]
    assert {line.split(":")[1] for line in lines if ": error:" in line} == {"3"}, done
    assert any('Revealed type is "rewarm.v1.worker_pb2.Worker"' in line for line in lines)


@pytest.mark.parametrize(("running_at_the_end", "left"), [([], {}), (["box"], {"w1": "UNHEALTHY"})])
def test_a_registration_reports_at_once_and_leaves_only_if_it_runs_nothing(
    server, client, namespace, running_at_the_end, left
):
    options = {"token": server.admin_token, "namespace": namespace}
    with rewarm.BackgroundRegistration(server.address, worker(), **options) as registration:
        registration.report([sandbox("box", cpu_millis=1000)])
        eventually(lambda: client.get_worker(worker_id="w1").worker.free.cpu_millis == 3000)
        registration.report(map(sandbox, running_at_the_end))
        registration.report_health("disk full")
        eventually(lambda: states(client) == {"w1": "UNHEALTHY"})
    assert states(client) == left


def test_a_registration_raises_what_will_not_pass(server, namespace):
    request = worker(sandbox_class="microvm")
    options = {"token": server.admin_token, "namespace": namespace}
    with (
        refused("FAILED_PRECONDITION"),
        rewarm.BackgroundRegistration(server.address, request, **options),
    ):
        pass


async def test_a_registration_repairs_a_store_that_came_back_older(start_server, redis):
    server = start_server("--lease-ttl", 2, redis_url=redis.url)
    client = server.client()
    client.register_worker(worker(default=runtime(build="old"), instance_id="i"))
    backup = {key: redis.client.dump(key) for key in redis.client.scan_iter()}
    async with server.async_client() as own:
        registration = rewarm.Registration(own, worker(instance_id="i"))
        running = asyncio.create_task(registration.run())
        await registration.registered.wait()
        with redis.client.pipeline() as rollback:
            rollback.flushall()
            for key, dump in backup.items():
                rollback.restore(key, 0, dump)
            rollback.execute()
        assert client.get_worker(worker_id="w1").worker.default_runtime == runtime(build="old")
        await asyncio.to_thread(
            eventually,
            lambda: client.get_worker(worker_id="w1").worker.default_runtime == runtime(),
        )
        running.cancel()
        await asyncio.wait([running])


def test_a_restarted_process_is_heard_and_its_twin_is_told_apart(server, client, namespace):
    def running():
        return [each.sandbox_id for each in client.get_worker(worker_id="w1").worker.sandboxes]

    options = {"token": server.admin_token, "namespace": namespace}
    client.register_worker(worker(instance_id="i", sandboxes=[sandbox("old")], report_sequence=20))
    with rewarm.BackgroundRegistration(
        server.address, worker(instance_id="i"), **options
    ) as restarted:
        restarted.report_health("x" * 5000)
        restarted.report([sandbox("new")])
        eventually(lambda: running() == ["new"])
    with rewarm.BackgroundRegistration(server.address, worker(), **options):
        assert client.get_worker(worker_id="w1").worker.instance_id not in ("", "i")


async def test_a_report_that_raises_leaves_the_last_one_standing(server, client, namespace):
    async with server.async_client(namespace=namespace) as own:
        registration = rewarm.Registration(own, worker())
        registration.report([sandbox("box")])
        with pytest.raises(TypeError):
            registration.report(["not a sandbox"])
        running = asyncio.create_task(registration.run())
        await registration.delivered()
        running.cancel()
        await asyncio.wait([running])
    assert client.get_worker(worker_id="w1").worker.sandbox_count == 1


async def test_streams_take_turns_over_the_replicas(start_server):
    servers = [start_server() for _ in range(2)]
    servers[0].client().register_worker(worker())
    async with rewarm.AsyncClient(",".join(each.address for each in servers)) as client:
        firsts = [await anext(aiter(client.watch_workers())) for _ in range(2)]
    assert sorted(len(each.changes) for each in firsts) == [0, 1]


def test_a_sticky_client_does_not_go_back_to_a_replica_that_has_failed(monkeypatch):
    monkeypatch.setattr(replicas, "_REST_SECONDS", -1)
    addresses = ",".join(f"127.0.0.1:{free_port()}" for _ in range(2))
    chosen = replicas.Replicas(addresses, {"sticky": True}, grpc)
    first = chosen.next()
    assert chosen.next() is first
    first.failed_at = time.monotonic()
    assert chosen.next() is not first


def test_a_slow_call_fails_over_however_long_it_has_run(server, namespace, monkeypatch):
    monkeypatch.setattr(clients, "DEFAULT_TIMEOUT", 0)
    addresses = f"{server.address},127.0.0.1:{free_port()}"
    with rewarm.Client(addresses, token=server.admin_token, namespace=namespace) as client:
        assert [outcome(client.reindex_snapshots) for _ in range(2)] == ["OK", "OK"]


def test_a_worker_without_asyncio_hears_of_duplicates(start_server):
    server = start_server("--lease-ttl", 3)
    with rewarm.BackgroundRegistration(server.address, worker("first")) as first:
        first.report([sandbox("box")], free=rewarm.v1.Resources(cpu_millis=100))
        client = server.client()
        eventually(lambda: client.get_worker(worker_id="first").worker.free.cpu_millis == 100)
        with rewarm.BackgroundRegistration(server.address, worker("second")) as second:
            with pytest.raises(TypeError):
                second.report(["not a sandbox"])
            second.report([sandbox("box")])
            assert eventually(lambda: list(second.duplicate_sandbox_ids)) == ["box"]
        assert list(first.duplicate_sandbox_ids) == []
        assert first.times_registered > 0


@pytest.mark.parametrize("option", ["timeout", "stream_timeout"])
def test_a_stream_ends_at_its_timeout(server, client, namespace, option):
    for impatient in (
        client.with_options(**{option: 0.5}),
        server.client(namespace=namespace, **{option: 0.5}),
    ):
        assert outcome(list, impatient.watch_workers()) == "DEADLINE_EXCEEDED"


async def test_an_async_stream_ends_at_its_timeout(server, namespace):
    async with server.async_client(namespace=namespace) as client:
        with refused("DEADLINE_EXCEEDED"):
            async for _ in client.with_options(timeout=0.5).watch_workers():
                pass


@pytest.mark.parametrize("options", [{}, {"timeout": 0.5, "stream_timeout": math.inf}])
def test_a_stream_without_a_timeout_outlasts_one_with(client, monkeypatch, options):
    client.register_worker(worker("first"))
    with monkeypatch.context() as patch:
        patch.setattr(clients, "DEFAULT_TIMEOUT", 0.5)
        next(watch := client.with_options(**options).watch_workers())
    assert outcome(list, client.with_options(timeout=1).watch_workers()) == "DEADLINE_EXCEEDED"
    client.register_worker(worker("second"))
    assert next(watch).changes[0].worker.worker_id == "second"


def test_a_call_that_times_out_leaves_the_streams_on_its_connection_alone(start_server):
    server = start_server()
    client = server.client()
    next(watch := client.watch_workers())
    server.send(signal.SIGSTOP)
    assert outcome(client.with_options(timeout=0.3).list_workers) == "DEADLINE_EXCEEDED"
    server.send(signal.SIGCONT)
    client.register_worker(worker())
    assert next(watch).changes
    watch.close()
    own = psutil.Process().net_connections
    eventually(lambda: sum(bool(it.raddr) and it.raddr.port == server.port for it in own()) == 1)


async def test_reports_do_not_add_up_in_memory():
    async with rewarm.AsyncClient(f"127.0.0.1:{free_port()}") as unused:
        registration = rewarm.Registration(unused, worker())
        details = [rewarm.v1.Sandbox(sandbox_id="box", state_reason="x" * 100_000)]
        before = psutil.Process().memory_info().rss
        for _ in range(3000):
            registration.report([], details=details)
        assert psutil.Process().memory_info().rss - before < 50 * 2**20


async def test_an_ended_sandbox_is_given_once_and_outlasts_an_emptied_store(start_server, redis):
    server = start_server(redis_url=redis.url)
    client = server.client()
    exited = rewarm.v1.Sandbox(
        sandbox_id="box",
        launch_id="0" * 16,
        state=rewarm.v1.SANDBOX_STATE_EXITED,
        end_time={"seconds": int(time.time())},
    )
    async with server.async_client() as own:
        registration = rewarm.Registration(own, worker())
        running = asyncio.create_task(registration.run())
        await registration.registered.wait()
        registration.report([], ended=[exited])
        await registration.delivered()
        assert outcome(client.get_sandbox, sandbox_id="box") == "OK"
        redis.client.flushall()
        assert outcome(client.get_sandbox, sandbox_id="box") == "NOT_FOUND"
        registration.report([])
        await registration.delivered()
        assert outcome(client.get_sandbox, sandbox_id="box") == "OK"
        running.cancel()
        await asyncio.wait([running])
