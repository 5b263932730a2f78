"""A sandbox without a main command stays up until it is stopped."""

import pytest

from rewarm import errors
from tests.support.sandboxes import execute, logs, sandbox_state


@pytest.mark.parametrize("sandbox_class", ["gvisor", "container"])
def test_the_images_own_command_does_not_run(sandbox_class, borrow_worker, client, start_registry):
    borrow_worker(sandbox_class=sandbox_class)
    spec = {"image": start_registry().image, "sandbox_class": sandbox_class, "no_command": True}
    assert client.create_sandbox(sandbox_id="box", spec=spec).sandbox.command_line == ""
    assert execute(client, "box", "LD_PRELOAD= id -u")[0].endswith("1000\n")
    assert logs(client, "box") == ""
    client.stop_sandbox(sandbox_id="box")
    assert sandbox_state(client, "box") == "STOPPED"


def test_a_command_contradicts_no_command(client):
    spec = {"rootfs": "/root", "command": ["true"], "no_command": True}
    with pytest.raises(errors.InvalidArgument, match=r"spec\.command: must be empty"):
        client.create_sandbox(sandbox_id="box", spec=spec)
