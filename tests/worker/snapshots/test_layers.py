"""A snapshot's pages come back whole, from a base and a delta, whatever is deleted meanwhile."""

import asyncio
import random
import shutil
import tracemalloc

import pytest

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition
from rewarm_worker.snapshots import manifests, pages
from rewarm_worker.snapshots.layers import DamagedLayer, LayerStore
from rewarm_worker.snapshots.object_store import ObjectStore
from rewarm_worker.snapshots.pages import PAGE_BYTES, PagedFiles
from rewarm_worker.v1 import File
from tests.support.snapshots import Interleaved, flip_a_byte, stored_files


class Site:
    """Stores and restores snapshots, each of which is a dict of its files' contents."""

    def __init__(self, folder):
        self.folder, self.store = folder, ObjectStore((folder / "store").as_uri())
        self.layers = LayerStore(self.store, "ns")

    def paged(self, name, contents):
        (folder := self.folder / name).mkdir(exist_ok=True)
        return PagedFiles(folder, [File(name=k, size_bytes=len(v)) for k, v in contents.items()])

    async def write(self, name, contents, base=None, layers=None, cached_base=None):
        files, layers = self.paged(name, contents), layers or self.layers
        for file, content in contents.items():
            (self.folder / name / file).write_bytes(content)
        pinned = base and await layers.open_base(base, name)
        return await layers.write(name, files, pinned, cached_base, pb.Progress())

    async def restores(self, stored, contents, cached_base=None):
        await self.layers.read(stored, self.paged("copy", contents), cached_base, pb.Progress())
        return contents == {name: (self.folder / "copy" / name).read_bytes() for name in contents}

    def path(self, layer_id, name):
        return self.folder / "store/ns/.pages/copies" / layer_id / name


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def small_objects(monkeypatch):
    monkeypatch.setattr(pages, "OBJECT_PAGES", 4)
    monkeypatch.setattr(pages, "OBJECT_BYTES", 4 * PAGE_BYTES)


def memory(*seeds):
    return {"memory": b"".join(random.Random(seed).randbytes(PAGE_BYTES) for seed in seeds)}


def touch(content, rng, count):
    changed = bytearray(content)
    for _ in range(count if content else 0):
        changed[rng.randrange(len(content))] ^= 1
    return bytes(changed)


@pytest.mark.usefixtures("small_objects")
async def test_any_files_come_back_from_a_delta_with_or_without_a_cached_base(site):
    def generate(rng):
        seeds = [rng.randrange(20) for _ in range(rng.randrange(8))] + list(
            range(rng.randrange(20))
        )
        return {
            "empty": b"",
            "memory": bytes(PAGE_BYTES * rng.randrange(3)) + memory(*seeds)["memory"],
            "state": rng.randbytes(rng.choice([1, 4095, 4096, 4097])),
        }

    kinds = set()
    for seed in range(25):
        rng = random.Random(seed)
        first, second = generate(rng), generate(rng)
        whole = await site.write(f"first{seed}", first)
        cached_base = site.paged(f"first{seed}", first)
        second["memory"] = touch(second["memory"], rng, 3)
        later = await site.write(f"second{seed}", second, whole.base, cached_base=cached_base)
        assert await site.restores(whole, first), seed
        assert await site.restores(later, second), seed
        assert await site.restores(later, second, later.delta and cached_base), seed
        kinds.add(later.delta and bool(later.delta.patched_page_count))
    assert kinds == {None, False, True}


async def test_a_delta_holds_only_new_pages_however_the_others_have_moved(site):
    whole = await site.write("u1", memory(*range(10)))
    later = await site.write("u2", memory(9, 8, 100, 0, 0, 1, 2), whole.base)
    assert later.delta.page_count == 1
    assert later.delta.stored_bytes == await site.store.total_size("ns/.pages/copies/u2")


@pytest.mark.parametrize("state", ["intact", "damaged", "evicted"])
async def test_a_barely_changed_page_is_patched_only_against_an_intact_copy(site, state):
    whole = await site.write("u1", first := memory(1, 2, 3, 4, 5))
    contents = {"memory": memory(2)["memory"] + touch(memory(3)["memory"], random.Random(0), 1)}
    cached_base = site.paged("u1", first)
    if state == "damaged":
        flip_a_byte(site.folder / "u1/memory")
    if state == "evicted":
        shutil.rmtree(site.folder / "u1")
    later = await site.write("u2", contents, whole.base, cached_base=cached_base)
    assert (later.delta.stored_bytes < PAGE_BYTES / 10) == (state == "intact")
    assert await site.restores(later, contents)


@pytest.mark.parametrize(("changed", "base_id"), [(0, "u1"), (5, "u1"), (6, "u2")])
async def test_a_delta_that_outgrows_half_its_base_becomes_a_base(site, changed, base_id):
    whole = await site.write("u1", memory(*range(10)))
    contents = memory(*range(changed, 10 + changed))
    later = await site.write("u2", contents, whole.base)
    await site.layers.unpin("u1", "u1")
    assert later.base.id == base_id
    assert site.path("u1", "0").exists() == (base_id == "u1")
    assert await site.restores(later, contents)


