"""Which launch of a sandbox survives when workers freeze and return, or Redis is lost."""

import contextlib
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from rewarm import RewarmError
from rewarm import v1 as pb
from tests.support.builders import refused, worker_states
from tests.support.processes import eventually
from tests.support.sandboxes import (
    SMALL_RESOURCES,
    execute,
    is_all_free,
    sandbox_state,
    wait_for_count,
    wait_until_ended,
)
from tests.support.snapshots import checkpoint, restore


@pytest.fixture
def purging_server(start_server, redis):
    """A server that purges a silent worker within seconds."""
    return start_server("--lease-ttl", 3, "--purge-after", 3, redis_url=redis.url, auth=True)


@contextlib.contextmanager
def lost(worker, client):
    """Freeze the worker until the block ends. Its sandboxes keep running, and are LOST."""
    worker.send(signal.SIGSTOP)
    try:
        eventually(lambda: worker.id not in worker_states(client))
        yield
    finally:
        worker.send(signal.SIGCONT)


def wait_for_superseded(client):
    (event,) = eventually(lambda: list(client.iter_events(kind=pb.EVENT_KIND_SANDBOX_SUPERSEDED)))
    return event


def wait_until_empty(worker):
    return eventually(lambda: worker.leftovers() == ([], []))


def test_the_later_launch_stays_and_the_earlier_is_saved(
    purging_server, new_worker, create, namespace, store_flags
):
    client = purging_server.client(namespace=namespace)
    a, _ = (new_worker(worker_id, *store_flags, on=purging_server) for worker_id in "ab")
    stale = create(via=client, worker_id="a")
    checkpoint(client, leave_running=True)
    execute(client, "box", "echo a >/tmp/work")
    with lost(a, client):
        assert sandbox_state(client, "box") == "LOST"
        fresh = restore(client)
        execute(client, "box", "echo b >/tmp/work")
    event = wait_for_superseded(client)
    assert wait_until_empty(a)
    assert client.get_sandbox(sandbox_id="box").sandbox.uid == fresh.uid != stale.uid
    assert execute(client, "box", "cat /tmp/work") == ("b\n", 0)
    restore(client, event.snapshot_id, "rescued")
    assert execute(client, "rescued", "cat /tmp/work") == ("a\n", 0)


def test_the_earlier_launch_stays_if_the_later_failed(
    purging_server, new_worker, create, namespace
):
    client = purging_server.client(namespace=namespace)
    a, _ = (new_worker(worker_id, on=purging_server) for worker_id in "ab")
    only = create(via=client, worker_id="a")
    with lost(a, client), refused("FAILED_PRECONDITION", "START_FAILED"):
        create(via=client, command=["no-such-program"])
    eventually(lambda: sandbox_state(client, "box") == "RUNNING")
    assert client.get_sandbox(sandbox_id="box").sandbox.uid == only.uid
    assert execute(client, "box", "echo alive") == ("alive\n", 0)


def test_the_later_launch_wins_after_redis_is_lost(
    purging_server, redis, new_worker, create, namespace
):
    client = purging_server.client(namespace=namespace)
    first = new_worker("first", "--sandbox-class", "container", on=purging_server)
    second = new_worker("second", "--pool", "another", on=purging_server)
    create(via=client, sandbox_class="container")
    first.kill()
    redis.client.flushall()
    eventually(lambda: "second" in worker_states(client))
    later = create(via=client)
    second.kill()
    redis.client.flushall()
    first.restart()
    second.restart()
    assert "could not be saved: the class container takes no" in wait_for_superseded(client).detail
    eventually(lambda: is_all_free(client, "first"))
    assert client.get_sandbox(sandbox_id="box").sandbox.uid == later.uid


def test_a_stop_of_a_lost_sandbox_is_remembered(purging_server, new_worker, create, namespace):
    client, worker = purging_server.client(namespace=namespace), new_worker(on=purging_server)
    create(via=client)
    with lost(worker, client):
        assert "is stopped when" in client.stop_sandbox(sandbox_id="box").sandbox.state_reason
    assert wait_until_ended(client, "box").state == pb.SANDBOX_STATE_STOPPED
    assert wait_until_empty(worker)


