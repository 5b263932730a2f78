import asyncio
import contextlib
import gc
import time

import psutil
import pytest

import rewarm
from tests.support.builders import refused, runtime, sandbox, status_of, worker, worker_states
from tests.support.processes import eventually, free_port


@pytest.mark.parametrize(("running_at_the_end", "left"), [([], {}), (["box"], {"w1": "UNHEALTHY"})])
def test_a_registration_reports_at_once_and_deregisters_only_if_idle(
    server, client, namespace, running_at_the_end, left
):
    options = {"token": server.admin_token, "namespace": namespace}
    with rewarm.BackgroundRegistration(server.address, worker(), **options) as registration:
        registration.report([sandbox("box", cpu_millis=1000)])
        eventually(lambda: client.get_worker(worker_id="w1").worker.free.cpu_millis == 3000)
        registration.report(map(sandbox, running_at_the_end))
        registration.report_health("disk full")
        eventually(lambda: worker_states(client) == {"w1": "UNHEALTHY"})
    assert worker_states(client) == left


def test_registrations_on_threads_end_without_logging_an_error(server, client, namespace, caplog):
    gc.collect()  # Earlier tests' abandoned tasks are logged when they are collected.
    caplog.clear()
    options = {"token": server.admin_token, "namespace": namespace}
    with contextlib.ExitStack() as stack:
        for name in ("w1", "w2", "w3", "w4"):
            registration = rewarm.BackgroundRegistration(server.address, worker(name), **options)
            stack.enter_context(registration).report_health("disk full")
        eventually(lambda: set(worker_states(client).values()) == {"UNHEALTHY"})
    gc.collect()
    assert [record.getMessage() for record in caplog.records if record.name == "asyncio"] == []


def test_a_registration_raises_a_permanent_refusal(server, namespace):
    request = worker(sandbox_class="microvm")
    options = {"token": server.admin_token, "namespace": namespace}
    with (
        refused("FAILED_PRECONDITION"),
        rewarm.BackgroundRegistration(server.address, request, **options),
    ):
        pass


async def test_a_registration_repairs_a_store_that_was_rolled_back(start_server, redis):
    server = start_server("--lease-ttl", 2, redis_url=redis.url)
    client = server.client()
    client.register_worker(worker(default=runtime(build="old"), instance_id="i"))
    backup = {key: redis.client.dump(key) for key in redis.client.scan_iter()}
    async with server.async_client() as async_client:
        registration = rewarm.Registration(async_client, worker(instance_id="i"))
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


def test_a_restarted_instance_can_report_and_a_new_one_gets_its_own_id(server, client, namespace):
    def running():
        return [item.sandbox_id for item in client.get_worker(worker_id="w1").worker.sandboxes]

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


async def test_a_report_that_raises_keeps_the_previous_report(server, client, namespace):
    async with server.async_client(namespace=namespace) as async_client:
        registration = rewarm.Registration(async_client, worker())
        registration.report([sandbox("box")])
        with pytest.raises(TypeError):
            registration.report(["not a sandbox"])
        running = asyncio.create_task(registration.run())
        await registration.delivered()
        running.cancel()
        await asyncio.wait([running])
    assert client.get_worker(worker_id="w1").worker.sandbox_count == 1


def test_a_background_registration_learns_of_duplicate_sandboxes(start_server):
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


async def test_repeated_reports_leak_no_memory():
    async with rewarm.AsyncClient(f"127.0.0.1:{free_port()}") as unused:
        registration = rewarm.Registration(unused, worker())
        details = [rewarm.v1.Sandbox(sandbox_id="box", state_reason="x" * 100_000)]
        before = psutil.Process().memory_info().rss
        for _ in range(3000):
            registration.report([], details=details)
        assert psutil.Process().memory_info().rss - before < 50 * 2**20


async def test_an_ended_sandbox_is_reported_once_and_survives_an_emptied_store(start_server, redis):
    server = start_server(redis_url=redis.url)
    client = server.client()
    exited = rewarm.v1.Sandbox(
        sandbox_id="box",
        launch_id="0" * 16,
        state=rewarm.v1.SANDBOX_STATE_EXITED,
        end_time={"seconds": int(time.time())},
    )
    async with server.async_client() as async_client:
        registration = rewarm.Registration(async_client, worker())
        running = asyncio.create_task(registration.run())
        await registration.registered.wait()
        registration.report([], ended=[exited])
        await registration.delivered()
        assert status_of(client.get_sandbox, sandbox_id="box") == "OK"
        redis.client.flushall()
        assert status_of(client.get_sandbox, sandbox_id="box") == "NOT_FOUND"
        registration.report([])
        await registration.delivered()
        assert status_of(client.get_sandbox, sandbox_id="box") == "OK"
        running.cancel()
        await asyncio.wait([running])
