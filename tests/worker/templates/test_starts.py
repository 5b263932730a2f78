"""Templates on real workers: their builds, their starts, and their changes."""

import shutil
import subprocess
from pathlib import Path

import pytest

from rewarm import v1 as pb
from tests.support import templates
from tests.support.builders import refused
from tests.support.handovers import events
from tests.support.processes import eventually
from tests.support.sandboxes import execute, is_all_free, logs
from tests.support.templates import FAILED, READY, wait_for_variant, wait_ready


def start(client, sandbox_id="box", **fields):
    return client.create_sandbox(sandbox_id=sandbox_id, template_id="py", **fields).sandbox


def read_ready(client, sandbox_id="box"):
    return execute(client, sandbox_id, "cat /tmp/ready")[0].split()


def test_one_build_starts_warm_on_every_worker_even_while_the_store_is_away(
    new_worker, client, apply, store_flags, subtests
):
    workers = [new_worker(name, *store_flags) for name in ("w1", "w2")]
    apply(spec={"env": {"FROM": "template", "KEPT": "yes"}})
    (variant,) = wait_ready(client, 2).variants

    with subtests.test("the build leaves nothing running, and only its snapshot"):
        assert not list(client.iter_sandboxes())
        assert all(is_all_free(client, worker.id) for worker in workers)
        assert [it.snapshot_id for it in client.iter_snapshots()] == [variant.snapshot_id]
        assert [event.template_id for event in events(client, "TEMPLATE_BUILT")] == ["py"]

    with subtests.test("a variant cannot be deleted, and is never stranded"):
        with refused("FAILED_PRECONDITION", "SNAPSHOT_IN_USE"):
            client.delete_snapshot(snapshot_id=variant.snapshot_id)
        plan = client.plan_change(remove_pools=["default"])
        assert plan.stranded_count == 0
        assert [(it.workers_before, it.workers_after) for it in plan.templates] == [(2, 0)]
        assert client.get_coverage().templates[0].warm_worker_count == 2

    store = Path(store_flags[1].removeprefix("file://"))
    for name in (".roots", ".pages", variant.snapshot_id):
        shutil.rmtree(next(store.glob(f"*/{name}")))
    for worker in workers:
        sandbox = start(client, worker.id, worker_id=worker.id, spec={"env": {"FROM": "start"}})
        assert sandbox.start == pb.START_KIND_WARM
        assert (sandbox.template_version, sandbox.snapshot_id) == (1, variant.snapshot_id)
    assert read_ready(client, "w1")[0] == "one"
    assert read_ready(client, "w1") == read_ready(client, "w2")
    assert execute(client, "w2", "echo $FROM $KEPT") == ("start yes\n", 0)


def test_changes_disturb_no_sandbox_and_a_failed_one_leaves_the_last_good_version(
    new_worker, client, apply
):
    worker = new_worker()
    apply("one")
    wait_ready(client)
    start(client, "first")

    apply(setup=["echo out; echo err >&2", "exit 7"])
    failed = wait_for_variant(client, FAILED)
    assert "set-up line 2 exited with 7" in failed.error
    assert failed.output == "out\nerr\n"
    assert start(client, "second").template_version == 1

    apply("three")
    (variant,) = wait_ready(client).variants
    start(client, "third")
    assert [read_ready(client, name)[0] for name in ("first", "second", "third")] == [
        *("one", "one", "three")
    ]
    eventually(lambda: [it.snapshot_id for it in client.iter_snapshots()] == [variant.snapshot_id])

    assert client.delete_template(template_id="py").deleted
    eventually(lambda: not list(client.iter_snapshots()))
    eventually(lambda: not list(worker.worker_dir.glob("snapshots/*")))
    client.suspend_sandbox(sandbox_id="first")
    assert read_ready(client, "first")[0] == "one"


