import os
import sys

import pytest

from tests.conftest import skip_or_fail
from tests.support.processes import BIN, Process
from tests.support.thunder import ThunderThread


@pytest.fixture
def thunder(start_process):
    return start_process(ThunderThread())


@pytest.fixture
def script(tmp_path):
    def write(name, body):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # Replace the file, since Linux refuses to write one that is being executed.
        (draft := path.with_name(f"{path.name}.new")).write_text(f"#!/bin/sh\n{body}\n")
        draft.chmod(0o755)
        return draft.replace(path)

    return write


@pytest.fixture
def start_agent(start_process, tmp_path):
    if sys.platform != "linux":
        skip_or_fail("the agent needs Linux")

    def start(server, *flags, env=None):
        command = [BIN / "rewarm-agent", "--server", server.address, "--machine-id", "m1", *flags]
        node = {
            "THUNDER_SIM_ROOT": str(tmp_path / "node"),
            "PATH": f"{tmp_path}/node/bin:{os.environ['PATH']}",
        }
        return start_process(Process(command, tmp_path, "agent", node | (env or {})))

    return start
