import asyncio

import pytest

from rewarm.errors import NotFound
from rewarm_server.store import base
from rewarm_server.store.base import Partition, Transaction
from rewarm_server.store.edit import Edit
from rewarm_server.store.mirror import Mirror
from rewarm_server.store.redis import RedisStore
from rewarm_server.transfer.exporting import RawView

P = Partition("p")


class RetiringView(RawView):
    retired = False

    def end_commit(self):
        pass

    def retire(self):
        self.retired = True


def mirror_of(store):
    return Mirror(store, P, RetiringView, stale_after=3600)


def put(key, value):
    return lambda view: (Edit().put(key, value), None)


async def test_a_mirror_sees_its_own_writes_at_once_and_others_after_a_refresh(store):
    writer, reader = mirror_of(store), mirror_of(store)
    await reader.latest()
    await writer.transact(put("a", b"1"))
    assert writer.view == {"a": b"1"}
    assert await reader.recent() == {}
    assert await reader.latest() == {"a": b"1"}


async def test_no_update_is_lost_between_mirrors(store):
    def increment(view):
        return Edit().put("n", b"%d" % (int(view.get("n", 0)) + 1)), None

    mirrors = [mirror_of(store) for _ in range(3)]
    await asyncio.gather(*(mirror.transact(increment) for mirror in mirrors for _ in range(15)))
    assert await mirrors[0].latest() == {"n": b"45"}


async def test_a_decision_that_raises_is_retried_on_the_latest_state(store):
    def require_a(view):
        if "a" not in view:
            raise NotFound("NO_A", "")
        return view["a"]

    stale = mirror_of(store)
    with pytest.raises(NotFound):
        await stale.decide(require_a)
    await mirror_of(store).transact(put("a", b"1"))
    assert await stale.decide(require_a) == b"1"


async def test_a_load_during_writes_ends_equal_to_the_store(store):
    await store.commit(P, [Transaction(writes={f"{number:04}": b"old" for number in range(3000)})])
    writer, loader = mirror_of(store), mirror_of(store)
    await writer.latest()
    loading = asyncio.create_task(loader.latest())
    for number in range(0, 3000, 100):
        await writer.commit(Edit().put(f"{number:04}", b"new").delete(f"{2999 - number:04}"))
    await loading
    assert await loader.latest() == writer.view


async def test_a_gap_in_the_log_causes_a_reload(store, monkeypatch):
    behind = mirror_of(store)
    old = await behind.latest()
    await mirror_of(store).transact(put("a", b"1"))
    monkeypatch.setattr(base, "LOG_SECONDS", 0)
    await store.tick(P, outage=60)
    await mirror_of(store).transact(put("b", b"2"))
    assert await behind.latest() == {"a": b"1", "b": b"2"}
    assert old.retired


@pytest.mark.parametrize("written_since", [0, 5])
@pytest.mark.parametrize("restored_as", ["empty", "older"])
async def test_a_store_that_lost_writes_is_loaded_again(redis, restored_as, written_since):
    store = RedisStore(redis.url)
    mirror = mirror_of(store)
    await mirror.transact(put("kept", b""))
    backup = (
        {key: redis.client.dump(key) for key in redis.client.scan_iter()}
        if restored_as == "older"
        else {}
    )
    await mirror.transact(put("lost", b""))
    redis.client.flushall()
    redis.client.script_flush()
    for key, dump in backup.items():
        redis.client.restore(key, 0, dump)
    later = [f"later{number}" for number in range(written_since)]
    await store.commit(P, [Transaction(writes={key: b""}) for key in later])
    assert set(await mirror.latest()) == {*later, *(["kept"] if backup else [])}
    await store.close()
