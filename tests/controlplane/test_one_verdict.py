"""On random fleets, all that says where a snapshot restores agrees with a plain oracle."""

import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest

from rewarm import compat
from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm.errors import FailedPrecondition
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.planning import blocks, coverage, sandboxes
from rewarm_server.sandboxes import launch_plan
from rewarm_server.scheduling import queries, reservations
from rewarm_server.snapshots import entries, stamping
from rewarm_server.snapshots.catalog import Catalog
from rewarm_server.store.sqlite import SqliteStore
from rewarm_server.time_slicing import TimeSlicer
from rewarm_server.web import grid
from rewarm_server.workers import drains
from tests.support.builders import hosting, location, reasons, runtime, sandbox, worker
from tests.support.core import POLICY, Core

# A runtime is a build and a string of one-letter CPU features.
RUNTIMES = [(build, features) for build in ("old", "new") for features in ("a", "ab")]
STORES = [("", ""), ("", "x"), ("s3://b", ""), ("file:///ü s", ""), *[("file:///ü s", "x")] * 2]
STORES += [("file:///ü s", "y")]
WORKER_IDS = [f"w{number}" for number in range(8)]


def as_proto(described):
    return runtime(",".join(described[1]), described[0])


def id_of(described):
    return compat.runtime_id(as_proto(described))


def restores(offered, needed):
    return offered[0] == needed[0] and set(offered[1]) >= set(needed[1])


@dataclass(frozen=True)
class Worker:
    id: str
    pool: str
    runtimes: list
    store: tuple | None
    """None for a worker of someone else's."""
    formats: list
    trouble: str
    sandboxes: dict

    @classmethod
    def random(cls, chance, worker_id):
        runtimes = chance.sample(RUNTIMES, chance.randint(1, 3))
        running = [each for each in RUNTIMES if any(restores(it, each) for it in runtimes)]
        return cls(
            worker_id,
            chance.choice("pq"),
            runtimes,
            chance.choice([None, *STORES]),
            chance.choice([[], [1, 2], [1, 2], [2]]),
            chance.choice([""] * 7 + ["lost", "drained", "unhealthy", "cold-only"]),
            {f"{worker_id}-{n}": chance.choice(running) for n in range(chance.randrange(3))},
        )

    def request(self):
        default, *restorable = map(as_proto, self.runtimes)
        return worker(
            self.id,
            default,
            restorable,
            pool=self.pool,
            snapshot_formats=self.formats,
            unhealthy_reason="hot" if self.trouble == "unhealthy" else "",
            cold_only_reason="rootless" if self.trouble == "cold-only" else "",
            sandboxes=[sandbox(key, id_of(each)) for key, each in self.sandboxes.items()],
            **(hosting(*self.store) if self.store else {}),
        )


@dataclass(frozen=True)
class Snapshot:
    id: str
    runtime: tuple
    store: tuple | None
    """None unless rewarm-worker took it."""
    format: int
    holders: list
    local_only: bool

    @classmethod
    def random(cls, chance, snapshot_id):
        store, holders = chance.choice([None, *STORES]), chance.sample(WORKER_IDS, 2)
        local_only = chance.random() < (0.5 if store and not store[0] else 0.2)
        needed = chance.choice(RUNTIMES)
        return cls(snapshot_id, needed, store, chance.randrange(3), holders, local_only)

    def request(self):
        return pb.CreateSnapshotRequest(
            snapshot_id=self.id,
            holder_worker_ids=self.holders,
            local_only=self.local_only,
            location=location(self.store[0], self.id) if self.store else "s3://b/opaque",
            store_id=self.store[1] if self.store else "",
            format=self.format,
        )


