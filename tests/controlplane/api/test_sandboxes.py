"""Metadata, watches, earlier logs and the options of a restore, against a fake worker."""

import pytest

from rewarm import v1 as pb
from rewarm._values.text import format_enum
from rewarm.errors import Aborted, FailedPrecondition
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.sandboxes import queries, specs
from rewarm_server.v1.records_pb2 import ReportRecord, SandboxRecord
from tests.support.builders import refused, runtime, snapshot_location, status_of
from tests.support.fake_worker import STORE
from tests.support.processes import eventually

TEAM = {"team": "a"}


def create(client, sandbox_id="box", **fields):
    return client.create_sandbox(sandbox_id=sandbox_id, **{"spec": {"image": "a"}} | fields).sandbox


def listed_ids(client, **fields):
    return [sandbox.sandbox_id for sandbox in client.iter_sandboxes(**fields)]


def changes(stream):
    for message in stream:
        for change in message.changes:
            state = format_enum(pb.SandboxState, change.sandbox.state).lower()
            yield change.sandbox.sandbox_id, "deleted" if change.deleted else state
        if message.synced:
            yield "synced"


def add_snapshot(client, namespace):
    location = snapshot_location(STORE, "s", namespace)
    client.create_snapshot(snapshot_id="s", runtime=runtime(), location=location)


def logged_launch(client, previous):
    return next(client.stream_logs(sandbox_id="box", previous=previous)).stdout.decode()


def put_record(fleet, sandbox_id, **fields):
    record = SandboxRecord(sandbox=pb.Sandbox(sandbox_id=sandbox_id, worker_id="w", **fields))
    fleet.apply(keys.SANDBOXES + sandbox_id, 1, record.SerializeToString())
    fleet.end_commit()


def test_a_list_has_only_sandboxes_with_all_of_the_metadata(client, fake):
    both = TEAM | {"job": ""}
    for sandbox_id, metadata in {"a": both, "b": TEAM, "c": both, "d": both, "e": both}.items():
        create(client, sandbox_id, metadata=metadata)
    client.stop_sandbox(sandbox_id="c")
    assert listed_ids(client, metadata=both, page_size=1) == list("ade")
    assert listed_ids(client, metadata=both, page_size=1, include_ended=True) == list("acde")


def test_a_query_scans_only_the_sandboxes_with_its_rarest_pair():
    fleet = Fleet()
    for number in range(500):
        put_record(fleet, f"box{number}", metadata=TEAM | {"number": str(number)})
    assert list(fleet.sandboxes.ids_after("", TEAM | {"number": "7"})) == ["box7"]
    fleet.sandboxes.set("box7", None)
    assert list(fleet.sandboxes.ids_after("", TEAM | {"number": "7"})) == []


def test_metadata_is_limited_in_total(client):
    with refused("INVALID_ARGUMENT") as caught:
        create(client, metadata={str(number): "x" * 1024 for number in range(8)})
    assert "8 KiB" in caught.value.message


def test_metadata_is_kept_when_the_worker_drops_it(client, start_fake_worker):
    start_fake_worker(client, has_init=False)
    assert create(client, metadata=TEAM).metadata == TEAM
    assert listed_ids(client, metadata=TEAM) == ["box"]
    assert client.stop_sandbox(sandbox_id="box").sandbox.metadata == TEAM


def test_an_emptied_store_regains_metadata_and_earlier_launches(
    start_server, redis, start_fake_worker
):
    client = start_server(redis_url=redis.url).client()
    fake = start_fake_worker(client)
    first = create(client)
    client.stop_sandbox(sandbox_id="box")
    create(client, metadata=TEAM)
    redis.client.flushall()
    eventually(lambda: not listed_ids(client))
    fake.launches = dict(reversed(fake.launches.items()))
    fake.register()
    fake.report()
    assert listed_ids(client, metadata=TEAM) == ["box"]
    assert logged_launch(client, 1) == first.launch_id


def test_a_watch_sends_the_matches_and_then_their_stored_and_derived_changes(client, fake):
    create(client, "a", metadata=TEAM)
    seen = changes(client.with_options(timeout=30).watch_sandboxes(metadata=TEAM))
    assert [next(seen), next(seen)] == [("a", "running"), "synced"]
    create(client, "unrelated")
    client.stop_sandbox(sandbox_id="a")
    create(client, "a", metadata=TEAM)
    client.delete_worker(worker_id=fake.id)
    expected = ["stopping", "stopped", "deleted", "starting", "running", "lost"]
    assert [next(seen) for _ in expected] == [("a", state) for state in expected]