async def test_a_delta_whose_base_is_deleted_as_it_is_written_is_never_lost(site):
    contents, kinds = memory(1, 2, 3), set()
    old = await site.write("u0", contents)

    async def write_later(store, name):
        # A deletion starts with the snapshot's own layer. Let it get about as far as the base.
        for _ in range(random.Random(name).randrange(10)):
            await store.has("ns/nothing")
        return await site.write(name, contents, old.base, LayerStore(store, "ns"))

    for seed in range(40):
        store = Interleaved(site.store, random.Random(seed))
        deletion = LayerStore(store, "ns").unpin(f"u{seed}", old.base.id)
        _, old = await asyncio.gather(deletion, write_later(store, f"u{seed + 1}"))
        assert await site.restores(old, contents), seed
        kinds.add("delta" if old.delta else "whole")
    await site.layers.unpin("u40", old.base.id)
    assert kinds == {"delta", "whole"}
    assert stored_files(site.store.url) == []


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("0", lambda path: path.unlink()),
        ("0", lambda path: path.write_bytes(path.read_bytes()[:-1])),
        ("table", flip_a_byte),
    ],
    ids=["missing", "truncated", "flipped index"],
)
async def test_a_checkpoint_does_not_rely_on_a_damaged_base(site, name, damage):
    whole = await site.write("u1", contents := memory(1, 2))
    damage(site.path("u1", name))
    assert await site.restores(await site.write("u2", contents, whole.base), contents)


@pytest.mark.parametrize(("layer_id", "name"), [("u1", "0"), ("u2", "0"), ("u2", "table")])
async def test_a_flipped_byte_is_named_and_later_snapshots_avoid_it(site, layer_id, name):
    whole = await site.write("u1", memory(1, 2))
    later = await site.write("u2", contents := memory(1, 3), whole.base)
    flip_a_byte(site.path(layer_id, name))
    with pytest.raises(DamagedLayer, match=f"{layer_id}/{name} is damaged"):
        await site.restores(later, contents)
    assert site.path(layer_id, name).exists()
    assert await site.restores(await site.write("u3", contents, whole.base), contents)


async def test_a_base_that_is_retired_after_its_pinning_gets_no_delta(site):
    whole = await site.write("u1", contents := memory(1, 2))
    pinned = await site.layers.open_base(whole.base, "u2")
    flip_a_byte(site.path("u1", "0"))
    assert not await site.layers.is_intact(whole.base)
    later = await site.layers.write("u2", site.paged("u1", contents), pinned, None, pb.Progress())
    assert await site.restores(later, contents)


async def test_a_read_only_store_does_not_hide_damage(site):
    async def refuse(*_):
        raise FailedPrecondition("SNAPSHOT_UNREACHABLE", "403 AccessDenied")

    whole = await site.write("u1", contents := memory(1))
    flip_a_byte(site.path("u1", "0"))
    site.store.put = refuse
    with pytest.raises(DamagedLayer):
        await site.restores(whole, contents)


async def test_a_snapshot_over_the_limit_is_not_stored(site, monkeypatch):
    monkeypatch.setattr(pages, "MAX_PAGES", 2)
    await site.write("u1", memory(1, 2))
    with pytest.raises(FailedPrecondition, match="at most"):
        await site.write("u2", memory(1, 2, 3))


@pytest.mark.parametrize("page_count", [255, 256, 400])
async def test_a_table_may_span_objects(site, monkeypatch, page_count):
    monkeypatch.setattr(pages, "OBJECT_PAGES", 1)
    monkeypatch.setattr(pages, "OBJECT_BYTES", PAGE_BYTES)
    whole = await site.write("u1", memory(*range(page_count)))
    later = await site.write("u2", contents := memory(*reversed(range(page_count))), whole.base)
    assert later.delta.page_count == 0
    assert await site.restores(later, contents, site.paged("u1", contents))


async def test_a_cached_base_spares_its_download_until_it_is_unreadable_or_evicted(site):
    whole = await site.write("u1", first := memory(1, 2))
    later = await site.write("u2", contents := memory(1, 3), whole.base)
    cached_base = site.paged("u1", first)
    site.path("u1", "0").rename(aside := site.folder / "aside")
    assert await site.restores(later, contents, cached_base)
    aside.rename(site.path("u1", "0"))
    (site.folder / "u1/memory").unlink()
    (site.folder / "u1/memory").mkdir()
    assert await site.restores(later, contents, cached_base)
    shutil.rmtree(site.folder / "u1")
    assert await site.restores(later, contents, cached_base)


async def test_a_base_is_not_shared_with_another_namespace(site):
    whole = await site.write("u1", memory(1))
    assert await LayerStore(site.store, "other").open_base(whole.base, "u2") is None


async def test_a_deletion_that_was_cut_short_is_finished_unless_there_is_a_pin(site):
    for name in ("pinned", "unpinned"):
        await site.write(name, memory(1))
        await site.store.put(f"ns/.pages/deleted/{name}")
    await site.store.delete("ns/.pages/pins/unpinned/unpinned")
    await site.layers.finish_deletions()
    assert stored_files(site.store.url) == ["0", "pinned", "pinned", "table"]


async def test_a_large_snapshot_takes_little_memory(site):
    first = {"memory": random.Random(0).randbytes(size := 192 * 2**20)}
    (site.folder / "memory").write_bytes(first["memory"])
    files, copy = site.paged(".", first), site.paged("copy", first)
    tracemalloc.start()
    try:
        whole = await site.layers.write("u1", files, None, None, pb.Progress())
        with (site.folder / "memory").open("r+b") as stream:
            stream.write(random.Random(1).randbytes(8 * 2**20))
        base = await site.layers.open_base(whole.base, "u2")
        later = await site.layers.write("u2", files, base, None, pb.Progress())
        await site.layers.read(later, copy, None, pb.Progress())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 2
    assert later.delta.page_count == 2048
    restored = manifests.describe_file(site.folder / "copy/memory")
    assert restored == manifests.describe_file(site.folder / "memory")
