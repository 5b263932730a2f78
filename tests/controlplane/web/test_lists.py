"""The status page's lists and plans: their filters, their paging, and what they compute."""

import re
from html import unescape

import pytest

from rewarm import compat
from rewarm import v1 as pb
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.sandboxes import events
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import SandboxRecord
from rewarm_server.web import paging
from rewarm_server.web.pages.sandboxes import list_launches
from rewarm_server.web.paging import ROWS_PER_PAGE
from tests.support.builders import runtime, worker

WARM, COLD, FILES = pb.START_KIND_WARM, pb.START_KIND_COLD, pb.START_KIND_FILES


@pytest.fixture
def read(server, namespace):
    def get(path):
        headers = {"rewarm-namespace": namespace}
        return server.get(f"/{path}", auth=("", server.admin_token), headers=headers)

    return lambda path: get(path).raise_for_status().text


def to_text(html):
    return " ".join(unescape(re.sub("<.*?>", " ", html)).split())


def ids(html):
    return [to_text(cell) for cell in re.findall('<th scope="row">(.*?)<td', html, re.S)]


def next_page(html):
    return unescape(re.search(r'href="([^"#]*)[^"]*">Next', html)[1])


def report(client, states, **fields):
    """Register a worker that reports sandboxes in these states, by id."""
    details = [
        {"sandbox_id": name, "state": f"SANDBOX_STATE_{state}", "metadata": {"is": name}}
        for name, state in states.items()
    ]
    running = [{"sandbox_id": name} for name, state in states.items() if state == "RUNNING"]
    client.register_worker(
        worker("w", sandbox_details=details, sandboxes=running, report_sequence=1, **fields)
    )


def test_workers_are_paged_and_filtered(client, read):
    names, old = [f"w{number:02}" for number in range(ROWS_PER_PAGE + 1)], runtime(build="old")
    for name in names:
        client.register_worker(worker(name, pool="p"))
    client.register_worker(worker("x", old, pool="q"))
    client.drain_worker(worker_id="w07")
    first = read("workers?pool=p")
    assert ids(first) == names[:-1]
    last = read(f"workers{next_page(first)}")
    assert ids(last) == names[-1:]
    assert "Next" not in last
    assert ids(read("workers?state=draining")) == ["w07"]
    assert ids(read("workers?state=draining&pool=q")) == []
    assert ids(read(f"workers?runtime={compat.runtime_id(old)}")) == ["x"]
    assert ids(read("workers?id=w1")) == names[10:20]
    assert ids(read("workers?id=w10")) == ["w10"]


def test_sandboxes_are_filtered_and_those_that_have_ended_are_shown_on_request(client, read):
    report(client, {"a1": "RUNNING", "a2": "RUNNING", "b": "RUNNING", "c": "FAILED"})
    assert ids(read("sandboxes")) == ["a1", "a2", "b"]
    assert ids(read("sandboxes?id=a")) == ["a1", "a2"]
    assert ids(read("sandboxes?metadata=is%3Db")) == ["b"]
    assert ids(read("sandboxes?state=failed")) == ["c"]
    assert ids(read("sandboxes?state=failed&metadata=is%3Dc")) == ["c"]


def test_a_workers_page_has_the_sandboxes_of_an_outside_scheduler_too(client, read):
    report(client, {f"box{number:02}": "RUNNING" for number in range(ROWS_PER_PAGE)})
    client.reserve(sandbox_id="outside")
    assert "outside" not in (first := read("worker?id=w"))
    assert ids(read(f"worker{next_page(first)}"))[-1] == "outside"