async def test_a_change_during_the_initial_list_is_sent_only_if_the_list_missed_it():
    fleet, ids = Fleet(), [f"box{number:03}" for number in range(150)]
    report = ReportRecord(sandboxes={sandbox_id: {} for sandbox_id in ids})
    fleet.apply(keys.REPORTS + "w", 1, report.SerializeToString())
    for sandbox_id in ids:
        put_record(fleet, sandbox_id, state=pb.SANDBOX_STATE_STARTING)
    watch = queries.watch(fleet, {})
    assert not (await anext(watch)).synced
    for sandbox_id in (ids[0], ids[-1]):
        put_record(fleet, sandbox_id, state=pb.SANDBOX_STATE_RUNNING)
    assert list(changes([await anext(watch)]))[-2:] == [(ids[-1], "running"), "synced"]
    assert list(changes([await anext(watch)])) == [(ids[0], "running")]
    await watch.aclose()


async def test_the_changes_that_are_buffered_for_a_watch_are_limited_in_bytes():
    fleet, metadata = Fleet(), {str(number): "x" * 1000 for number in range(8)}
    watch = queries.watch(fleet, {})
    await anext(watch)
    for generation in range(5000):
        put_record(fleet, "box", metadata=metadata, generation=generation)
    with pytest.raises(Aborted):
        await anext(watch)


def test_the_logs_of_the_last_eight_sandboxes_that_ran_stay_in_reach(client, start_fake_worker):
    workers, launch_ids = [start_fake_worker(client, worker_id) for worker_id in "ab"], []
    for number in range(10):
        launch_ids.insert(0, create(client, worker_id="ab"[number % 2]).launch_id)
        client.stop_sandbox(sandbox_id="box")
        workers[0].error = FailedPrecondition("START_FAILED", "no")
        status_of(create, client, worker_id="a")
        workers[0].error = None
    assert [logged_launch(client, number) for number in range(1, 9)] == launch_ids[:8]
    client.delete_worker(worker_id="b")
    with refused("NOT_FOUND", "LOGS_NOT_FOUND"):
        logged_launch(client, 1)


def test_the_first_sandbox_of_an_id_has_no_previous_logs(client, fake):
    with refused("NOT_FOUND", "LOGS_NOT_FOUND"):
        logged_launch(client, 1)


@pytest.mark.parametrize(
    "fields",
    [
        {"spec": {"image": "a", "on_restore": ["b"]}},
        {"snapshot_id": "s", "spec": {"env": {"KEY": "v"}}, "allow_cold_start": True},
    ],
    ids=["on_restore", "env"],
)
def test_a_worker_without_init_is_no_candidate(client, namespace, start_fake_worker, fields):
    start_fake_worker(client, has_init=False)
    add_snapshot(client, namespace)
    with refused("FAILED_PRECONDITION") as caught:
        create(client, **fields)
    assert "lacks init" in caught.value.message


def test_a_restores_env_reaches_only_the_worker(server, client, namespace, fake):
    add_snapshot(client, namespace)
    create(client, "clone", snapshot_id="s", spec={"env": {"KEY": "hunter2"}})
    assert fake.requests[-1].env == {"KEY": "hunter2"}
    assert "hunter2" not in server.log + str(list(client.export_store()))


def test_a_digest_does_not_depend_on_a_restores_env_values():
    requests = (pb.CreateSandboxRequest(snapshot_id="s", spec={"env": {"K": v}}) for v in "ab")
    assert len(set(map(specs.digest, requests))) == 1


def test_a_failed_on_restore_is_final_and_hidden_from_viewers(
    server, client, namespace, start_fake_worker
):
    workers = [start_fake_worker(client, worker_id) for worker_id in "ab"]
    for worker in workers:
        worker.error = FailedPrecondition("ON_RESTORE_FAILED", "it printed: private")
    add_snapshot(client, namespace)
    with refused("FAILED_PRECONDITION", "ON_RESTORE_FAILED") as caught:
        create(client, snapshot_id="s", spec=None, allow_cold_start=True)
    assert "private" in caught.value.message
    assert sum(len(worker.requests) for worker in workers) == 1
    assert pb.EVENT_KIND_RESTORE_FAILED not in {event.kind for event in client.iter_events()}
    viewer = server.client(token=client.issue_token(role=pb.ROLE_VIEWER).secret)
    watch = viewer.with_options(timeout=30).watch_sandboxes()
    next(watch)
    status_of(create, client, "other", snapshot_id="s", spec=None)
    watched = []
    while len(watched) < 2:
        watched += next(watch).changes
    assert "private" not in str([viewer.get_sandbox(sandbox_id="box"), watched])


def test_snapshots_are_listed_by_all_of_the_labels(client):
    both = TEAM | {"job": ""}
    for snapshot_id, labels in {"a": both, "b": TEAM, "c": {}, "d": both}.items():
        client.create_snapshot(snapshot_id=snapshot_id, runtime=runtime(), labels=labels)
    listed = client.iter_snapshots(labels=both, page_size=1)
    assert [snapshot.snapshot_id for snapshot in listed] == ["a", "d"]
