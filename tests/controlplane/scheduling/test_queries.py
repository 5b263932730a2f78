"""FindRestoreCandidates and its batch form."""

from collections import Counter

import pytest

from rewarm import compat
from rewarm import v1 as pb
from tests.support.builders import (
    GIB,
    candidate_ids,
    count_rejections,
    refused,
    runtime,
    sandbox,
    worker,
)

FLEET = {
    "small": {"capacity": {"cpu_millis": 1000, "memory_bytes": GIB}, "labels": {"zone": "a"}},
    "busy": {"sandboxes": [sandbox("x", cpu_millis=3500, memory_bytes=GIB)], "pool": "p"},
    "gpu": {"capacity": {"gpu_count": 2, "gpu_type": "A100"}, "labels": {"zone": "a", "ssd": "1"}},
    "virtual": {"capacity": {"gpu_virtualized": True}},
    "full": {"capacity": {"cpu_millis": 9000, "max_sandboxes": 1}, "sandboxes": [sandbox("y")]},
}


@pytest.mark.parametrize(
    ("filters", "expected", "detail"),
    [
        ({}, ["busy", "gpu", "small", "virtual"], "max_sandboxes"),
        ({"resources": {"cpu_millis": 500}}, ["busy", "small"], "cpu_millis: 500 wanted"),
        ({"resources": {"cpu_millis": 501}}, ["small"], "cpu_millis: 501 wanted"),
        ({"resources": {"memory_bytes": 7 * GIB}}, ["busy"], "memory_bytes"),
        ({"resources": {"gpu_count": 2, "gpu_type": "a100"}}, ["gpu"], "gpu_type"),
        ({"resources": {"gpu_count": 3}}, [], "gpu_count: 3 wanted"),
        ({"resources": {"gpu_count": 1, "gpu_type": "h100"}}, [], '"h100"'),
        (
            {"resources": {"gpu_count": 8, "gpu_type": "h100", "gpu_virtualized": True}},
            ["virtual"],
            "virtual",
        ),
        ({"pool": "p"}, ["busy"], 'not in pool "p"'),
        ({"labels": {"zone": "a", "ssd": "1"}}, ["gpu"], 'ssd="1"'),
        ({"exclude_worker_ids": ["gpu", "unknown"]}, ["busy", "small", "virtual"], "excluded"),
    ],
    ids=str,
)
def test_each_filter_selects_its_workers_and_explains_the_rest(client, filters, expected, detail):
    for worker_id, fields in FLEET.items():
        client.register_worker(worker(worker_id, **fields))
    assert candidate_ids(client, **filters) == expected
    rejections = client.find_restore_candidates(
        runtime=runtime(), explain=True, **filters
    ).rejections
    assert sum(count_rejections(rejections).values()) == len(FLEET) - len(expected)
    assert any(detail in rejection.detail for rejection in rejections)


def test_the_matching_runtime_is_named_and_the_default_wins_a_tie(client):
    default, wider = runtime("avx,a"), runtime("avx,a,b")
    client.register_worker(worker(default=default, restorable=[wider], address="host:1"))
    for required, match in ((runtime("avx"), default), (runtime("b"), wider)):
        response = client.find_restore_candidates(runtime=required)
        expected = pb.Candidate(
            worker_id="w1", address="host:1", runtime_id=compat.runtime_id(match)
        )
        assert list(response.candidates) == [expected]
        assert list(response.rejections) == []


def test_holders_rank_first_and_ties_are_spread(client):
    for number in range(20):
        client.register_worker(worker(f"w{number}"))
    client.create_snapshot(snapshot_id="s", worker_id="w7", holder_worker_ids=["w3", "gone"])
    batch = client.batch_find_restore_candidates(requests=[{"snapshot_id": "s"}] * 1000)
    rankings = [
        [candidate.worker_id for candidate in result.candidates] for result in batch.results
    ]
    assert all(len(set(ranking)) == 10 and set(ranking[:2]) == {"w3", "w7"} for ranking in rankings)
    third = Counter(ranking[2] for ranking in rankings)
    assert len(third) == 18
    assert max(third.values()) < 150


def test_the_detail_comes_from_the_closest_runtime(client):
    client.register_worker(worker("far", runtime(sandbox_class="microvm"), [runtime(build="old")]))
    client.register_worker(
        worker("near", runtime(build="old"), [runtime("sse"), runtime("avx,sse")])
    )
    attribute, features = client.find_restore_candidates(runtime=runtime("avx,mpx")).rejections
    assert attribute.worker_ids == ["far"]
    assert attribute.attribute == "gvisor_asset_hash"
    assert attribute.detail == 'gvisor_asset_hash: the snapshot has "new", the worker has "old"'
    assert features.worker_ids == ["near"]
    assert features.detail == "the worker lacks CPU features: mpx"


def test_rare_causes_are_merged_and_the_counts_still_add_up(client):
    for number in range(30):
        client.register_worker(worker(f"w{number}", runtime(build=f"b{number}")))
    rejections = client.find_restore_candidates(runtime=runtime()).rejections
    assert len(rejections) == 6
    assert count_rejections(rejections) == {"ATTRIBUTE": 30}


def test_an_empty_fleet_has_its_own_rejection_reason(client):
    assert count_rejections(client.find_restore_candidates(runtime=runtime()).rejections) == {
        "EMPTY_FLEET": 0
    }


def test_a_batch_answers_in_order_and_one_unknown_snapshot_fails_alone(client):
    client.register_worker(worker())
    client.create_snapshot(snapshot_id="s", worker_id="w1")
    requests = [{"snapshot_id": "s"}, {"snapshot_id": "unknown"}, {"runtime": runtime(build="old")}]
    fits, unknown, misses = client.batch_find_restore_candidates(requests=requests).results
    assert [candidate.worker_id for candidate in fits.candidates] == ["w1"]
    assert unknown.error.code == 5
    assert unknown.error.reason == "SNAPSHOT_NOT_FOUND"
    assert count_rejections(misses.rejections) == {"ATTRIBUTE": 1}
    with refused("NOT_FOUND"):
        client.find_restore_candidates(snapshot_id="unknown")


def test_results_beyond_a_batchs_size_limit_are_errors(client):
    for number in range(30):
        client.register_worker(worker(f"{number:0253}", address="a" * 512))
    results = client.batch_find_restore_candidates(
        requests=[{"runtime": runtime(), "limit": 30}] * 1000
    ).results
    assert len(results) == 1000
    assert len(results[0].candidates) == 30
    assert results[-1].error.reason == "BATCH_TOO_LARGE"
