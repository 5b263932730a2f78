"""Runs one round of every fault, and shows that the checker detects violations."""

import os
import pickle

import pytest

from tests.chaos import checker, deployments, minimums, run, tampering
from tests.chaos.history import History
from tests.conftest import require_program, skip_or_fail


def kinds(violations):
    return {violation.kind for violation in violations}


# This is one test, because each test process would otherwise need its own run to tamper with.
@pytest.mark.timeout(900)
async def test_three_replicas_pass_and_tampered_histories_fail(tmp_path, subtests):
    require_program("redis-server")
    history = await run.on_redis(tmp_path, seed=1, seconds=0)
    assert checker.check(history) == []
    assert minimums.shortfalls(minimums.tally(history)) == []

    recorded = pickle.dumps(history)
    for kind, edit in tampering.PLANTS:
        with subtests.test(edit.__name__):
            edit(tampered := pickle.loads(recorded))
            assert kinds(checker.check(tampered)) == {kind}

    with subtests.test("a run without a duplicate is reported as too little"):
        quiet = History(event for event in history if event.name not in ("launch", "stop"))
        assert kinds(minimums.shortfalls(minimums.tally(quiet))) == {"too-little"}


async def test_the_embedded_store_survives_a_full_disk(tmp_path):
    if os.geteuid():
        skip_or_fail("a tmpfs needs root")
    history = await run.on_a_small_disk(tmp_path, seed=1, seconds=0)
    assert checker.check(history) == []
    assert minimums.shortfalls(minimums.tally(history)) == []


async def test_a_server_with_planted_bugs_is_caught(tmp_path):
    bugs = {"incompatible", "lost-write", "overbooked", "placed-twice", "leaked-enrollment"}

    async def only_load(act):
        await act.wait_for_progress(writes=150)

    async with deployments.embedded(tmp_path, bugs, small_disk=False) as deployment:
        history = await run.Run(deployment, 1, 0, [only_load], timeout=1, gpus=10_000).play(
            tmp_path
        )
    assert kinds(checker.check(history)) == bugs
