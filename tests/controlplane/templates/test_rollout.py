"""Which variants a template gets, which serve, and which go, on a fleet in memory."""

from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rewarm import compat
from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm.errors import AlreadyExists, FailedPrecondition
from rewarm_server.fleet import keys
from rewarm_server.planning import blocks
from rewarm_server.store.edit import Edit
from rewarm_server.templates import builds, prefetches, rollout, status
from rewarm_server.v1.records_pb2 import BlocksRecord, PrefetchRecord
from rewarm_server.workers import drains
from tests.support.builders import (
    GIB,
    count_rejections,
    host_access_fields,
    refused,
    runtime,
    worker,
)
from tests.support.templates import FAILED, PENDING, READY, Site

FEATURES = st.sets(st.sampled_from("abcd"), min_size=1).map(lambda it: ",".join(sorted(it)))
KINDS = st.lists(st.tuples(FEATURES, st.sampled_from(["old", "new"])), min_size=1, max_size=7)


@pytest.fixture
def site():
    return Site()


@settings(derandomize=True, deadline=None)
@given(KINDS)
def test_no_fewer_runtimes_would_cover_the_pool(kinds):
    runtimes = [compat.Runtime.from_proto(runtime(*kind)) for kind in kinds]

    def covers(chosen):
        return all(any(each.restores(stamp) for stamp in chosen) for each in runtimes)

    chosen = rollout.fewest_runtimes(runtimes)
    assert covers(chosen)
    assert not any(map(covers, combinations(runtimes, len(chosen) - 1)))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(KINDS)
def test_workers_that_join_in_any_order_end_with_the_fewest_variants(kinds):
    site = Site()
    site.apply()
    for number, kind in enumerate(kinds):
        site.add(f"w{number}", *kind)
        site.build()
    runtimes = [compat.Runtime.from_proto(runtime(*kind)) for kind in kinds]
    fewest = {each.id for each in rollout.fewest_runtimes(runtimes)}
    assert sorted(variant.runtime_id for variant in site.settle().variants) == sorted(fewest)
    assert len(site.served()) == len(kinds)


def test_one_variant_on_the_oldest_cpu_serves_the_rest(site):
    for name, features in {"new": "a,b,c", "oldest": "a", "other": "a,d"}.items():
        site.add(name, features)
    site.apply()
    site.build()
    assert site.served() == {"new": "oldest", "oldest": "oldest", "other": "oldest"}


def test_each_snapshot_store_gets_a_variant_and_so_does_a_worker_without_one(site):
    for name, store in {
        "a": "s3://one",
        "b": "s3://one",
        "c": "s3://two",
        "d": "",
        "e": "",
    }.items():
        site.add(name, store=store)
    site.apply()
    site.build()
    assert site.served() == {"a": "a", "b": "a", "c": "c", "d": "d", "e": "e"}


def test_only_the_templates_pool_builds_and_serves(site):
    site.add("inside", "a,b", pool="blue")
    site.add("outside", "a")
    site.apply(pool="blue")
    assert site.build().worker_count == 1
    assert site.served() == {"inside": "inside"}
    with refused("INVALID_ARGUMENT"):
        site.ask(pool="default")


def test_an_upgraded_worker_serves_the_old_variant_until_it_has_its_own(site):
    site.add("w", build="old")
    site.apply()
    (old,) = site.build().variants
    site.add("w", build="new", older=["old"])
    assert site.builders() == ["w"]
    assert [it.snapshot_id for it in site.ask().candidates] == [old.snapshot_id]

    (new,) = site.build().variants
    assert new.runtime_id == compat.runtime_id(runtime(build="new"))
    assert site.fleet.templates.unused[old.snapshot_id] > site.now


def test_a_retired_runtime_serves_only_until_the_new_variant_is_ready(site):
    site.add("behind", build="old")
    site.apply()
    site.build()
    site.commit(Edit().put(keys.BLOCKS, BlocksRecord(retirements=[{"build": "old"}])))
    assert site.served() == {"behind": "behind"}

    site.add("ahead", build="new")
    assert site.served() == {"behind": "behind"}
    assert len(site.build().variants) == 1
    assert site.served() == {"ahead": "ahead"}
    assert count_rejections(site.ask(explain=True).rejections) == {"RETIRED": 1}


def test_a_blocked_runtime_gets_no_variant(site):
    site.add("w")
    request = pb.BlockRuntimeRequest(attribute={"key": "gvisor_asset_hash", "value": "new"})
    site.decide(blocks.block, request, site.now)
    assert not site.apply().variants


def test_a_new_version_takes_over_only_once_it_covers_the_old_ones_workers(site):
    site.add("amd", "amd")
    site.add("intel", "intel")
    site.apply("one")
    old = {it.snapshot_id for it in site.build().variants}
    site.apply("two")
    template = site.build(failing=["intel"])
    assert (template.version, template.serving_version) == (2, 1)
    assert template.ready_worker_count == 0
    assert {it.snapshot_id for it in site.ask().candidates} == old

    site.now += 10
    template = site.build()
    assert template.serving_version == 2
    assert [it.version for it in template.variants] == [2, 2]


