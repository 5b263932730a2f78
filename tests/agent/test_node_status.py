import pytest

from rewarm._system.commands import CommandResult
from rewarm_agent import node_status
from rewarm_agent.node_status import RestartBackoff, Status, Step


@pytest.mark.parametrize(
    ("status", "steps"),
    [
        (
            Status.STOPPED,
            [Step.WAIT, Step.WAIT, Step.RESTART] * 2 + [Step.WAIT, Step.WAIT, Step.ENROLL],
        ),
        (Status.STARTING, [Step.WAIT] * 29 + [Step.RESTART]),
        (
            Status.ABSENT,
            [Step.ENROLL, *[Step.WAIT] * 9, Step.ENROLL, *[Step.WAIT] * 19, Step.ENROLL],
        ),
    ],
)
def test_an_unhealthy_node_is_restarted_and_then_reinstalled_with_backoff(status, steps):
    backoff = RestartBackoff()
    for expected in steps:
        step, backoff = node_status.next_step(status, backoff, is_ours=True)
        assert step is expected


@pytest.mark.parametrize(
    ("result", "status"),
    [
        (CommandResult(127, ""), Status.ABSENT),
        (CommandResult(1, '{"config": {"authTokenConfigured": false}}'), Status.ABSENT),
        (CommandResult(1, '{"service": {"active": "activating"}}'), Status.STARTING),
        *(
            (CommandResult(0, text), Status.UNREADABLE)
            for text in ("panic", "[]", "{}", '{"config": 1}')
        ),
        (CommandResult(None, ""), Status.UNREADABLE),
    ],
)
def test_the_output_of_thunder_status_is_classified(result, status):
    assert node_status.parse(result) is status