def test_a_stop_is_remembered_while_its_worker_restarts(client, borrow_worker, create):
    worker = borrow_worker()
    create()
    worker.kill()
    with refused("UNAVAILABLE", "WORKER_UNREACHABLE") as caught:
        client.with_options(retry=False).stop_sandbox(sandbox_id="box")
    assert "The stop is recorded" in str(caught.value)
    assert sandbox_state(client, "box") == "STOPPING"
    worker.restart()
    assert wait_until_ended(client, "box").state == pb.SANDBOX_STATE_STOPPED


def test_a_stop_counts_before_an_emptied_redis_is_rebuilt(
    purging_server, redis, new_worker, create, namespace
):
    client, worker = purging_server.client(namespace=namespace), new_worker(on=purging_server)
    create(via=client)
    worker.kill()
    redis.client.flushall()
    assert not client.stop_sandbox(sandbox_id="box").HasField("sandbox")
    assert list(client.iter_sandboxes(include_ended=True)) == []
    worker.restart()
    assert wait_until_ended(client, "box").state == pb.SANDBOX_STATE_STOPPED


def test_a_launch_continues_after_its_caller_times_out(client, borrow_worker, create):
    borrow_worker()
    client.list_workers()
    for millis in range(2, 21, 2):
        impatient = client.with_options(timeout=millis / 1000, retry=False)
        with contextlib.suppress(RewarmError):
            create(
                f"hasty{millis}",
                "sleep 600",
                via=impatient,
                resources=SMALL_RESOURCES | {"cpu_millis": 150},
            )
    create("patient", "sleep 600", resources=SMALL_RESOURCES | {"cpu_millis": 150})
    eventually(
        lambda: {sandbox.state for sandbox in client.iter_sandboxes()} == {pb.SANDBOX_STATE_RUNNING}
    )
    assert len(list(client.iter_sandboxes())) > 1


def test_a_stop_between_two_attempts_ends_the_launch(
    client, new_worker, borrow_worker, create, store_flags
):
    """The holder is tried first, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        holder, other = new_worker("w1", *store_flags), borrow_worker()
        create(worker_id="w1")
        checkpoint(client)
        holder.command += ["--advertise", f"127.0.0.1:{silent.getsockname()[1]}"]
        holder.restart()
        once = client.with_options(retry=False)
        restoring = ThreadPoolExecutor().submit(restore, once)
        eventually(lambda: sandbox_state(client, "box") == "STARTING")
        with contextlib.suppress(RewarmError):
            once.stop_sandbox(sandbox_id="box")
        assert "stopped before it started" in str(restoring.exception(30))
        assert is_all_free(client, other.id)


def test_an_id_can_be_reserved_and_used_again_and_again(client, borrow_worker, create):
    borrow_worker()
    uids = set()
    for _ in range(3):
        client.reserve(sandbox_id="zz", sandbox_class="gvisor", resources=SMALL_RESOURCES)
        uids.add(create("zz").uid)
        wait_for_count(client, "zz")
        client.stop_sandbox(sandbox_id="zz", grace_period={})
    assert len(uids) == 3


def test_an_id_is_free_as_soon_as_its_sandbox_shows_as_ended(client, borrow_worker, create):
    borrow_worker()
    for code in range(5):
        create("job", f"sleep 0.1; exit {code}")
        while not (job := client.get_sandbox(sandbox_id="job").sandbox).HasField("end_time"):
            pass
        assert job.exit_code == code


def test_a_report_of_changes_never_hides_a_rollback(
    start_server, redis, new_worker, create, namespace
):
    server = start_server("--lease-ttl", 3600, redis_url=redis.url)
    client = server.client(namespace=namespace)
    new_worker(on=server)
    create("early", via=client)
    copy = {key: redis.client.dump(key) for key in redis.client.scan_iter()}
    create("unknown", via=client)
    with redis.client.pipeline() as rollback:
        rollback.flushall()
        for key, value in copy.items():
            rollback.restore(key, 0, value)
        rollback.execute()
    client.stop_sandbox(sandbox_id="early", grace_period={})
    eventually(lambda: [sandbox.sandbox_id for sandbox in client.iter_sandboxes()] == ["unknown"])
