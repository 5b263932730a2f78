import json
import os
import signal
from functools import partial
from pathlib import Path

import pytest

from rewarm import v1 as pb
from tests.support.builders import candidate_ids, worker, worker_states
from tests.support.processes import eventually, has_ended


def reason(client):
    return client.get_worker(worker_id="w1").worker.state_reason


@pytest.fixture
def client(client):
    client.register_worker(worker(machine_id="m1"))
    return client


@pytest.fixture
def env(server, namespace):
    """The variables that point a program at the test's namespace."""
    return {
        "REWARM_SERVER": server.address,
        "REWARM_TOKEN": server.admin_token,
        "REWARM_NAMESPACE": namespace,
    }


@pytest.fixture
def start_agent(start_agent, server, env):
    return partial(start_agent, server, env=env)


def test_init_scripts_run_in_order_once_per_boot_before_the_machine_is_ready(
    client, start_agent, script, tmp_path
):
    ran = tmp_path / "ran"
    first = script("first", "echo first$REWARM_TOKEN >>ran")
    second = script("second", "echo second >>ran; [ -e fixed ] || { echo no disk; exit 3; }")
    flags = [
        f"--init-script={path}" for path in (first, second, script("third", "echo third >>ran"))
    ]
    agent = start_agent(*flags)
    eventually(lambda: reason(client).endswith("exited with 3: no disk"))
    (tmp_path / "fixed").touch()
    agent.send(signal.SIGHUP)
    eventually(lambda: candidate_ids(client) == ["w1"])
    agent.kill()
    agent.start().wait_for_log('"ready"', times=2)
    assert ran.read_text().split() == ["first", "second", "second", "third"]

    agent.kill()
    state = tmp_path / "state/rewarm/agent-m1/agent.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"boot_id": "the boot before"}))
    agent.start().wait_for_log('"ready"', times=3)
    assert ran.read_text().split()[4:] == ["first", "second", "third"]


def test_a_failing_check_makes_the_workers_unhealthy_and_recovery_keeps_drains(
    client, start_agent, script, tmp_path
):
    for worker_id, machine_id in (("drained", "m1"), ("elsewhere", "m2")):
        client.register_worker(worker(worker_id, machine_id=machine_id))
    client.drain_worker(worker_id="drained")
    (tmp_path / "broken").touch()
    check = script("check", "[ ! -e broken ] || { echo GPU 3 fell off >&2; exit 1; }")
    start_agent("--health-check", check, "--health-interval", 0.1)
    eventually(lambda: candidate_ids(client) == ["elsewhere"])
    assert reason(client) == "machine m1: the health check exited with 1: GPU 3 fell off"
    (tmp_path / "broken").unlink()
    eventually(
        lambda: (
            worker_states(client) == {"drained": "DRAINING", "elsewhere": "READY", "w1": "READY"}
        )
    )


def test_a_hanging_check_fails_and_its_children_are_killed(client, start_agent, script, tmp_path):
    check = script("check", "sleep 3600 & echo $! >child.pid; wait")
    start_agent("--health-check", check, "--health-timeout", 1)
    eventually(lambda: "ran out of time" in reason(client))
    eventually(lambda: has_ended(int((tmp_path / "child.pid").read_text())))


@pytest.mark.parametrize("flag", ["--init-script", "--health-check"])
def test_a_running_program_dies_with_the_agent_but_a_finished_ones_daemon_stays(
    start_agent, script, tmp_path, flag
):
    starter = script("starter", "sleep 60 & echo $! >daemon.pid")
    slow = script("slow", "sleep 60 & echo $$ $! >pids; mv pids slow.pids; wait")
    agent = start_agent("--init-script", starter, flag, slow)
    eventually((tmp_path / "slow.pids").exists)
    agent.kill()
    pids = (tmp_path / "slow.pids").read_text().split()
    eventually(lambda: all(has_ended(int(pid)) for pid in pids))
    daemon = int((tmp_path / "daemon.pid").read_text())
    assert not has_ended(daemon)
    os.kill(daemon, signal.SIGKILL)


