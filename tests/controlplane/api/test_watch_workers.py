"""The WatchWorkers stream."""

import signal

import pytest

from rewarm import v1 as pb
from rewarm.errors import Aborted
from rewarm_server.fleet import feed
from tests.support.builders import candidate_ids, refused, worker


def changes(stream):
    for message in stream:
        for change in message.changes:
            state = pb.WorkerState.Name(change.worker.state).removeprefix("WORKER_STATE_")
            yield change.worker.worker_id, "DELETED" if change.deleted else state
        if message.synced:
            yield "synced"


def test_a_watch_sends_the_fleet_and_then_every_change(client):
    client.register_worker(worker("a"))
    seen = changes(client.watch_workers())
    assert next(seen) == ("a", "READY")
    assert next(seen) == "synced"
    client.register_worker(worker("a"))
    client.heartbeat(worker_id="a")
    client.register_worker(worker("b", pool="p"))
    client.drain_worker(pool="p")
    client.heartbeat(worker_id="a", unhealthy_reason="hot")
    client.delete_worker(worker_id="b")
    expected = [("b", "READY"), ("b", "DRAINING"), ("a", "UNHEALTHY"), ("b", "DELETED")]
    assert [next(seen) for _ in expected] == expected


def test_a_stalled_reader_blocks_no_calls_and_misses_no_changes(client):
    stalled = client.watch_workers()
    assert next(stalled).synced
    # This is far more than gRPC's buffers hold.
    labels = {f"key{number}": "x" * 1024 for number in range(200)}
    for number in range(100):
        client.register_worker(worker(labels=labels, address=str(number)))
    assert candidate_ids(client) == ["w1"]
    addresses = []
    while len(addresses) < 100:
        addresses += [change.worker.address for change in next(stalled).changes]
    assert addresses == [str(number) for number in range(100)]


async def test_a_reader_that_falls_too_far_behind_is_aborted():
    changes = feed.Feed()
    with changes.subscribe() as position:
        for number in range(feed.BUFFERED_CHANGES):
            changes.publish(number)
        assert await changes.read(position) == list(range(feed.BUFFERED_CHANGES))
        changes.publish(-1)
        with pytest.raises(Aborted):
            await changes.read(position)


def test_a_watch_ends_with_an_error_when_the_store_is_emptied_or_the_server_stops(
    start_server, redis
):
    server = start_server(redis_url=redis.url)
    client = server.client()
    client.register_worker(worker())
    stream = client.watch_workers()
    next(stream)
    redis.client.flushall()
    with refused("ABORTED", "LIST_AGAIN"):
        list(stream)
    stream = client.watch_workers()
    assert not next(stream).changes
    server.send(signal.SIGTERM)
    with refused("UNAVAILABLE", "SHUTTING_DOWN"):
        list(stream)
