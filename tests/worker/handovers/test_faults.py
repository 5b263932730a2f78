"""Suspends and moves while Redis loses its data, and while workers die or shut down."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from rewarm import v1 as pb
from rewarm.errors import NotFound
from tests.support.builders import refused
from tests.support.handovers import get, recall, remember, wait_until_clean
from tests.support.processes import eventually
from tests.support.sandboxes import sandbox_state, tripwire

ASLEEP = "exec sleep 999"
# The target starts the shim of its restore just after it has claimed the snapshot.
AFTER_CLAIM = r"shutil.copyfile .*earlier-log", r"subprocess.Popen .*restore"


@pytest.fixture
def server(start_server, redis):
    return start_server("--lease-ttl", 3, "--purge-after", 3, redis_url=redis.url)


@pytest.fixture
def namespace():
    return "default"


def state_or_none(client, sandbox_id):
    try:
        return sandbox_state(client, sandbox_id)
    except NotFound:
        return None


def dump(redis):
    return {key: redis.client.dump(key) for key in redis.client.scan_iter()}


def load(redis, dumped):
    with redis.client.pipeline() as pipeline:
        pipeline.flushall()
        for key, value in dumped.items():
            if value:
                pipeline.restore(key, 0, value)
        pipeline.execute()


@pytest.mark.parametrize("has_store", [True, False])
@pytest.mark.parametrize("loss", ["emptied", "rolled back"])
def test_a_loss_of_redis_loses_no_suspended_sandbox_and_revives_no_stopped_one(
    new_worker, client, create, server, redis, store_flags, loss, has_store
):
    worker = new_worker("w1", *(store_flags if has_store else ()))
    for name in ("box", "stopped"):
        create(name, ASLEEP)
        remember(client, "old", name)
        client.suspend_sandbox(sandbox_id=name)
    backup = dump(redis) if loss == "rolled back" else {}
    remember(client, "new")
    client.suspend_sandbox(sandbox_id="box")
    client.update_sandbox(sandbox_id="box", metadata={"user": "ann"})
    client.stop_sandbox(sandbox_id="stopped")

    # Neither a replica's memory nor a worker's reports may be needed.
    server.kill()
    worker.kill()
    for record in worker.worker_dir.glob("sandboxes/*/record.json"):
        record.unlink()
    load(redis, backup)
    server.start()
    worker.restart()

    eventually(lambda: list(client.iter_sandboxes(metadata={"user": "ann"})))
    eventually(lambda: state_or_none(client, "stopped") is None)
    assert sandbox_state(client, "box") == "SUSPENDED"
    assert recall(client) == ["old", "new"]


def test_a_timeout_that_a_rollback_brings_back_stops_only_what_was_never_extended(
    new_worker, client, create, server, redis, store_flags
):
    worker = new_worker("w1", *store_flags)
    names = "running", "suspended", "due"
    for name in names:
        create(name, ASLEEP)
    client.suspend_sandbox(sandbox_id="suspended")
    for name in names:
        client.update_sandbox(sandbox_id=name, lifecycle={"timeout": {"seconds": 8}})
    backup, passes_at = dump(redis), get(client, "due").timeout_time.seconds + 1
    for name in ("running", "suspended"):
        client.update_sandbox(sandbox_id=name, lifecycle={"timeout": {"seconds": 3600}})
    server.kill()
    worker.kill()
    load(redis, backup)
    eventually(lambda: redis.client.time()[0] > passes_at)

    server.start()
    eventually(lambda: not list(client.iter_workers()))
    worker.restart()

    eventually(lambda: sandbox_state(client, "due") == "STOPPED")
    eventually(lambda: get(client, "suspended").lifecycle.timeout.seconds == 3600)
    assert sandbox_state(client, "suspended") == "SUSPENDED"
    assert sandbox_state(client, "running") == "RUNNING"


def test_a_resume_takes_the_settings_that_a_rollback_has_lost(
    new_worker, client, create, redis, start_server, store_flags
):
    new_worker("w1", *store_flags)
    create(script=ASLEEP)
    client.suspend_sandbox(sandbox_id="box")
    (records,) = redis.client.scan_iter("*default/fleet*records")
    before = redis.client.hget(records, "sandboxes/box")
    client.update_sandbox(sandbox_id="box", metadata={"user": "ann"})
    # The record alone goes back, and a second replica loads it, so no reindex comes first.
    redis.client.hset(records, "sandboxes/box", before)
    stale = start_server("--lease-ttl", 3, redis_url=redis.url).client()
    assert not get(stale).metadata

    assert stale.resume_sandbox(sandbox_id="box").sandbox.metadata == {"user": "ann"}


def test_a_stop_with_no_worker_up_is_remembered_through_a_loss_of_redis(
    new_worker, client, create, redis, store_flags
):
    worker = new_worker("w1", *store_flags)
    create(script=ASLEEP)
    client.suspend_sandbox(sandbox_id="box")
    worker.stop()

    assert client.stop_sandbox(sandbox_id="box").sandbox.state == pb.SANDBOX_STATE_STOPPED
    redis.client.flushall()
    worker.restart()

    wait_until_clean(client, store_flags[1])
    eventually(lambda: not list(client.iter_sandboxes()))


def test_the_source_runs_on_if_the_target_dies_before_its_claim(
    new_worker, client, create, store_flags
):
    new_worker("w1", *store_flags)
    created = create(script=ASLEEP)
    remember(client, "kept")
    new_worker("w2", *store_flags, env=tripwire(AFTER_CLAIM[0]))

    with refused("UNAVAILABLE", "WORKER_UNREACHABLE"):
        client.with_options(retry=False).move_sandbox(sandbox_id="box")

    assert get(client).launch_id == created.launch_id
    assert recall(client) == ["kept"]


SLOW_DISK = """
import pathlib, time
from rewarm_worker.system import file_ops

