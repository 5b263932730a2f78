"""One round of every fault, and proof that the checker would have noticed."""

import os
import pickle

import pytest

from tests.chaos import checker, effort, run, stages, tampering
from tests.chaos.history import History
from tests.conftest import program, unmet


def kinds(violations):
    return {each.kind for each in violations}


# One test, since each test process would otherwise need a run of its own to tamper with.
@pytest.mark.timeout(400)
async def test_three_replicas_survive_and_a_tampered_history_does_not(tmp_path, subtests):
    program("redis-server")
    history = await run.on_redis(tmp_path, seed=1, seconds=0)
    assert checker.check(history) + effort.shortfalls(effort.tally(history)) == []

    recorded = pickle.dumps(history)
    for kind, edit in tampering.PLANTS:
        with subtests.test(edit.__name__):
            edit(tampered := pickle.loads(recorded))
            assert kinds(checker.check(tampered)) == {kind}

    with subtests.test("a run without a duplicate means too little"):
        quiet = History(each for each in history if each.name not in ("launch", "stop"))
        assert kinds(effort.shortfalls(effort.tally(quiet))) == {"too-little"}


async def test_the_embedded_store_survives_a_full_disk(tmp_path):
    if os.geteuid():
        unmet("a tmpfs needs root")
    history = await run.on_a_small_disk(tmp_path, seed=1, seconds=0)
    assert checker.check(history) + effort.shortfalls(effort.tally(history)) == []


async def test_a_server_with_planted_bugs_is_caught(tmp_path):
    bugs = {"incompatible", "lost-write", "overbooked", "placed-twice", "leaked-enrollment"}

    async def only_load(this):
        await this.progress(writes=150)

    async with stages.embedded(tmp_path, bugs, small_disk=False) as stage:
        history = await run.Run(stage, 1, 0, [only_load], patience=1).play(tmp_path)
    assert kinds(checker.check(history)) == bugs
