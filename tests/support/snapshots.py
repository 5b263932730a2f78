"""Helpers that take and restore snapshots, and inspect a file:// snapshot store."""

import contextlib
import os
import subprocess
from pathlib import Path


def checkpoint(client, snapshot_id="s", sandbox_id="box", **fields):
    return client.checkpoint_sandbox(
        sandbox_id=sandbox_id, snapshot_id=snapshot_id, **fields
    ).snapshot


def restore(client, snapshot_id="s", sandbox_id="box", **fields):
    return client.create_sandbox(sandbox_id=sandbox_id, snapshot_id=snapshot_id, **fields).sandbox


def snapshot_dir(snapshot):
    return Path(snapshot.location.removeprefix("file://"))


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def stored_files(store):
    """Return the file names in a snapshot store, except its id and its markers."""
    folder = Path(str(store).removeprefix("file://"))
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    ignored = {".rewarm-store", ".deleted", ".abandoned"}
    names = (path.name for path in paths if ignored.isdisjoint(path.parts))
    return sorted(name for name in names if not name.startswith("store-"))


@contextlib.contextmanager
def small_disk(folder, size):
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "none", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
