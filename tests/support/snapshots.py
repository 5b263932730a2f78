"""Helpers that take and restore snapshots, and inspect a file:// snapshot store."""

import asyncio
import contextlib
import json
import os
import subprocess
from pathlib import Path

import zstandard


def checkpoint(client, snapshot_id="s", sandbox_id="box", **fields):
    return client.checkpoint_sandbox(
        sandbox_id=sandbox_id, snapshot_id=snapshot_id, **fields
    ).snapshot


def restore(client, snapshot_id="s", sandbox_id="box", **fields):
    return client.create_sandbox(sandbox_id=sandbox_id, snapshot_id=snapshot_id, **fields).sandbox


def snapshot_dir(snapshot):
    return Path(snapshot.location.removeprefix("file://"))


def layer_dir(snapshot):
    """Return the folder of the pages that this snapshot added."""
    manifest = json.loads((snapshot_dir(snapshot) / "manifest.json").read_text())
    return snapshot_dir(snapshot).parents[1] / ".pages/copies" / manifest["upload_id"]


def read_unpacked(path):
    """Return a stored file's content, decompressed if it has pages."""
    content = path.read_bytes()
    is_packed = ".pages" in path.parts and content
    return (
        zstandard.ZstdDecompressor().decompressobj().decompress(content) if is_packed else content
    )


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


class Interleaved:
    """Wraps a snapshot store, and interleaves its callers' steps in a seeded order."""

    def __init__(self, store, generator):
        self._store, self._random, self._lock = store, generator, asyncio.Lock()

    async def _yield(self):
        for _ in range(self._random.choice([0, 0, 1, 6])):
            async with self._lock:
                await asyncio.sleep(0)

    async def list(self, prefix):
        await self._yield()
        async with self._lock:
            found = [each async for each in self._store.list(prefix)]
        for each in found:
            yield each

    def __getattr__(self, name):
        async def step(*args):
            await self._yield()
            async with self._lock:
                return await getattr(self._store, name)(*args)

        return step


@contextlib.contextmanager
def small_disk(folder, size):
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "none", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
