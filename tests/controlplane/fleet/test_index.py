"""The index against plain scans."""

from hypothesis import given, settings
from hypothesis import strategies as st

from rewarm import compat
from rewarm import v1 as pb
from rewarm_server.fleet.bitmaps import Amounts
from rewarm_server.planning import blocks
from rewarm_server.workers import drains
from tests.support.builders import reasons, runtime, worker
from tests.support.core import POLICY, Core

ids = st.sampled_from("abcdef")
pools = st.sampled_from(["p", "q"])
builds = st.sampled_from(["old", "new"])
labels = st.dictionaries(st.just("zone"), st.sampled_from("xy"))
runtimes = st.builds(
    runtime,
    st.sets(st.sampled_from(["avx", "mpx"]), min_size=1).map(",".join),
    builds,
    st.sampled_from(["gvisor"] * 5 + ["microvm"]),
) | st.just(compat.build("gvisor", "v1", {"gvisor_asset_hash": "old"}))
amounts = st.fixed_dictionaries({"cpu_millis": st.integers(0, 4), "gpu_count": st.integers(0, 1)})
workers = st.builds(
    worker,
    ids,
    runtimes,
    st.lists(runtimes, max_size=2),
    pool=pools,
    labels=labels,
    capacity=amounts,
    unhealthy_reason=st.sampled_from([""] * 4 + ["hot"]),
)
queries = st.builds(
    pb.FindRestoreCandidatesRequest,
    runtime=runtimes,
    resources=st.none() | amounts,
    pool=st.just("") | pools,
    labels=labels,
    exclude_worker_ids=st.lists(ids, max_size=1),
    explain=st.just(True),
)
changes = st.one_of(
    st.tuples(st.just("register"), workers),
    st.tuples(st.just("register"), workers.map(lambda each: each)),
    st.tuples(st.sampled_from(["delete", "lose"]), ids),
    st.tuples(st.sampled_from(["drain", "resume"]), pools),
    st.tuples(st.sampled_from(["block", "unblock"]), builds),
    st.tuples(st.just("restart"), st.booleans()),
)


class Scan:
    """The same fleet as plain requests."""

    def __init__(self):
        self.workers, self.lost, self.drained, self.blocked = {}, set(), set(), set()

    def verdict(self, each, query):
        """The id of the runtime that fits, or the reason why none does."""
        others = sorted(each.restorable_runtimes, key=compat.runtime_id)
        offered = [each.default_runtime, *others]
        matching = [one for one in offered if compat.matches(query.runtime, one)]
        if not matching:
            nearest = max(compat.mismatch(query.runtime, one).reason for one in offered)
            return pb.RejectionReason.Name(nearest).removeprefix("REJECTION_REASON_")
        usable = [
            one
            for one in matching
            if not self.blocked & {e.value for e in one.compat_version.attributes}
        ]
        wanted, capacity = query.resources, each.capacity
        tests = {
            "BLOCKED": not usable,
            "LOST": each.worker_id in self.lost,
            "DRAINING": each.pool in self.drained,
            "UNHEALTHY": each.unhealthy_reason,
            "SELECTOR": query.pool not in ("", each.pool)
            or set(query.labels.items()) - set(each.labels.items()),
            "EXCLUDED": each.worker_id in query.exclude_worker_ids,
            "NO_ROOM": wanted.cpu_millis > capacity.cpu_millis
            or wanted.gpu_count > capacity.gpu_count,
        }
        return next((name for name, failed in tests.items() if failed), None) or compat.runtime_id(
            usable[0]
        )


def apply(core, scan, kind, subject):
    attribute = {"key": "gvisor_asset_hash", "value": str(subject)}
    match kind:
        case "register":
            core.register(subject)
            scan.workers[subject.worker_id] = subject
            scan.lost.discard(subject.worker_id)
        case "delete":
            core.delete(subject)
            scan.workers.pop(subject, None)
        case "lose" if subject in scan.workers and subject not in scan.lost:
            core.deadlines[f"workers/{subject}"] = core.now
            core.pass_time(POLICY.lease / 1000)
            scan.lost.add(subject)
        case "drain":
            core.decide(drains.drain, pb.DrainWorkerRequest(pool=subject), core.now)
            scan.drained.add(subject)
        case "resume":
            core.decide(drains.resume, pb.ResumeWorkerRequest(pool=subject))
            scan.drained.discard(subject)
        case "block":
            core.decide(blocks.block, pb.BlockRuntimeRequest(attribute=attribute), core.now)
            scan.blocked.add(subject)
        case "unblock":
            core.decide(blocks.unblock, pb.UnblockRuntimeRequest(attribute=attribute), core.now)
            scan.blocked.discard(subject)
        case "restart":
            core.restart(lambda keys: sorted(keys, reverse=subject))


@settings(max_examples=150)
@given(
    st.lists(workers, min_size=3, max_size=6),
    st.lists(changes, min_size=5, max_size=20),
    st.lists(queries, min_size=3, max_size=3),
    st.floats(0, 0.999),
)
def test_the_index_equals_a_plain_scan(fleet, history, asked, chance):
    core, scan = Core(), Scan()
    for change in [("register", each) for each in fleet] + history:
        apply(core, scan, *change)
        assert [each.id for each in core.fleet.workers.in_order()] == sorted(scan.workers)
        # The same queries after each change, so that a stale cache would show.
        for query in asked:
            answer = core.find(query, chance)
            verdicts = {key: scan.verdict(each, query) for key, each in scan.workers.items()}
            fits = sorted((key, found) for key, found in verdicts.items() if not found.isupper())
            assert sorted((each.worker_id, each.runtime_id) for each in answer.candidates) == fits
            against = [found for found in verdicts.values() if found.isupper()]
            expected = {reason: against.count(reason) for reason in against}
            assert reasons(answer.rejections) == (expected if verdicts else {"EMPTY_FLEET": 0})


numbers = st.integers(0, 40) | st.integers(0, 2**60)


@given(st.lists(st.tuples(st.integers(0, 9), numbers, numbers.map(lambda n: n + 1)), max_size=60))
def test_amounts_equal_plain_comparisons(steps):
    index, values, asked = Amounts(), {}, []
    for slot, value, amount in steps:
        index.set(slot, value)
        values[slot] = value
        asked += [amount, value or 1]
        for each in asked[:3] + asked[-3:]:
            assert set(index.at_least(each)) == {key for key in values if values[key] >= each}


def test_a_worker_that_leaves_takes_its_index_entries_along():
    core = Core()
    core.register(worker(labels={"host": "h"}, pool="p", sandboxes=[{"sandbox_id": "running"}]))
    core.reserve(pb.ReserveRequest(sandbox_id="box", runtime=runtime()))
    core.pass_time(POLICY.lease)
    core.pass_time(POLICY.purge_after)
    fleet = core.fleet
    assert core.keys_but_events() == set()
    assert not any([fleet.workers.by_label, fleet.workers.by_pool, fleet.workers.by_status])
    assert not any([fleet.runtimes.by_id, fleet.runtimes.offering, fleet.capacity.by_gpu_model])
    assert not any([fleet.reservations, fleet.reporters, fleet.capacity.sandbox_ids("w1")])