def test_a_drained_worker_does_not_hold_a_new_version_back(site):
    site.add("amd", "amd")
    site.add("intel", "intel")
    site.apply("one")
    site.build()
    site.apply("two")
    site.build(failing=["intel"])
    site.decide(drains.drain, pb.DrainWorkerRequest(worker_id="intel"), site.now)
    assert site.settle().serving_version == 2


def test_the_last_good_version_gets_variants_for_new_workers(site):
    site.add("amd", "amd")
    site.apply("good")
    site.build()
    site.apply("broken")
    site.build(failing=["amd"])
    site.add("intel", "intel")
    for variant in site.settle().variants:
        if variant.worker_id == "intel":
            site.end(variant, succeeds=variant.version == 1)
    assert site.served() == {"amd": "amd", "intel": "intel"}


def test_a_failed_build_backs_off_and_keeps_its_output(site):
    site.add("w")
    site.apply()
    pauses = []
    for _ in range(11):
        (variant,) = site.build(failing=["w"]).variants
        pauses.append(round(variant.retry_time.ToNanoseconds() / 1e9 - site.now))
        site.now += pauses[-1] - 1
        assert site.builders(FAILED) == ["w"]
        site.now += 1
    assert pauses == [10, 20, 40, 80, 160, 320, 640, 1280, 2560, 3600, 3600]
    assert variant.output == "oops"
    assert site.settle().variants[0].output == "oops"
    assert site.build().variants[0].output == ""


def test_a_build_that_fails_on_the_oldest_cpu_holds_up_no_other(site):
    site.add("oldest", "a")
    site.add("newer", "a,b")
    site.apply()
    site.build(failing=["oldest"])
    assert site.served() == {"newer": "newer"}
    assert count_rejections(site.ask(explain=True).rejections) == {"NO_VARIANT": 1}


def test_a_build_without_capacity_waits_and_says_why(site):
    site.add("w")
    (variant,) = site.apply(spec={"image": "a", "resources": {"memory_bytes": 9 * GIB}}).variants
    assert variant.state == PENDING
    assert "memory_bytes" in variant.error


@pytest.mark.parametrize(
    "error", [AlreadyExists("SANDBOX_EXISTS", "x"), FailedPrecondition("SANDBOX_NOT_RUNNING", "x")]
)
def test_a_build_that_the_fleet_interrupts_does_not_count_as_failed(site, error):
    site.add("w")
    site.apply()
    for _ in range(10):
        (variant,) = site.settle().variants
        assert not site.template.is_failing
        site.commit(builds.fail(site.fleet, variant.snapshot_id, error, "", site.now))
        assert site.builders(PENDING) == ["w"]
        site.now += 30
    (variant,) = site.build(failing=["w"]).variants
    assert variant.retry_time.seconds == site.now + 10
    assert site.template.is_failing


def test_only_a_few_failed_builds_keep_their_output(site):
    names = [f"w{number}" for number in range(12)]
    for name in names:
        site.add(name, store="")
    site.apply()
    assert sum(bool(it.output) for it in site.build(failing=names).variants) == 8


def test_a_new_version_takes_over_from_one_that_has_the_most_variants(site, monkeypatch):
    monkeypatch.setattr(rollout, "MAX_VARIANTS", 2)
    for name in "abc":
        site.add(name, store="")
    site.apply("one")
    assert "reached the limit" in site.build().warnings[0]
    # The next version is then built for other workers than this one was.
    site.decide(drains.drain, pb.DrainWorkerRequest(worker_id="a"), site.now)
    site.apply("two")
    site.commit(Edit().delete(keys.drain(worker_id="a")))
    assert site.build().serving_version == 2
    assert site.served() == {"b": "b", "c": "c"}


def test_at_the_most_variants_a_failed_build_is_still_retried(site, monkeypatch):
    monkeypatch.setattr(rollout, "MAX_VARIANTS", 2)
    for name in "abc":
        site.add(name, store="")
    site.apply()
    site.build(failing=["b"])
    site.now += 10
    assert site.builders() == ["b"]


def test_a_worker_that_lists_no_snapshot_format_breaks_no_decision(site):
    request = worker("w", runtime(), **host_access_fields("s3://one"))
    request.capabilities[:], request.snapshot_formats[:] = protocol.CAPABILITIES, ()
    site.register(request)
    site.apply()
    assert site.builders() == ["w"]


def fetch(site, worker_id, variant):
    record = PrefetchRecord(fetched_snapshot_ids=[variant.snapshot_id])
    site.commit(Edit().put(keys.PREFETCHES + worker_id, record))


