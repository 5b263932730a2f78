"""Which workers keep a template's standbys, and which of them a start goes to."""

import pytest

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm_server.fleet import keys
from rewarm_server.rpc import redaction
from rewarm_server.sandboxes import launch_plan
from rewarm_server.store.edit import Edit
from rewarm_server.templates import standbys
from rewarm_server.v1.records_pb2 import BlocksRecord, StandbyRecord
from tests.support.templates import Site

GIB = 2**30


def build_site(count, **memory_gib):
    site = Site()
    for name, size in memory_gib.items():
        lacks = [protocol.STANDBYS] if name == "old" else []
        site.add(name, lacks=lacks, capacity={"cpu_millis": 8000, "memory_bytes": size * GIB})
    site.apply(standby_count=count, spec={"image": "python", "resources": {"memory_bytes": GIB}})
    site.build()
    return site


def shares(site):
    assigned = standbys.assign(site.fleet).items()
    return {name: sum(it.count for it in wanted.values()) for name, wanted in assigned}


def report(site, worker_id, count, error=""):
    snapshot_id = site.template.variants[0].snapshot_id
    record = StandbyRecord(ready_counts={snapshot_id: count}, errors={snapshot_id: error})
    site.commit(Edit().put(keys.STANDBYS + worker_id, record))


@pytest.mark.parametrize(
    ("count", "memory_gib", "expected"),
    [
        (0, {"a": 8}, {}),
        (4, {"a": 8, "b": 8}, {"a": 2, "b": 2}),
        (6, {"a": 8, "b": 1}, {"a": 5, "b": 1}),
        (1000, {"a": 2, "b": 3}, {"a": 2, "b": 3}),
        (2, {"a": 8, "old": 8}, {"a": 2}),
    ],
)
def test_standbys_are_spread_over_the_free_memory_of_capable_workers(count, memory_gib, expected):
    assert shares(build_site(count, **memory_gib)) == expected


def test_standbys_stay_where_they_are_and_a_new_count_builds_nothing():
    site = build_site(1, a=8, b=8, c=8)
    other = min({"a", "b", "c"} - shares(site).keys())
    report(site, other, 0, "it broke")
    assert shares(site) == {other: 1}
    described = site.settle()
    assert described.warnings == [f'worker "{other}" cannot restore a standby: it broke']
    redaction.redact(described)
    assert described.warnings == [f'worker "{other}" cannot restore a standby: {redaction.HIDDEN}']
    assert site.apply(standby_count=3, spec=site.template.wanted.spec).version == 1
    assert shares(site) == {"a": 1, "b": 1, "c": 1}


def test_a_retired_runtime_keeps_no_standbys_although_it_still_serves():
    site = build_site(1, a=8)
    site.commit(Edit().put(keys.BLOCKS, BlocksRecord(retirements=[{"build": "new"}])))
    assert site.served() == {"a": "a"}
    assert shares(site) == {}


def test_each_start_counts_on_another_standby():
    site = build_site(3, **dict.fromkeys("abcdefgh", 8))
    report(site, "c", 1)
    report(site, "f", 2)

    def start(name, **fields):
        request = pb.CreateSandboxRequest(sandbox_id=name, template_id="py", **fields)
        placed = launch_plan.place(
            site.fleet, launch_plan.LaunchPlan(request, None, []), site.now, 0
        )
        site.commit(placed.edit)
        return placed.worker_id, site.settle().ready_standby_count

    assert start("larger", spec={"resources": {"memory_bytes": 2 * GIB}}) == ("a", 3)
    assert start("excluded", exclude_worker_ids=["c", "f"]) == ("a", 3)
    assert [start(name) for name in "wxyz"] == [("c", 2), ("f", 1), ("f", 0), ("a", 0)]