def sync(*paths, sync=file_ops.sync, folder=pathlib.Path(__file__).parent):
    if any(path.name == "record.json" for path in paths):
        (folder / "flushing").touch()
        while not (folder / "flushed").exists():
            time.sleep(0.02)
    sync(*paths)

file_ops.sync = sync
"""


def test_a_source_runs_on_if_it_is_thawed_while_it_flushes_its_record(
    new_worker, client, create, redis, store_flags, tmp_path
):
    (disk := tmp_path / "slow-disk").mkdir()
    (disk / "sitecustomize.py").write_text(SLOW_DISK)
    source = new_worker("w1", *store_flags, env={"PYTHONPATH": disk})
    created = create(script=ASLEEP)
    remember(client, "kept")
    create("other", ASLEEP)
    new_worker("w2", *store_flags)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(client.with_options(timeout=60, retry=False).move_sandbox, sandbox_id="box")
        try:
            eventually((disk / "flushing").exists, 60)
            # The server forgets the move, and thaws the launch once any report shows it frozen.
            redis.client.flushall()
            source.wait_for_log('"registered"', times=2)
            client.update_sandbox(sandbox_id="other", metadata={"causes": "a report"})
            eventually(lambda: "handover" not in source.records()[created.launch_id]["sandbox"])
        finally:
            (disk / "flushed").touch()

    assert recall(client) == ["kept"]
    assert get(client).launch_id == created.launch_id


@pytest.mark.parametrize("rescue", ["the target returns", "force"])
def test_the_source_stays_frozen_through_a_crash_while_a_dead_target_has_the_claim(
    new_worker, client, create, redis, store_flags, rescue
):
    source = new_worker("w1", *store_flags)
    created = create(script=ASLEEP)
    remember(client, "kept")
    target = new_worker("w2", *store_flags, env=tripwire(*AFTER_CLAIM))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(client.with_options(timeout=5, retry=False).move_sandbox, sandbox_id="box")
        target.wait_for_tripwire()
    redis.client.flushall()
    source.restart()

    with refused("FAILED_PRECONDITION", "SNAPSHOT_CLAIMED"):
        client.with_options(timeout=3).resume_sandbox(sandbox_id="box")
    assert sandbox_state(client, "box") == "CHECKPOINTING"

    if rescue == "force":
        client.resume_sandbox(sandbox_id="box", force=True)
    else:
        del target.env["TRIPWIRE"]
        target.restart()
    assert recall(client) == ["kept"]
    assert get(client).launch_id == created.launch_id


def test_a_move_goes_on_from_its_snapshot_if_the_frozen_source_is_gone(
    new_worker, client, create, store_flags
):
    source = new_worker("w1", *store_flags)
    create(script=ASLEEP)
    remember(client, "kept")
    target = new_worker("w2", *store_flags, env=tripwire(*AFTER_CLAIM))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(client.with_options(timeout=3, retry=False).move_sandbox, sandbox_id="box")
        target.wait_for_tripwire()
        source.stop(signal.SIGKILL)

    eventually(lambda: sandbox_state(client, "box") == "SUSPENDED")
    del target.env["TRIPWIRE"]
    target.restart()

    assert recall(client) == ["kept"]


def test_a_worker_that_evacuates_at_sigterm_moves_what_fits_and_suspends_the_rest(
    new_worker, client, create, store_flags
):
    leaving = new_worker("w1", *store_flags, "--on-terminate", "evacuate")
    for name in ("a", "b"):
        create(name, ASLEEP)
        remember(client, name, name)
    new_worker("w2", *store_flags, "--max-sandboxes", 1)

    leaving.send(signal.SIGTERM)

    assert leaving.popen.wait(60) == 0
    by_state = {sandbox_state(client, name): name for name in ("a", "b")}
    assert by_state.keys() == {"RUNNING", "SUSPENDED"}
    assert recall(client, by_state["RUNNING"]) == [by_state["RUNNING"]]
    client.stop_sandbox(sandbox_id=by_state["RUNNING"], grace_period={})
    assert recall(client, by_state["SUSPENDED"]) == [by_state["SUSPENDED"]]
