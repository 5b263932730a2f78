"""Which worker ids match a pool's hostname template."""

import pytest

from rewarm_server.pools import stale


@pytest.mark.parametrize(
    ("template", "worker_id", "matches"),
    [
        ("gpu-", "gpu-0", True),
        ("gpu-", "gpu-12", True),
        ("gpu-", "gpu-big-0", False),
        ("gpu-", "gpu-", False),
        ("gpu-", "gpu-1a", False),
        ("gpu-", "my-gpu-1", False),
        ("gpu.", "gpux1", False),
        ("", "anything", True),
    ],
)
def test_an_id_matches_a_template_that_is_followed_by_a_number(template, worker_id, matches):
    assert stale.matches_template(template, worker_id) is matches
