"""A mount has one writer on a host, and is the folder that was checked."""

import subprocess

import pytest

from rewarm_worker.drivers.gvisor import overlay
from tests.support.builders import refused
from tests.support.sandboxes import is_all_free
from tests.support.snapshots import checkpoint, restore


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data/inner").mkdir(parents=True)
    (tmp_path / "data/app.db").touch()
    (tmp_path / "data-beside").mkdir()
    (tmp_path / "link").symlink_to("data")
    return tmp_path / "data"


def mount_spec(source, **more):
    return {"script": "sleep 600", "mounts": [{"source": str(source), "target": "/m", **more}]}


def test_a_second_writer_is_refused_under_any_name(client, borrow_worker, create, data):
    borrow_worker()
    create("first", **mount_spec(data))
    for source in (
        data,
        f"{data}/",
        data / "inner",
        data / "app.db",
        data.parent,
        data.parent / "link",
    ):
        with refused("FAILED_PRECONDITION", "MOUNT_IN_USE") as caught:
            create("second", **mount_spec(source))
        assert "locks" in str(caught.value)
    client.stop_sandbox(sandbox_id="first", grace_period={})
    create("second", **mount_spec(data))


def test_read_only_sibling_and_shared_mounts_are_admitted(client, borrow_worker, create, data):
    borrow_worker()
    create("first", **mount_spec(data))
    create("reader", **mount_spec(data, read_only=True))
    create("neighbour", **mount_spec(f"{data}-beside"))
    create("sharer", **mount_spec(data, shared=True))
    assert len(list(client.iter_sandboxes())) == 4


def test_a_clone_is_a_second_writer_too(client, borrow_worker, create, data):
    worker = borrow_worker()
    create(**mount_spec(data))
    checkpoint(client, leave_running=True)
    worker.restart()
    with refused("FAILED_PRECONDITION", "MOUNT_IN_USE"):
        restore(client, "s", "clone")


def test_the_workers_of_one_host_agree_and_containers_share_their_locks(
    new_worker, create, data, tmp_path
):
    one_host = {"REWARM_HOST_DIR": tmp_path / "host"}
    new_worker("gvisor", env=one_host)
    new_worker("containers", "--sandbox-class", "container", env=one_host)
    for sandbox_id in ("first", "second"):
        create(sandbox_id, sandbox_class="container", **mount_spec(data))
    with refused("FAILED_PRECONDITION", "MOUNT_IN_USE"):
        create("third", **mount_spec(data))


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


def test_host_paths_open_only_under_allow_path(client, borrow_worker, create, tmp_path):
    worker = borrow_worker()
    (tmp_path / "link").symlink_to("/etc")
    for path, reason in (
        ("/etc", "PATH_NOT_ALLOWED"),
        (f"{tmp_path}/link", "PATH_NOT_ALLOWED"),
        (f"{tmp_path.parent}-sibling", "PATH_NOT_ALLOWED"),
        (str(worker.folder), "PATH_NOT_ALLOWED"),
        (f"{worker.worker_dir}/sandboxes", "PATH_NOT_ALLOWED"),
        (f"{tmp_path}/absent", "PATH_NOT_FOUND"),
    ):
        for spec in ({"rootfs": path}, {"mounts": [{"source": path, "target": "/m"}]}):
            with refused("FAILED_PRECONDITION", reason):
                create(**spec)
    assert is_all_free(client, worker.id)
