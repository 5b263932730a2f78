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
    primary, secondary = pty.openpty()
    env = os.environ | {"NO_COLOR": ""} | env
    subprocess.run([sys.executable, "-c", SCRIPT], stderr=secondary, env=env, check=True)
    try:
        return os.read(primary, 4096).decode()
    finally:
        os.close(primary)
        os.close(secondary)


def test_logs_are_json_in_a_pipe():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True)
    line = json.loads(result.stderr)
    assert line.pop("timestamp")
    assert line == {"event": "drained", "level": "info", "reason": HOSTILE, "request_id": "mine"}


def test_logs_on_a_terminal_are_readable_and_escape_control_characters():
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


def test_a_flood_of_one_failure_is_rate_limited_and_hides_no_other():
    failure_log, limit = failures.FailureLog(), failures.MAX_LINES_PER_SECOND
    with capture_logs() as lines:
        for _ in range(limit + 7):
            failure_log.record("Heartbeat", Unavailable("STORE_UNAVAILABLE", "away"), now=1.1)
        failure_log.record("Heartbeat", NotFound("WORKER_NOT_FOUND", "unknown"), now=1.9)
        failure_log.record("Heartbeat", Unavailable("STORE_UNAVAILABLE", "away"), now=2.0)
    logged = [
        (line["code"], line.get("skipped_before")) for line in lines if line["log_level"] == "info"
    ]
    assert logged == [*[("UNAVAILABLE", None)] * limit, ("NOT_FOUND", None), ("UNAVAILABLE", 7)]
