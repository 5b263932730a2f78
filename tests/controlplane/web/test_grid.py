import random
from collections import Counter

import pytest

from rewarm import v1 as pb
from rewarm.compat import Runtime
from rewarm.simulate import fleet as simulated
from rewarm_server.planning import blocks
from rewarm_server.snapshots.entries import ANYWHERE, SnapshotCounts
from rewarm_server.time_slicing import TimeSlicer
from rewarm_server.web import grid
from tests.support.builders import count_rejections, runtime, sandbox, worker
from tests.support.core import InMemoryCore


async def column_for(core, need):
    counts = SnapshotCounts(Runtime.from_proto(need), Counter([ANYWHERE]))
    return await grid.build_column(core.fleet, counts, TimeSlicer())


def mixed_fleet(seed):
    rng, core = random.Random(seed), InMemoryCore()
    conditions = [{}] * 4 + [
        {"unhealthy_reason": "hot"},
        {"cold_only_reason": "rootless"},
        {"capacity": {"max_sandboxes": 1}, "sandboxes": [sandbox("s")], "report_sequence": 1},
    ]
    for number in range(120):
        if number == 20:
            core.advance_clock(31)
        request = simulated.build_worker(rng.randrange(20))
        request.MergeFrom(pb.RegisterWorkerRequest(**rng.choice(conditions)))
        request.worker_id, request.pool = f"w{number}", rng.choice("pq")
        core.register(request)
    blocked = simulated.build_worker(seed).default_runtime.compat_version.attributes[2]
    core.decide(blocks.block, pb.BlockRuntimeRequest(attribute=blocked), core.now)
    return core


async def test_the_cells_agree_with_find_restore_candidates():
    seen = set()
    for seed in (0, 1):
        core = mixed_fleet(seed)
        groups = await grid.group_workers(core.fleet, "", None, TimeSlicer())
        assert sum(len(group.slots) for group in groups) == 120
        for need in (simulated.build_worker(number).default_runtime for number in range(8)):
            request = pb.FindRestoreCandidatesRequest(runtime=need, limit=1000, explain=True)
            response, totals = core.find(request), Counter()
            fitting = {candidate.worker_id for candidate in response.candidates}
            for group in groups:
                cell = grid.build_cell(core.fleet, group, await column_for(core, need))
                members = {member.id for member in core.fleet.workers.in_slots(group.slots)}
                assert cell.fitting == len(members & fitting)
                assert cell.fitting + sum(count_rejections(cell.rejections).values()) == len(
                    members
                )
                totals.update(count_rejections(cell.rejections))
            assert totals == count_rejections(response.rejections)
            seen |= totals.keys()
    assert seen >= {"CPU_FEATURES", "BLOCKED", "COLD_ONLY", "LOST", "UNHEALTHY", "NO_ROOM"}


@pytest.mark.parametrize(
    ("nearest_to", "order"),
    [(None, ["sick", "arm0", "fits", "near"]), (runtime("avx"), ["fits", "near", "arm0", "sick"])],
)
async def test_groups_come_worst_first_or_nearest_first(nearest_to, order):
    core, arm = InMemoryCore(), runtime(architecture="arm64")
    core.register(worker("fits", pool="a"))
    core.register(worker("near", runtime("sse"), pool="b"))
    core.register(worker("sick", runtime(sandbox_class="microvm"), unhealthy_reason="hot"))
    for number in range(2):
        core.register(worker(f"arm{number}", arm))
    need = nearest_to and Runtime.from_proto(nearest_to)
    groups = await grid.group_workers(core.fleet, "", need, TimeSlicer())
    assert [group.example.id for group in groups] == order


async def test_a_worker_that_reuses_a_slot_is_not_counted_in_the_old_group():
    core = InMemoryCore()
    core.register(worker("gone"))
    (group,) = await grid.group_workers(core.fleet, "", None, TimeSlicer())
    core.delete("gone")
    core.register(worker("other", other := runtime(build="other")))
    cell = grid.build_cell(core.fleet, group, await column_for(core, other))
    assert cell.fitting == 0
    assert cell.partial == 0
    assert cell.rejections == []
