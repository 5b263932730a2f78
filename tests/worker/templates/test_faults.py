"""Templates while servers and workers die, Redis loses its data, and files are damaged."""

from pathlib import Path

import pytest

from rewarm import v1 as pb
from tests.support import templates
from tests.support.builders import refused
from tests.support.handovers import events
from tests.support.processes import eventually
from tests.support.sandboxes import execute
from tests.support.snapshots import layer_dir
from tests.support.templates import BUILDING, wait_for_variant, wait_ready


@pytest.fixture
def server(start_server, redis):
    return start_server("--lease-ttl", 3, "--purge-after", 3, redis_url=redis.url)


@pytest.fixture
def namespace():
    return "default"


@pytest.fixture
def begin_build(client, apply, tmp_path):
    """Apply a template whose set-up waits. Return its variant, and the file that lets it go on."""

    def begin():
        (gate := tmp_path / "gate").mkdir()
        mount = {"source": str(gate), "target": "/gate", "shared": True}
        wait = "echo run >> /gate/runs; until [ -e /gate/open ]; do sleep 0.1; done"
        apply(setup=[wait, "echo one > /setup"], spec={"mounts": [mount]})
        eventually((gate / "runs").exists, 60)
        return wait_for_variant(client, BUILDING), gate

    return begin


def check_starts_warm(client, word="one"):
    sandbox = client.create_sandbox(sandbox_id="box", template_id="py").sandbox
    assert sandbox.start == pb.START_KIND_WARM
    assert execute(client, "box", "cat /setup") == (f"{word}\n", 0)


def test_the_next_leader_joins_a_build_where_it_is(new_worker, client, server, begin_build):
    new_worker()
    variant, gate = begin_build()
    server.kill()
    server.start()
    (gate / "open").touch()
    assert wait_ready(client).variants[0].snapshot_id == variant.snapshot_id
    assert (gate / "runs").read_text() == "run\n"
    check_starts_warm(client)


@pytest.mark.parametrize("returns", [True, False])
def test_a_build_whose_worker_dies_is_done_again(
    new_worker, client, store_flags, begin_build, returns
):
    first = new_worker("w1", *store_flags)
    variant, gate = begin_build()
    first.kill()
    first.restart() if returns else new_worker("w2", *store_flags)
    (gate / "open").touch()
    (built,) = wait_ready(client).variants
    assert built.snapshot_id != variant.snapshot_id
    assert not events(client, "TEMPLATE_FAILED")
    eventually(lambda: not list(client.iter_sandboxes()))
    check_starts_warm(client)


def test_a_deletion_stops_a_build(new_worker, client, begin_build):
    new_worker()
    begin_build()
    client.delete_template(template_id="py")
    eventually(lambda: not list(client.iter_sandboxes()))


@pytest.mark.parametrize("has_store", [True, False])
def test_a_loss_of_redis_loses_no_template_and_revives_no_deleted_one(
    new_worker, client, apply, server, redis, store_flags, has_store
):
    worker = new_worker("w1", *(store_flags if has_store else ()))
    apply(template_id="deleted")
    apply()
    (variant,) = wait_ready(client).variants
    client.delete_template(template_id="deleted")
    shared = Path(store_flags[1].removeprefix("file://"))
    saved = shared if has_store else worker.worker_dir / "store"
    eventually(lambda: len(list(saved.glob("*/.templates/py/*"))) == 1)

    # No replica's memory may be needed.
    server.kill()
    redis.client.flushall()
    server.start()

    eventually(lambda: [it.template_id for it in client.iter_templates()] == ["py"], 60)
    assert wait_ready(client).variants[0].snapshot_id == variant.snapshot_id
    check_starts_warm(client)


def test_a_replica_that_outlives_redis_keeps_a_template_that_no_worker_has_saved(
    client, apply, redis
):
    apply()
    redis.client.flushall()
    assert templates.get(client).setup == ["echo one > /setup"]


def test_a_variant_whose_files_are_damaged_is_built_again(new_worker, client, apply, store_flags):
    new_worker("w1", *store_flags)
    apply()
    (damaged,) = wait_ready(client).variants
    (layer_dir(client.get_snapshot(snapshot_id=damaged.snapshot_id).snapshot) / "0").unlink()

    new_worker("w2", *store_flags)
    eventually(lambda: events(client, "TEMPLATE_FAILED"))
    assert (
        client.create_sandbox(sandbox_id="kept", template_id="py").sandbox.start
        == pb.START_KIND_WARM
    )
    wait_ready(client, 2)
    sandbox = client.create_sandbox(sandbox_id="box", template_id="py", worker_id="w2").sandbox
    assert sandbox.snapshot_id != damaged.snapshot_id


def test_a_start_that_finds_the_only_copy_damaged_has_it_built_again(new_worker, client, apply):
    worker = new_worker()
    apply()
    (damaged,) = wait_ready(client).variants
    next(worker.worker_dir.glob("snapshots/*/checkpoint.img")).write_bytes(b"damaged")
    with refused("FAILED_PRECONDITION", "SNAPSHOT_DAMAGED"):
        check_starts_warm(client)
    wait_ready(client)
    check_starts_warm(client)
    eventually(lambda: damaged.snapshot_id not in str(templates.get(client)))


def test_a_start_can_be_retried_after_its_template_is_deleted(new_worker, client, apply):
    new_worker()
    apply(spec={"env": {"FROM": "template"}})
    wait_ready(client)
    request = {"sandbox_id": "box", "template_id": "py", "request_id": "first"}
    started = client.create_sandbox(**request).sandbox
    client.delete_template(template_id="py")
    assert client.create_sandbox(**request).sandbox.launch_id == started.launch_id
