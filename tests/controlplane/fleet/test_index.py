"""Compares the index with plain scans."""

from hypothesis import given, settings
from hypothesis import strategies as st
from pyroaring import BitMap

from rewarm import compat
from rewarm import v1 as pb
from rewarm_server.fleet.bitmaps import BitSlicedIndex
from rewarm_server.planning import blocks
from rewarm_server.workers import drains
from tests.support.builders import count_rejections, runtime, worker
from tests.support.core import POLICY, InMemoryCore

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


class ReferenceFleet:
    """The same fleet, kept as plain requests and searched by scanning."""

    def __init__(self):
        self.workers, self.lost, self.drained, self.blocked = {}, set(), set(), set()

    def verdict(self, worker, query):
        """Return the id of the runtime that fits, or the reason why none does."""
        others = sorted(worker.restorable_runtimes, key=compat.runtime_id)
        offered = [worker.default_runtime, *others]
        matching = [offer for offer in offered if compat.matches(query.runtime, offer)]
        if not matching:
            nearest = max(compat.mismatch(query.runtime, offer).reason for offer in offered)
            return pb.RejectionReason.Name(nearest).removeprefix("REJECTION_REASON_")
        usable = [
            offer
            for offer in matching
            if not self.blocked & {e.value for e in offer.compat_version.attributes}
        ]
        wanted, capacity = query.resources, worker.capacity
        checks = {
            "BLOCKED": not usable,
            "LOST": worker.worker_id in self.lost,
            "DRAINING": worker.pool in self.drained,
            "UNHEALTHY": worker.unhealthy_reason,
            "SELECTOR": query.pool not in ("", worker.pool)
            or set(query.labels.items()) - set(worker.labels.items()),
            "EXCLUDED": worker.worker_id in query.exclude_worker_ids,
            "NO_ROOM": wanted.cpu_millis > capacity.cpu_millis
            or wanted.gpu_count > capacity.gpu_count,
        }
        reason = next((name for name, failed in checks.items() if failed), None)
        return reason or compat.runtime_id(usable[0])


def apply(core, reference, kind, subject):
    attribute = {"key": "gvisor_asset_hash", "value": str(subject)}
    match kind:
        case "register":
            core.register(subject)
            reference.workers[subject.worker_id] = subject
            reference.lost.discard(subject.worker_id)
        case "delete":
            core.delete(subject)
            reference.workers.pop(subject, None)
        case "lose" if subject in reference.workers and subject not in reference.lost:
            core.deadlines[f"workers/{subject}"] = core.now
            core.advance_clock(POLICY.lease / 1000)
            reference.lost.add(subject)
        case "drain":
            core.decide(drains.drain, pb.DrainWorkerRequest(pool=subject), core.now)
            reference.drained.add(subject)
        case "resume":
            core.decide(drains.resume, pb.ResumeWorkerRequest(pool=subject))
            reference.drained.discard(subject)
        case "block":
            core.decide(blocks.block, pb.BlockRuntimeRequest(attribute=attribute), core.now)
            reference.blocked.add(subject)
        case "unblock":
            core.decide(blocks.unblock, pb.UnblockRuntimeRequest(attribute=attribute), core.now)
            reference.blocked.discard(subject)
        case "restart":
            core.restart(lambda keys: sorted(keys, reverse=subject))


@settings(max_examples=150)
@given(
    st.lists(workers, min_size=3, max_size=6),
    st.lists(changes, min_size=5, max_size=20),
    st.lists(queries, min_size=3, max_size=3),
    st.floats(0, 0.999),
)
def test_the_index_agrees_with_a_plain_scan(fleet, history, queried, chance):
    core, reference = InMemoryCore(), ReferenceFleet()
    for change in [("register", each) for each in fleet] + history:
        apply(core, reference, *change)
        assert [each.id for each in core.fleet.workers.in_order()] == sorted(reference.workers)
        # Repeat the same queries after each change, to expose a stale cache.
        for query in queried:
            response = core.find(query, chance)
            verdicts = {
                key: reference.verdict(each, query) for key, each in reference.workers.items()
            }
            fits = sorted(
                (key, verdict) for key, verdict in verdicts.items() if not verdict.isupper()
            )
            assert sorted((each.worker_id, each.runtime_id) for each in response.candidates) == fits
            rejected = [verdict for verdict in verdicts.values() if verdict.isupper()]
            expected = {reason: rejected.count(reason) for reason in rejected}
            assert count_rejections(response.rejections) == (
                expected if verdicts else {"EMPTY_FLEET": 0}
            )


numbers = st.integers(0, 40) | st.integers(0, 2**60)
signed = numbers | st.integers(-9, -1)


@given(st.lists(st.tuples(st.integers(0, 9), signed, numbers.map(lambda n: n + 1)), max_size=60))
def test_a_bit_sliced_index_agrees_with_plain_comparisons(steps):
    index, values, queried = BitSlicedIndex(), {}, []
    index._MAX_PENDING = 2
    for slot, value, amount in steps:
        index.set(slot, value)
        values[slot] = value
        queried += [amount, max(1, value)]
        for each in queried[:3] + queried[-3:]:
            assert set(index.at_least(each)) == {key for key in values if values[key] >= each}
    assert index.total(BitMap(values)) == sum(max(0, value) for value in values.values())


def test_purging_a_worker_removes_its_index_entries():
    core = InMemoryCore()
    core.register(worker(labels={"host": "h"}, pool="p", sandboxes=[{"sandbox_id": "running"}]))
    core.reserve(pb.ReserveRequest(sandbox_id="box", runtime=runtime()))
    core.advance_clock(POLICY.lease)
    core.advance_clock(POLICY.purge_after)
    fleet = core.fleet
    assert core.keys_except_events() == set()
    assert not fleet.workers.by_label
    assert not fleet.workers.by_pool
    assert not fleet.workers.by_status
    assert not fleet.runtimes.by_id
    assert not fleet.runtimes.by_runtime
    assert not fleet.capacity.by_gpu_model
    assert not fleet.capacity.sandbox_ids("w1")
    assert not fleet.reservations
    assert not fleet.reporters
