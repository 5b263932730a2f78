"""A mount has one writer on a host, and is the folder that was checked."""

import subprocess

import pytest

from rewarm_worker.drivers.gvisor import overlay
from tests.support.builders import refused
from tests.support.snapshots import checkpoint, restore


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data/inner").mkdir(parents=True)
    (tmp_path / "data/app.db").touch()
    (tmp_path / "data-beside").mkdir()
    (tmp_path / "link").symlink_to("data")
    return tmp_path / "data"


def mounting(source, **more):
    return {"script": "sleep 600", "mounts": [{"source": str(source), "target": "/m", **more}]}


def test_a_second_writer_is_refused_under_any_name(client, borrow, create, data):
    borrow()
    create("first", **mounting(data))
    for source in (
        data,
        f"{data}/",
        data / "inner",
        data / "app.db",
        data.parent,
        data.parent / "link",
    ):
        with refused("FAILED_PRECONDITION", "MOUNT_IN_USE") as caught:
            create("second", **mounting(source))
        assert "locks" in str(caught.value)
    client.stop_sandbox(sandbox_id="first", grace_period={})
    create("second", **mounting(data))


def test_readers_neighbours_and_shared_mounts_are_let_in(client, borrow, create, data):
    borrow()
    create("first", **mounting(data))
    create("reader", **mounting(data, read_only=True))
    create("neighbour", **mounting(f"{data}-beside"))
    create("sharer", **mounting(data, shared=True))
    assert len(list(client.iter_sandboxes())) == 4


def test_a_clone_is_a_second_writer_too(client, borrow, create, data):
    process = borrow()
    create(**mounting(data))
    checkpoint(client, leave_running=True)
    process.restart()
    with refused("FAILED_PRECONDITION", "MOUNT_IN_USE"):
        restore(client, "s", "clone")


def test_the_workers_of_one_host_agree_and_containers_share_their_locks(
    hosting, create, data, tmp_path
):
    one_host = {"REWARM_HOST_DIR": tmp_path / "host"}
    hosting("gvisor", env=one_host)
    hosting("containers", "--sandbox-class", "container", env=one_host)
    for sandbox_id in ("first", "second"):
        create(sandbox_id, sandbox_class="container", **mounting(data))
    with refused("FAILED_PRECONDITION", "MOUNT_IN_USE"):
        create("third", **mounting(data))


def swap_for_a_link(folder, target):
    folder.rename(folder.with_name("moved"))
    folder.symlink_to(target)


def test_a_source_that_has_become_a_link_is_refused(data, tmp_path):
    (tmp_path / "data-beside/inner").mkdir()
    swap_for_a_link(data, "data-beside")
    with refused("FAILED_PRECONDITION", "PATH_NOT_ALLOWED"):
        overlay.pin(tmp_path, data / "inner")


def test_a_source_that_is_swapped_at_the_last_moment_is_not_mounted(data, tmp_path):
    (folder := tmp_path / "sandbox").mkdir()
    overlay.prepare(folder, data / "inner")
    listing = overlay.wrap(folder, ["ls", overlay.pin(folder, data)])
    assert subprocess.check_output(listing, cwd=folder, text=True) == "app.db\ninner\n"

    (tmp_path / "data-beside/inner").mkdir()
    swap_for_a_link(data, "data-beside")
    swapped = subprocess.run(listing, cwd=folder, capture_output=True, text=True, check=False)
    assert swapped.stdout == ""
    assert swapped.stderr == f"{data} has been replaced\n"
