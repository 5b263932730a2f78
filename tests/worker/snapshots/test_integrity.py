"""A damaged or mismatched snapshot is never restored."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm_worker.snapshots import manifests
from tests.support.builders import refused
from tests.support.sandboxes import is_all_free, wait_for_count
from tests.support.snapshots import checkpoint, flip_a_byte, layer_dir, restore, snapshot_dir


def test_a_flipped_byte_is_never_restored(client, borrow_worker, create):
    holder, other = borrow_worker(), borrow_worker()
    number, _ = wait_for_count(client, create(worker_id=holder.id).sandbox_id)
    snapshot = checkpoint(client, "flips")
    cached = holder.worker_dir / "snapshot-cache" / snapshot_dir(snapshot).name / "pages.img"

    flip_a_byte(cached)
    # Restores that start together share one check, and each must learn that it has failed.
    with ThreadPoolExecutor() as pool:
        start = partial(restore, client, "flips", worker_id=holder.id)
        for refetched in pool.map(start, ("refetched", "twin")):
            assert wait_for_count(client, refetched.sandbox_id)[0] == number
    client.stop_sandbox(sandbox_id="twin", grace_period={})

    flip_a_byte(layer_dir(snapshot) / "0")
    with refused("FAILED_PRECONDITION", "SNAPSHOT_DAMAGED") as caught:
        restore(client, "flips", worker_id=other.id)
    assert "/0 is damaged" in str(caught.value)

    flip_a_byte(cached)
    with refused("FAILED_PRECONDITION", "SNAPSHOT_DAMAGED") as caught:
        restore(client, "flips")
    assert all(f'"{each.id}"' in str(caught.value) for each in (holder, other))
    cold = restore(client, "flips", allow_cold_start=True)
    assert cold.start == pb.START_KIND_COLD
    assert "damaged" in cold.cold_reason
    assert wait_for_count(client, "box")[0] != number
    events = {event.kind for event in client.iter_events() if event.snapshot_id == "flips"}
    assert events == {pb.EVENT_KIND_RESTORE_FAILED, pb.EVENT_KIND_COLD_START}


def republish(client, snapshot, snapshot_id, change):
    """Copy a snapshot under a new id, with a changed manifest that has a valid digest."""
    manifest = json.loads((snapshot_dir(snapshot) / "manifest.json").read_text())
    change(manifest)
    encoded = json.dumps(manifest | {"snapshot_id": snapshot_id}).encode()
    location = Location.parse(snapshot.location)._replace(
        snapshot_id=snapshot_id, digest=manifests.digest(encoded)
    )
    copy = client.create_snapshot(
        snapshot_id=snapshot_id, runtime=snapshot.runtime, location=str(location)
    ).snapshot
    shutil.copytree(snapshot_dir(snapshot), snapshot_dir(copy))
    (snapshot_dir(copy) / "manifest.json").write_bytes(encoded)
    return copy


def test_a_manifest_that_cannot_be_trusted_is_refused(client, borrow_worker, create):
    worker = borrow_worker()
    create()
    snapshot = checkpoint(client)
    for name, change, cause in (
        ("missing", lambda manifest: manifest["recipe"].pop("spec"), "no spec"),
        ("empty", lambda manifest: manifest["recipe"]["spec"].clear(), "no spec"),
        ("future", lambda manifest: manifest.update(format=99), "upgrade Rewarm"),
        ("escape", lambda manifest: manifest["files"][0].update(name="../x"), "list of files"),
        ("stray", lambda manifest: manifest["base"].update(id="../x"), "no proper layers"),
        ("short", lambda manifest: manifest["base"].update(page_count=1), "not those of its base"),
        ("huge", lambda manifest: manifest["base"].update(page_count=2**31), "impossible sizes"),
        ("other", lambda manifest: manifest["files"][0].update(blake3="0"), "another digest"),
    ):
        republish(client, snapshot, name, change)
        with refused("FAILED_PRECONDITION", "SNAPSHOT_DAMAGED") as caught:
            restore(client, name)
        assert cause in str(caught.value)
    flip_a_byte(snapshot_dir(republish(client, snapshot, "flipped", len)) / "manifest.json")
    with refused("FAILED_PRECONDITION", "SNAPSHOT_DAMAGED"):
        restore(client, "flipped", allow_cold_start=True)
    assert is_all_free(client, worker.id)


def test_a_restore_fails_if_the_sandbox_dies_after_runsc_succeeds(
    client, new_worker, borrow_worker, create, store_flags
):
    """On another platform, runsc reports a successful restore and then the sandbox dies."""
    borrow_worker()
    create()
    snapshot = checkpoint(client)
    new_worker("ptrace", *store_flags, "--platform", "ptrace")
    snapshot.runtime.CopyFrom(client.get_worker(worker_id="ptrace").worker.default_runtime)

    def lie(manifest):
        for entry in manifest["recipe"]["runtime"]["compat_version"]["attributes"]:
            entry["value"] = entry["value"].replace("systrap", "ptrace")

    republish(client, snapshot, "lie", lie)
    with refused("FAILED_PRECONDITION", "RESTORE_FAILED"):
        restore(client, "lie")
    assert is_all_free(client, "ptrace")