def suits(worker, snapshot, blocked):
    """The oracle: whether the worker could restore the snapshot if it were ready."""
    usable = [each for each in worker.runtimes if each[0] != blocked]
    if worker.trouble == "cold-only" or not any(restores(it, snapshot.runtime) for it in usable):
        return False
    if snapshot.local_only and worker.id not in snapshot.holders:
        return False
    if not (worker.store and snapshot.store):
        return True
    (url, store_id), (needed_url, needed_id) = worker.store, snapshot.store
    has_store = url == needed_url != "" and (store_id == needed_id or "" in (store_id, needed_id))
    reads_format = (snapshot.format or 1) in (worker.formats or [1])
    return reads_format and (snapshot.local_only or has_store)


class World:
    """The oracle's workers and snapshots, and the server's view of the same."""

    def __init__(self, workers, snapshots, blocked):
        self.workers, self.snapshots, self.blocked = workers, snapshots, blocked
        core = Core()
        for each in workers:
            core.register(each.request())
        core.now += POLICY.lease + 1
        for each in workers:
            if each.trouble != "lost":
                core.heartbeat(each.id, unhealthy_reason=each.request().unhealthy_reason)
            if each.trouble == "drained":
                core.decide(drains.drain, pb.DrainWorkerRequest(worker_id=each.id), core.now)
        core.pass_time(0)
        attribute = {"key": "gvisor_asset_hash", "value": blocked}
        core.decide(blocks.block, pb.BlockRuntimeRequest(attribute=attribute), core.now)
        self.fleet = core.fleet

    def expected(self, snapshot):
        ready = (each for each in self.workers if not each.trouble)
        return {each.id for each in ready if suits(each, snapshot, self.blocked)}

    def find(self, need, **fields):
        answer, request = pb.FindRestoreCandidatesResponse(), pb.FindRestoreCandidatesRequest
        queries.answer(self.fleet, request(limit=100, explain=True, **fields), need, 0, answer)
        return answer

    def candidates(self, need, **fields):
        return {each.worker_id for each in self.find(need, **fields).candidates}

    def accepted_by(self, decide):
        """The workers for which a decision that names them is no refusal."""
        accepted = set()
        for each in self.workers:
            try:
                decide(each.id)
                accepted.add(each.id)
            except FailedPrecondition:
                pass
        return accepted


def check_placements(world, snapshot, need):
    def reserve(worker_id):
        request = pb.ReserveRequest(sandbox_id="new", snapshot_id=snapshot.id, worker_id=worker_id)
        reservations.reserve(world.fleet, reservations.ReserveSpec(request, need), 0, 0)

    def create(worker_id):
        request = pb.CreateSandboxRequest(
            sandbox_id="new", snapshot_id=snapshot.id, worker_id=worker_id
        )
        files = Location.parse(snapshot.request().location)
        plan = launch_plan.LaunchPlan(
            request, launch_plan.RestoreSource(need, files, pb.Resources()), []
        )
        launch_plan.place(world.fleet, plan, 0, 0)

    expected = world.expected(snapshot)
    assert world.candidates(need) == expected
    assert sum(reasons(world.find(need).rejections).values()) == len(world.workers) - len(expected)
    # As `rewarm explain` asks.
    assert {each for each in WORKER_IDS if world.candidates(need, worker_id=each)} == expected
    assert world.accepted_by(reserve) == expected
    if snapshot.store:
        callable_ids = {each.id for each in world.workers if each.store}
        assert world.accepted_by(create) == expected & callable_ids


async def check_overviews(world, counts):
    """Check coverage, which also gives the page's counts and the metrics, and the page's grid."""
    ours = [each for each in world.snapshots if id_of(each.runtime) == counts.runtime.id]
    expected = [world.expected(each) for each in ours]
    for_any, for_all = set.union(*expected), set.intersection(*expected)
    row = coverage.of_runtime(world.fleet, counts)
    assert row.snapshot_count == len(ours)
    assert row.worker_count == len(for_any)
    assert row.stranded_count == sum(len(each) == 0 for each in expected)
    assert row.single_worker_count == sum(len(each) == 1 for each in expected)
    column = await grid.column(world.fleet, counts, TimeSlicer())
    for group in await grid.groups(world.fleet, "", None, TimeSlicer()):
        members = {each.id for each in world.fleet.workers.among(group.slots)}
        cell = grid.cell(world.fleet, group, column)
        assert cell.fitting == len(members & for_any)
        assert cell.partial == len(members & for_any - for_all)
        assert sum(reasons(cell.against).values()) == len(members - for_any)