@pytest.mark.parametrize(
    ("fields", "error", "output"),
    [
        ({"spec": {"command": ["sh", "-c", "echo bye; exit 3"]}}, "exited with 3", "bye\n"),
        ({"spec": {"command": ["true"]}, "ready_command": []}, "exited with 0", ""),
        ({"spec": {"command": ["missing"]}}, 'cannot start "missing"', None),
        (
            {"ready_command": ["sh", "-c", "echo no; false"], "ready_timeout": {"seconds": 1}},
            "did not pass within ready_timeout (1 s); its last run",
            "",
        ),
        (
            {
                "ready_command": ["sh", "-c", "! grep trial /run/rewarm/sandbox_id"],
                "ready_timeout": {"seconds": 3},
            },
            "its trial restore failed",
            "",
        ),
        ({"setup": ["tail /dev/zero"]}, "give it more memory", None),
    ],
)
def test_a_failed_build_says_why_and_leaves_nothing(
    borrow_worker, client, apply, fields, error, output
):
    borrow_worker()
    try:
        apply(**fields)
        failed = wait_for_variant(client, FAILED)
        with refused("FAILED_PRECONDITION", "NO_COMPATIBLE_WORKER"):
            start(client)
    finally:
        client.delete_template(template_id="py")
    assert error in failed.error
    assert output in (None, failed.output)
    eventually(lambda: not list(client.iter_sandboxes()))
    eventually(lambda: not list(client.iter_snapshots()))


def test_a_cold_start_runs_the_set_up_and_so_does_one_from_its_snapshot(
    new_worker, client, apply, store_flags
):
    new_worker("w1", *store_flags)
    # No variant ever passes its trial.
    only_cold = "echo set up; ! grep -q template /run/rewarm/sandbox_id"
    apply(setup=["echo one > /setup", only_cold])
    with refused("FAILED_PRECONDITION", "NO_COMPATIBLE_WORKER") as caught:
        start(client)
    assert "no ready variant" in str(caught.value)

    sandbox = start(client, allow_cold_start=True)
    assert sandbox.start == pb.START_KIND_COLD
    assert read_ready(client)[0] == "one"
    assert logs(client, "box") == "set up\n"
    assert [event.template_id for event in events(client, "COLD_START")] == ["py"]

    client.checkpoint_sandbox(sandbox_id="box", snapshot_id="snap")
    new_worker("w2", *store_flags, "--platform", "ptrace")
    fields = {"snapshot_id": "snap", "worker_id": "w2", "allow_cold_start": True}
    assert client.create_sandbox(sandbox_id="again", **fields).sandbox.start == pb.START_KIND_COLD
    assert read_ready(client, "again")[0] == "one"


def test_a_later_variant_has_the_files_that_the_folder_had_at_apply(
    new_worker, client, apply, store_flags, rootfs, tmp_path
):
    folder = shutil.copytree(rootfs, tmp_path / "folder", symlinks=True)
    (folder / "word").write_text("applied")
    new_worker("w1", *store_flags)
    apply(spec={"rootfs": str(folder)})
    wait_ready(client)
    (folder / "word").write_text("changed")

    new_worker("w2", *store_flags, "--platform", "ptrace")
    assert [variant.state for variant in wait_ready(client, 2).variants] == [READY, READY]
    start(client, worker_id="w2")
    assert execute(client, "box", "cat /word") == ("applied", 0)
    assert apply(spec={"rootfs": str(folder)}).version == 2


def test_a_later_variant_has_the_image_that_the_tag_named_at_apply(
    new_worker, client, apply, start_registry, image_layout, tmp_path
):
    registry = start_registry()
    spec = {"image": registry.image, "command": [], "no_command": True}
    fields = {"spec": spec, "setup": ["echo $MOTTO $(id -u) > /tmp/ready"]}
    assert apply(**fields).image_digest == ""
    new_worker("w1")
    digest = wait_ready(client).image_digest

    moved = f"{shutil.copytree(image_layout.removesuffix(':v1'), tmp_path / 'moved')}:v1"
    subprocess.run(["umoci", "config", "--image", moved, "--config.env=MOTTO=moved"], check=True)
    registry.push(moved)
    new_worker("w2")
    wait_ready(client, 2)
    start(client, worker_id="w2")
    assert read_ready(client) == ["warm", "1000"]
    assert apply(**fields).image_digest not in ("", digest)

    with refused("FAILED_PRECONDITION", "IMAGE_PULL_FAILED"):
        apply(spec=spec | {"image": f"{registry.image}-typo"})
    assert templates.get(client).version == 2


def test_a_mount_that_no_worker_allows_is_refused_at_apply(borrow_worker, apply):
    borrow_worker()
    with refused("FAILED_PRECONDITION", "PATH_NOT_ALLOWED"):
        apply(spec={"mounts": [{"source": "/etc", "target": "/host", "read_only": True}]})