def test_a_damaged_variant_is_left_to_the_workers_that_have_an_intact_copy(site):
    for name in "ab":
        site.add(name)
    site.apply()
    (variant,) = site.build().variants
    for name in "ab":
        fetch(site, name, variant)
    site.commit(builds.record_damage(site.fleet, variant.snapshot_id, "b", "bad", site.now))
    assert site.served() == {"a": "a"}
    site.build()
    assert site.served() == {"a": "a", "b": "b"}

    site.commit(Edit().delete(keys.PREFETCHES + "a"))
    assert site.served() == {"a": "b", "b": "b"}
    assert site.builders(READY) == ["b"]


def test_a_worker_that_lacks_a_variant_is_called_before_any_is_refreshed(site):
    for name in "abcd":
        site.add(name)
    site.apply()
    (variant,) = site.build().variants
    for name in "abc":
        fetch(site, name, variant)
    wanted, stale = prefetches.list_wanted(site.fleet), site.fleet.workers.all_slots
    due = prefetches.choose_due(site.fleet, wanted, stale, 2, 0.5)
    assert [it.id for it in due] == ["d", "b"]


def test_a_variant_outlasts_a_restart_of_its_workers_but_not_their_removal(site):
    site.add("amd", "amd")
    site.add("intel", "intel")
    site.apply()
    site.build()
    site.delete("amd")
    site.settle()
    site.now += rollout.IDLE_SECONDS
    assert site.builders(READY) == ["amd", "intel"]
    site.now += 1
    assert site.builders(READY) == ["intel"]


def test_a_pool_that_is_scaled_to_zero_keeps_its_variant(site):
    site.add("w")
    site.apply()
    site.build()
    site.delete("w")
    site.settle()
    site.now += 100 * rollout.IDLE_SECONDS
    assert "no READY rewarm-worker" in site.settle().warnings[0]
    site.add("next")
    assert site.served() == {"next": "w"}


def test_workers_that_have_fetched_their_variant_rank_first_and_count_as_ready(site):
    for name in "abc":
        site.add(name)
    site.apply()
    (variant,) = site.build().variants
    assert site.ask().candidates[0].worker_id == "a"
    fetch(site, "c", variant)
    assert site.ask().candidates[0].worker_id == "c"
    site.restart()
    assert site.ask().candidates[0].worker_id == "c"
    assert site.settle().ready_worker_count == 1


def test_a_reservation_names_the_variant_and_takes_the_templates_resources(site):
    site.add("w", "a,b")
    site.add("oldest", "a")
    site.apply(spec={"image": "a", "resources": {"memory_bytes": GIB}})
    (variant,) = site.build().variants
    request = pb.ReserveRequest(sandbox_id="box", template_id="py", worker_id="w")
    reservation = site.reserve(request)
    assert reservation.snapshot_id == variant.snapshot_id
    assert reservation.sandbox_runtime.runtime.id == variant.runtime_id
    assert reservation.resources[:2] == (500, GIB)
    site.apply("another version")
    site.build()
    assert site.reserve(request) == reservation


def test_a_cold_reservation_needs_allow_cold_start(site):
    site.add("w")
    site.apply()
    with refused("FAILED_PRECONDITION", "NO_COMPATIBLE_WORKER"):
        site.reserve(pb.ReserveRequest(sandbox_id="box", template_id="py"))
    request = pb.ReserveRequest(sandbox_id="box", template_id="py", allow_cold_start=True)
    assert "no ready variant" in site.reserve(request).cold_reason


def test_a_plan_counts_the_workers_that_stay_warm(site):
    for name in "ab":
        site.add(name)
    site.apply()
    site.build()
    fleet, nothing = site.fleet, site.fleet.workers.slots_of([])
    removal = status.forecast(fleet, site.template, fleet.workers.slots_of("a"), nothing)
    assert (removal.workers_before, removal.workers_after) == (2, 1)
    offers = fleet.runtimes.offers_of(fleet.runtimes.by_id)
    assert status.forecast(fleet, site.template, nothing, offers).workers_after == 0
    assert status.forecast(fleet, site.template, nothing, nothing) is None


def test_a_plan_says_when_the_workers_that_remain_have_no_variant_yet(site):
    site.add("old", "amd")
    site.apply()
    site.build()
    site.add("new", "intel")
    slots_of = site.fleet.workers.slots_of
    for removed, is_interrupted in ((["old"], True), (["old", "new"], False)):
        impact = status.forecast(site.fleet, site.template, slots_of(removed), slots_of([]))
        assert impact.is_interrupted == is_interrupted


def test_a_worker_that_takes_no_snapshots_neither_builds_nor_counts(site):
    site.add("unable", build="old", lacks=["checkpoints"])
    site.add("w")
    assert site.apply().worker_count == 1
    assert site.builders() == ["w"]
