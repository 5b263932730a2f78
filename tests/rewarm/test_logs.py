"""What the log lines look like, and whose request id they carry."""

import asyncio
import contextlib
import json
import os
import pty
import subprocess
import sys

import pytest
from structlog.testing import capture_logs

from rewarm._rpc import failures, request_ids
from rewarm.errors import NotFound, Unavailable

HOSTILE = "\x1b[2J\nforged"
SCRIPT = f"""
import structlog
from rewarm._app import logs
from rewarm._rpc import request_ids
logs.configure("info")
with request_ids.Serving([("x-request-id", "mine")]):
    structlog.get_logger().info("drained", reason={HOSTILE!r})
"""


def on_a_terminal(**env):
    ours, theirs = pty.openpty()
    env = os.environ | {"NO_COLOR": ""} | env
    subprocess.run([sys.executable, "-c", SCRIPT], stderr=theirs, env=env, check=True)
    try:
        return os.read(ours, 4096).decode()
    finally:
        os.close(ours)
        os.close(theirs)


def test_logs_are_json_in_a_pipe():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True)
    line = json.loads(done.stderr)
    assert line.pop("timestamp")
    assert line == {"event": "drained", "level": "info", "reason": HOSTILE, "request_id": "mine"}


def test_logs_are_readable_on_a_terminal_which_no_value_steers():
    coloured, plain = on_a_terminal(), on_a_terminal(NO_COLOR="1")
    assert "\x1b[0m" in coloured
    assert "\x1b[2J" not in coloured
    assert plain.split()[1:] == [
        *("[info", "]", "drained"),
        *(f"reason={HOSTILE!r}", "request_id='mine'"),
    ]


def serving(request_id):
    return request_ids.Serving([(request_ids.HEADER, request_id)])


@pytest.mark.parametrize(
    ("given", "is_kept"),
    [("a", True), ("x" * 253, True), ("x" * 254, False), ("a b", False), ("a\n", False)],
)
def test_a_malformed_id_never_reaches_a_log(given, is_kept):
    with serving(given):
        assert request_ids.is_valid(request_ids.current())
        assert (request_ids.current() == given) == is_kept


@contextlib.asynccontextmanager
async def long_lived(start):
    """A task, and a way to ask whom it works for."""
    questions = asyncio.Queue()

    async def answer():
        while True:
            (await questions.get()).set_result(request_ids.current())

    def ask():
        questions.put_nowait(future := asyncio.get_running_loop().create_future())
        return future

    task = start(asyncio.create_task, answer())
    yield ask
    task.cancel()


async def test_a_task_that_outlives_its_call_loses_the_id():
    async with contextlib.AsyncExitStack() as stack:
        with serving("first"):
            ask = await stack.enter_async_context(long_lived(lambda begin, job: begin(job)))
            assert await ask() == "first"
        assert await ask() == ""


async def test_a_task_with_errands_works_for_whoever_waits_for_it():
    errands = request_ids.Errands()
    async with long_lived(errands.start) as ask:
        with serving("checkpoint"), errands.for_this_call():
            with serving("stop"), errands.for_this_call():
                assert await ask() == "stop"
            assert await ask() == "checkpoint"
        assert await ask() == ""


def test_a_flood_of_one_refusal_is_counted_and_hides_no_other():
    refusals, limit = failures.Refusals(), failures.REFUSALS_LOGGED_A_SECOND
    with capture_logs() as lines:
        for _ in range(limit + 7):
            refusals.note("Heartbeat", Unavailable("STORE_UNAVAILABLE", "away"), now=1.1)
        refusals.note("Heartbeat", NotFound("WORKER_NOT_FOUND", "unknown"), now=1.9)
        refusals.note("Heartbeat", Unavailable("STORE_UNAVAILABLE", "away"), now=2.0)
    shown = [
        (each["code"], each.get("skipped_before")) for each in lines if each["log_level"] == "info"
    ]
    assert shown == [*[("UNAVAILABLE", None)] * limit, ("NOT_FOUND", None), ("UNAVAILABLE", 7)]
