"""The SDK finds its server and token as the CLI does."""

import subprocess
import sys

import pytest

from tests.support.processes import BIN, Process, environment, free_port

SCRIPT = """
import asyncio, rewarm
print(rewarm.Sandbox.list(), *(asyncio.run(rewarm.AsyncSandbox.list()) for _ in range(2)))
"""


@pytest.fixture
def run_script(tmp_path):
    def run(**settings):
        env = environment(tmp_path, **settings)
        command = [sys.executable, "-X", "dev", "-c", SCRIPT]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return run


def test_a_local_servers_admin_token_is_found(start_process, tmp_path, run_script):
    address = f"127.0.0.1:{free_port()}"
    server = start_process(Process([BIN / "rewarm-server", "--listen", address], tmp_path, "s"))
    server.wait_for_log('"serving"')
    result = run_script(REWARM_SERVER=address)
    assert (result.stdout, result.stderr) == ("[] [] []\n", "")


def test_variables_override_the_config_file(server, tmp_path, run_script):
    config = tmp_path / "rewarm.toml"
    token_file = server.data_dir / "admin.token"
    config.write_text(f'server = "{server.address}"\ntoken-file = "{token_file}"\ntls = true')
    assert run_script(REWARM_CONFIG=config, REWARM_TLS="0").stdout == "[] [] []\n"


def test_a_setting_that_is_not_a_boolean_is_refused(run_script):
    result = run_script(REWARM_SERVER=f"127.0.0.1:{free_port()}", REWARM_TLS="ture")
    assert "REWARM_TLS, or tls in the config, must be true or false" in result.stderr