def check_plan(world, needs, snapshot_counts, chance):
    """Compare a plan with the candidates of a fleet that has really been changed so."""
    gone = chance.sample(WORKER_IDS, chance.randrange(3))
    pools = chance.choice([[], [], [world.workers[0].pool]])
    retired = chance.sample(chance.choice(world.workers).runtimes, chance.randrange(2))
    change = pb.PlanChangeRequest(
        remove_worker_ids=gone, remove_pools=pools, retire_runtime_ids=map(id_of, retired)
    )
    left = {
        each.id: replace(each, runtimes=kept)
        for each in world.workers
        if (kept := [it for it in each.runtimes if it not in retired])
        and not (each.id in gone or each.pool in pools)
    }
    after = World(list(left.values()), world.snapshots, world.blocked)

    def live(fleet, snapshot):
        found = (each for each in fleet.workers if each.trouble != "lost")
        return {
            each.id for each in found if suits(replace(each, trouble=""), snapshot, fleet.blocked)
        }

    stranded = Counter(
        id_of(each.runtime)
        for each in world.snapshots
        if live(world, each) - live(after, each) and not after.candidates(needs[each.id])
    )
    plan = coverage.plan(coverage.impacts(world.fleet, snapshot_counts, change))
    assert Counter({row.runtime_id: row.stranded_count for row in plan.runtimes}) == stranded
    assert plan.stranded_count == stranded.total()
    before, then = (
        {it.runtime.id: coverage.of_runtime(each.fleet, it).worker_count for it in snapshot_counts}
        for each in (world, after)
    )
    for row in plan.runtimes:
        assert row.workers_before == before[row.runtime_id]
        assert row.workers_after == then[row.runtime_id]

    stuck = {
        sandbox_id
        for each in world.workers
        for sandbox_id, needed in each.sandboxes.items()
        if each.id not in left or not any(restores(it, needed) for it in left[each.id].runtimes)
    }
    hits = sandboxes.hits(world.fleet, change)
    listed = {each.sandbox_id for each in sandboxes.plan(hits).sandboxes}
    # Of a runtime that no worker has, the server knows only the id, and errs towards listing.
    known = {runtime for each in world.workers for runtime in each.runtimes}
    unknown = {
        key for each in world.workers for key, it in each.sandboxes.items() if it not in known
    }
    assert listed >= stuck
    assert listed - unknown == stuck - unknown


@pytest.fixture
async def catalog(tmp_path):
    store = SqliteStore(tmp_path / "store.sqlite3")
    yield Catalog(store, "default", lambda: 0)
    await store.close()


@pytest.mark.parametrize("seed", range(40))
async def test_every_answer_is_the_oracles(seed, catalog):
    chance = random.Random(seed)
    workers = [Worker.random(chance, each) for each in WORKER_IDS]
    snapshots = [Snapshot.random(chance, f"s{number}") for number in range(chance.randint(2, 16))]
    world = World(workers, snapshots, blocked=chance.choice(["old", "none", "none"]))
    for each in snapshots:
        stamp = NamedRuntime.from_proto(as_proto(each.runtime))
        record = stamping.new_record(each.request(), stamp, 0)
        await catalog.commit(each.id, entries.creation("default", record, stamp.runtime, 0))
    needs, snapshot_counts = (
        await catalog.requirements([each.id for each in snapshots]),
        await catalog.snapshot_counts(),
    )

    assert {each.runtime.id for each in snapshot_counts} == {
        id_of(each.runtime) for each in snapshots
    }
    for each in snapshots:
        check_placements(world, each, needs[each.id])
    for counts in snapshot_counts:
        await check_overviews(world, counts)
    for _ in range(5):
        check_plan(world, needs, snapshot_counts, chance)
