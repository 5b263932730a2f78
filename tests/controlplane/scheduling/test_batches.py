"""BatchReserve beside the same requests one by one."""

from hypothesis import given, settings
from hypothesis import strategies as st

from rewarm import RewarmError
from rewarm import v1 as pb
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.scheduling import batches
from rewarm_server.scheduling.reservations import ReserveSpec
from rewarm_server.snapshots.entries import RestoreRequirements
from tests.support.builders import refused, runtime, sandbox, worker
from tests.support.core import InMemoryCore

worker_ids, builds = st.sampled_from("abc"), st.sampled_from(["old", "new"])
sandbox_ids = st.sampled_from("stuvwxyz")
workers = st.builds(
    worker,
    worker_ids,
    builds.map(lambda build: runtime(build=build)),
    capacity=st.fixed_dictionaries(
        {"cpu_millis": st.integers(2, 6), "max_sandboxes": st.integers(0, 3)}
    ),
    sandboxes=st.lists(st.builds(sandbox, sandbox_ids, cpu_millis=st.just(1)), max_size=1),
)
# Given the class itself, `builds` would also draw the fields that only a launch sets.
specs = st.builds(
    lambda request, requirements: ReserveSpec(request, requirements),
    st.builds(
        pb.ReserveRequest,
        sandbox_id=sandbox_ids,
        snapshot_id=st.just("s"),
        resources=st.fixed_dictionaries({"cpu_millis": st.integers(1, 3)}),
        worker_id=st.sampled_from(["", "", "", "a"]),
        allow_cold_start=st.booleans(),
    ),
    st.builds(
        RestoreRequirements,
        builds.map(lambda build: NamedRuntime.from_proto(runtime(build=build))),
        st.lists(worker_ids, max_size=1),
    ),
)


@st.composite
def batches_with_repeats(draw):
    """Draw specs from a small set, each with its own ttl, so that many renew a reservation."""
    batch = []
    for spec in draw(st.lists(st.sampled_from(draw(st.lists(specs, min_size=4))), min_size=8)):
        request = pb.ReserveRequest(ttl={"seconds": draw(st.integers(1, 2))})
        request.MergeFrom(spec.request)
        batch.append(spec._replace(request=request))
    return batch


def comparable(result):
    if isinstance(result, RewarmError):
        return result.code, result.reason, result.message, result.rejections
    return result


@settings(max_examples=100)
@given(st.lists(workers, min_size=2, max_size=4), batches_with_repeats(), st.floats(0, 0.99))
def test_a_batch_gets_the_answers_and_leaves_the_state_of_single_requests(fleet, batch, chance):
    single, batched = InMemoryCore(), InMemoryCore()
    for request in fleet:
        single.register(request)
        batched.register(request)
    expected, single_checks, batched_checks = [], set(), set()
    for spec in batch:
        try:
            placed = batches.place_one(single.fleet, spec, single.now, chance, "")
            single_checks |= placed.edit.to_transaction({}).expect.keys()
            single.commit(placed.edit)
            expected.append((placed.result, placed.start))
        except RewarmError as refusal:
            expected.append((comparable(refusal), None))
    answers = []
    while rest := batch[len(answers) :]:
        before = dict(batched.fleet.reservations)
        placed = batches.place_run(batched.fleet, rest, batched.now, lambda: chance, "", True)
        assert batched.fleet.reservations == before
        batched_checks |= placed.edit.to_transaction({}).expect.keys()
        batched.commit(placed.edit)
        answers += [(comparable(result), start) for result, start in placed.result]
    assert answers == expected
    assert batched_checks == single_checks
    assert batched.records == single.records
    assert batched.deadlines == single.deadlines


def test_a_refusal_fails_only_its_own_request(client):
    client.register_worker(worker(capacity={"cpu_millis": 150}))
    client.create_snapshot(snapshot_id="s", runtime=runtime())
    fits = [
        {"sandbox_id": f"box{number}", "snapshot_id": "s", "resources": {"cpu_millis": 1}}
        for number in range(151)
    ]
    requests = [{"sandbox_id": "other", "snapshot_id": "unknown"}, *fits]
    unknown, *placed, full = first = client.batch_reserve(requests=requests).results
    assert unknown.error.reason == "SNAPSHOT_NOT_FOUND"
    assert [it.reservation.sandbox_id for it in placed] == [it["sandbox_id"] for it in fits[:150]]
    assert full.error.reason == "NO_ROOM"
    assert [it.reason for it in full.rejections] == [pb.REJECTION_REASON_NO_ROOM]
    assert client.batch_reserve(requests=requests).results == first


def test_a_malformed_request_reserves_nothing(client):
    client.register_worker(worker())
    with refused("INVALID_ARGUMENT") as caught:
        client.batch_reserve(requests=[{"sandbox_id": "a"}, {"sandbox_id": "b", "runtime": {}}])
    assert "requests[1].runtime" in str(caught.value)
    assert not client.release(sandbox_id="a").released
