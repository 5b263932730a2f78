import pytest

from rewarm import v1 as pb
from rewarm.cli.checks import host
from rewarm.cli.checks import server as remote
from tests.support.processes import free_port


@pytest.fixture
def doctor(cli):
    def call(flags="", status=0):
        checks = cli(f"doctor --json {flags}", status=status)["checks"]
        assert all(
            bool(each["remedy"]) == (each["result"] in ("warning", "failed")) for each in checks
        )
        return {
            each["check"]: f"{each['result']}: {each['detail']} / {each['remedy']}"
            for each in checks
        }

    return call


@pytest.mark.usefixtures("runsc", "root")
def test_a_sound_host_passes(doctor, client, settings):
    issued = client.issue_token(role=pb.ROLE_WORKER, pool="gpu", ttl={"seconds": 3600})
    settings["REWARM_TOKEN"] = issued.secret
    found = doctor()
    assert [found[each][:3] for each in ("runsc", "cgroups", "server", "clock")] == ["ok:"] * 4
    assert "ran a trial sandbox" in found["runsc"]
    assert found["token"].startswith("warning: role worker")


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (None, "not an executable"),
        ("echo hello", "does not answer --version"),
        (
            '[ "$1" = --version ] && echo runsc version 1 || { echo no ptrace; exit 1; }',
            "no ptrace",
        ),
    ],
)
@pytest.mark.usefixtures("runsc")
def test_a_runsc_that_does_not_work(tmp_path, script, cause):
    if script:
        (tmp_path / "runsc").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "runsc").chmod(0o755)
    (found,) = (each for each in host.run(tmp_path / "runsc") if each.check == "runsc")
    assert found.result == "failed"
    assert cause in found.detail


@pytest.mark.parametrize(
    ("files", "result", "detail"),
    [
        ({"cgroup.controllers": "cpuset cpu io memory"}, "ok", "version 2"),
        ({"cgroup.controllers": "cpuset cpu"}, "failed", "no controller for memory"),
        ({"cpu/cgroup.procs": "", "memory/cgroup.procs": ""}, "ok", "version 1"),
        ({}, "failed", "no controller for cpu or memory"),
    ],
)
def test_cgroups(tmp_path, files, result, detail):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    found = host.cgroups(tmp_path)
    assert found.result == result
    assert detail in found.detail


def test_each_failure_to_get_in_has_its_own_remedy(doctor, cli, settings):
    away = doctor(f"--no-worker --server 127.0.0.1:{free_port()}", status=1)
    assert "rewarm up" in away["server"]
    assert away["token"][:7] == "skipped"
    assert "--ca-cert" in doctor("--no-worker --tls", status=1)["server"]
    assert "cannot read" in doctor("--no-worker --token-file absent", status=1)["token"]
    settings["REWARM_TOKEN"] = "hunter2"
    shown = cli("doctor --no-worker", status=1)
    assert "to mend  give --token-file" in shown
    assert "hunter2" not in shown


@pytest.mark.parametrize(
    ("server_time", "result", "detail"),
    [(1009, "ok", "within"), (990, "warning", "10s ahead"), (1310, "failed", "5m behind")],
)
def test_a_slow_call_is_not_taken_for_a_wrong_clock(server_time, result, detail):
    found = remote.clock(1000, 1010, server_time)
    assert found.result == result
    assert detail in found.detail
