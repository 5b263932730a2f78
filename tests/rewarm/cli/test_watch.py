import json
import signal

from rewarm import v1 as pb
from rewarm.cli.listing import Listing, Update
from tests.support.builders import runtime, worker


def changes(process):
    lines = [json.loads(line) for line in process.log.splitlines() if line.endswith("}")]
    return [(item["change"], item["object"]) for item in lines]


def test_an_update_yields_what_was_added_changed_and_removed():
    listing, entries = Listing("pools", (), tuple, lambda item: item.name), {}
    a, b, grown = pb.Pool(name="a"), pb.Pool(name="b"), pb.Pool(name="a", worker_count=1)
    assert listing.apply_update(entries, Update([a, b])) == [("added", a), ("added", b)]
    assert listing.apply_update(entries, Update([a, b])) == []
    assert listing.apply_update(entries, Update([grown], [])) == [("changed", grown)]
    assert listing.apply_update(entries, Update([], [b, pb.Pool(name="unseen")])) == [
        ("removed", b)
    ]
    assert listing.apply_update(entries, Update([])) == [("removed", grown)]


def test_later_rows_align_with_earlier_ones(start_cli, client):
    client.register_worker(worker("a-long-name", pool="p"))
    client.register_worker(worker("elsewhere"))
    watch = start_cli("worker list --watch --pool p")
    watch.wait_for_log("added")
    client.register_worker(worker("b", pool="p"))
    client.drain_worker(worker_id="b", reason="disk")
    watch.wait_for_log("changed")
    client.delete_worker(worker_id="b")
    watch.wait_for_log("removed")
    assert watch.stop(signal.SIGINT) == 130
    lines = watch.log.splitlines()
    assert {line.split()[1] for line in lines} == {"WORKER", "a-long-name", "b"}
    assert lines[-1].split()[:3] == ["removed", "b", "draining"]
    assert {line.index(line.split()[2]) for line in lines} == {lines[0].index("STATE")}


def test_events_come_oldest_first_and_once_each(start_cli, client):
    def change(build):
        client.register_worker(worker(default=runtime(build=build)))

    for build in "abcd":
        change(build)
    watch = start_cli("events --watch --json --limit 2")
    watch.wait_until(lambda: len(changes(watch)) == 2)
    for build in "efg":
        change(build)
    watch.wait_until(lambda: len(changes(watch)) >= 5)
    stored = [item.time.ToJsonString() for item in client.iter_events()]
    assert [item["time"] for _, item in changes(watch)] == stored[:5][::-1]


def test_a_watch_survives_a_server_restart_and_prints_what_it_missed(start_server, start_cli):
    server = start_server()
    server.client().register_worker(worker("gone"))
    env = {"REWARM_SERVER": server.address, "REWARM_NAMESPACE": "default"}
    watches = [start_cli(f"{noun} list --watch --json", **env) for noun in ("worker", "pool")]
    for watch in watches:
        watch.wait_for_log("added")
    server.kill()
    for watch in watches:
        watch.wait_for_log("Trying again")
        watch.send(signal.SIGSTOP)
    server.start().client().delete_worker(worker_id="gone")
    for watch in watches:
        watch.send(signal.SIGCONT)
        watch.wait_for_log('"removed"')
        assert [word for word, _ in changes(watch)] == ["added", "removed"]


def sandbox_changes(process):
    return [(word, item["sandbox_id"]) for word, item in changes(process)]


def test_a_watch_shows_a_sandbox_that_ran_only_while_it_was_paused(start_cli, client, fake):
    watch = start_cli("sandbox list --watch --json")
    watch.wait_for_log("added")
    watch.send(signal.SIGSTOP)
    client.create_sandbox(sandbox_id="brief", spec={"image": "a"})
    client.stop_sandbox(sandbox_id="brief")
    client.stop_sandbox(sandbox_id="box")
    watch.send(signal.SIGCONT)
    watch.wait_until(lambda: ("removed", "box") in sandbox_changes(watch))
    assert ("removed", "brief") in sandbox_changes(watch)


def test_a_watch_of_all_sandboxes_on_a_worker_keeps_those_that_end(
    start_cli, client, fake, start_fake_worker
):
    start_fake_worker(client, "w2")
    client.stop_sandbox(sandbox_id="box")
    watch = start_cli("sandbox list --watch --json --all --worker w1")
    watch.wait_for_log("added")
    client.create_sandbox(sandbox_id="elsewhere", spec={"image": "a"}, worker_id="w2")
    client.create_sandbox(sandbox_id="brief", spec={"image": "a"}, worker_id="w1")
    client.stop_sandbox(sandbox_id="brief")
    watch.wait_until(lambda: sum("end_time" in item for _, item in changes(watch)) >= 2)
    assert set(sandbox_changes(watch)) == {
        ("added", "box"),
        ("added", "brief"),
        ("changed", "brief"),
    }