def test_events_are_paged_and_filtered(client, read):
    client.register_worker(worker("w", pool="p"))
    for number in range(ROWS_PER_PAGE + 1):
        client.reserve(sandbox_id=f"s{number}", runtime=runtime("sve"), allow_cold_start=True)

    def about(path):
        return re.findall(r"<td>(s\d+)", read(path))

    assert len(about("events?kind=cold-start&pool=p&worker=w")) == ROWS_PER_PAGE
    assert about(f"events{next_page(read('events'))}") == ["s0"]
    assert about("events?sandbox=s7") == ["s7"]
    assert about("events?kind=worker-lost") == about("events?pool=q") == []


def test_only_a_drain_that_evacuates_is_listed(client, read):
    report(client, {"box": "RUNNING"}, pool="p")
    client.register_worker(worker("empty", pool="p"))
    client.drain_worker(worker_id="empty")
    assert "No evacuation is under way" in read("evacuations")
    client.drain_worker(pool="p", evacuate=True, reason="upgrade")
    assert ids(html := read("evacuations")) == ["Pool p"]
    assert "upgrade 1 of 2 1 Where they go" in to_text(html)


def test_removing_a_runtime_retires_its_whole_build_as_in_the_cli(client, read):
    small, large = runtime("sse"), runtime("sse,avx")
    client.register_worker(worker("small", small, pool="p"))
    client.register_worker(worker("large", large, pool="q"))
    client.create_snapshot(snapshot_id="s", runtime=small)
    for safe in ("worker=small", "pool=q"):
        assert "Safe: no snapshot" in (text := to_text(read(f"plan?{safe}")))
        assert "1 2 → 1 0" in text
    for unsafe in ("worker=small&pool=q", f"runtime={compat.runtime_id(small)}"):
        assert "Not safe: 1 snapshot would be stranded" in (text := to_text(read(f"plan?{unsafe}")))
        assert "Safe:" not in text


@pytest.mark.parametrize(
    "path", ["worker?id=x", "sandbox?id=x", "plan?worker=x", "plan?pool=x", "plan?runtime=x"]
)
def test_an_unknown_name_is_not_found_so_that_a_typo_never_looks_safe(server, path):
    assert server.get(f"/{path}", auth=("", server.admin_token)).status_code == 404


async def test_a_search_stops_at_its_limit_and_goes_on_from_there():
    names = [f"{number:03}" for number in range(250)]

    def read(after):
        return ((name, name if name == "240" else None) for name in names if name > after)

    assert await paging.search(read, "", max_keys=200) == ([], "199")
    assert await paging.search(read, "199", max_keys=200) == (["240"], "")


def test_launches_come_from_the_record_and_the_events_of_this_sandbox():
    fleet = Fleet()

    def launch(worker_id, start, time, **fields):
        fields |= {"create_time": {"seconds": time}, "resumed_snapshot_id": "s"}
        return pb.Sandbox(sandbox_id="box", worker_id=worker_id, start=start, **fields)

    def arrive(source, target):
        record, now = SandboxRecord(sandbox=source), target.create_time.seconds + 0.5
        events.record_arrival(edit := Edit(), fleet, record, target, now)
        for key, value in edit.to_transaction({}).writes.items():
            assert key.startswith(keys.EVENTS)
            fleet.apply(key, 1, value)

    def listed(sandbox):
        history = [event for _, event in fleet.history.newest_first()]
        return [(it.worker_id, it.start) for it in list_launches(sandbox, history)]

    arrive(launch("earlier", COLD, 1), launch("namesake", WARM, 2))
    first, moved = launch("a", COLD, 3, generation=1), launch("b", WARM, 4, generation=2)
    first.resumed_snapshot_id = ""
    assert listed(first) == [("a", COLD)]
    arrive(first, moved)
    assert listed(moved) == [("b", WARM), ("a", COLD)]
    arrive(moved, rebooted := launch("c", FILES, 5, generation=3))
    assert listed(rebooted) == [("c", FILES), ("b", WARM), ("a", COLD)]
    resuming = launch("d", WARM, 6, generation=4)
    assert listed(resuming) == [("d", WARM), ("c", FILES), ("b", WARM), ("a", COLD)]