def test_an_agents_token_reaches_only_the_workers_of_its_pool(server, namespace, run, env):
    admin = server.client(namespace=namespace)
    for pool in ("ours", "theirs"):
        admin.register_worker(worker(pool, pool=pool, machine_id="m1"))
    agent = server.client(token=admin.issue_token(role=pb.ROLE_AGENT, pool="ours").secret)
    agent.report_machine(machine_id="m1", pool="ours", unhealthy_reason="hot")
    assert worker_states(admin) == {"ours": "UNHEALTHY", "theirs": "READY"}
    assert run("rewarm", "machine", "list", env=env).stdout.split()[-5:] == [
        "m1",
        "unhealthy",
        "ours",
        "-",
        "hot",
    ]
    run("rewarm", "machine", "delete", "m1", env=env)
    assert candidate_ids(admin) == ["ours", "theirs"]


def test_only_sighup_or_a_real_change_reloads(client, start_agent, script, tmp_path):
    config = tmp_path / "agent.toml"
    text = f'health_interval = 0.1\nhealth_check = "{script("good", "echo >>checks")}"\n'
    config.write_text(text)
    agent = start_agent("--config", config)
    agent.wait_for_log('"ready"')
    config.write_text(text)
    eventually(lambda: len((tmp_path / "checks").read_text()) > 25)
    assert "reloaded" not in agent.log
    new_pool = "pool = 'other'\nlog_level = 'error'"
    for number, bad in enumerate(["health_check = 'absent'", new_pool, "helth = 1", "server ="], 1):
        config.write_text(bad)
        agent.wait_for_log("not reloaded", times=number)
    assert reason(client) == ""
    # The old check still runs, and the old log level still applies.
    script("good", "exit 1")
    agent.wait_for_log('"not ready"')
    config.write_text(f'health_check = "{script("better", "exit 0")}"')
    eventually(lambda: reason(client) == "")
    agent.wait_for_log('"reloaded"')
    agent.send(signal.SIGHUP)
    agent.wait_for_log('"reloaded"', times=2)
    assert agent.stop() == 0
    assert agent.log.count('"reloaded"') == 2


@pytest.mark.usefixtures("start_agent")
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--health-check", "absent"], "not an executable file"),
        (["--health-interval", "0"], "--health-interval"),
        (["--thunder-installer", "http://thunder.invalid/install.sh"], "https://"),
        (["--thunder-address", "here"], "IPv4"),
        (["--thunder-port-range", "32199-32000"], "FIRST-LAST"),
        (["--machine-id", "a b"], "machine_id: must be"),
        (["--data-dir", "later"], "has format 2"),
        (["--data-dir", "damaged"], "is damaged"),
    ],
    ids=str,
)
def test_a_bad_setting_is_a_clear_error(env, run, tmp_path, flags, cause):
    for folder, text in (("later", '{"format": 2}'), ("damaged", "{")):
        Path(tmp_path, folder).mkdir()
        Path(tmp_path, folder, "agent.json").write_text(text)
    result = run("rewarm-agent", *flags, env=env)
    assert result.returncode != 0
    assert cause in result.stderr.splitlines()[-1]


def test_a_second_agent_on_one_data_folder_is_refused(env, start_agent, script, run, tmp_path):
    flags = "--data-dir", tmp_path / "data", "--init-script", script("init", "echo ran >>ran")
    first = start_agent(*flags)
    first.wait_for_log('"ready"')
    second = run("rewarm-agent", "--machine-id", "m2", *flags, env=env)
    assert second.returncode == 1
    assert f"another agent is using {tmp_path / 'data'}" in second.stderr
    first.kill()
    first.start().wait_for_log('"ready"', times=2)
    assert (tmp_path / "ran").read_text() == "ran\n"
