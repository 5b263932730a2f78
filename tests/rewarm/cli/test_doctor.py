import re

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
            bool(check["remedy"]) == (check["result"] in ("warning", "failed")) for check in checks
        )
        return {
            check["check"]: f"{check['result']}: {check['detail']} / {check['remedy']}"
            for check in checks
        }

    return call


@pytest.mark.usefixtures("runsc", "root")
def test_a_healthy_host_passes(doctor, client, settings):
    issued = client.issue_token(role=pb.ROLE_WORKER, pool="gpu", ttl={"seconds": 3600})
    settings["REWARM_TOKEN"] = issued.secret
    findings = doctor()
    for check in ("runsc", "cgroups", "server", "clock"):
        assert findings[check].startswith("ok:")
    assert "ran a test sandbox" in findings["runsc"]
    assert findings["token"].startswith("warning: role worker")


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (None, "not an executable"),
        ("echo hello", "shows no runsc version"),
        (
            '[ "$1" = --version ] && echo runsc version 1 || { echo no ptrace; exit 1; }',
            "no ptrace",
        ),
    ],
)
@pytest.mark.usefixtures("runsc")
def test_a_broken_runsc_fails_with_its_cause(tmp_path, script, cause):
    if script:
        (tmp_path / "runsc").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "runsc").chmod(0o755)
    (finding,) = host.check_gvisor(tmp_path / "runsc")
    assert finding.result == "failed"
    assert cause in finding.detail


@pytest.mark.parametrize(
    ("files", "result", "detail"),
    [
        ({"cgroup.controllers": "cpuset cpu io memory"}, "ok", "version 2"),
        ({"cgroup.controllers": "cpuset cpu"}, "failed", "no controller for memory"),
        ({"cpu/cgroup.procs": "", "memory/cgroup.procs": ""}, "ok", "version 1"),
        ({}, "failed", "no controller for cpu or memory"),
    ],
)
def test_cgroups_need_the_cpu_and_memory_controllers(tmp_path, files, result, detail):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    finding = host.check_cgroups(tmp_path)
    assert finding.result == result
    assert detail in finding.detail


def test_each_connection_failure_has_its_own_remedy(doctor, cli, settings):
    unreachable = doctor(f"--no-worker --server 127.0.0.1:{free_port()}", status=1)
    assert "rewarm up" in unreachable["server"]
    assert unreachable["token"][:7] == "skipped"
    assert "--ca-cert" in doctor("--no-worker --tls", status=1)["server"]
    assert "cannot read" in doctor("--no-worker --token-file absent", status=1)["token"]
    settings["REWARM_TOKEN"] = "hunter2"
    printed = cli("doctor --no-worker", status=1)
    assert re.search("to fix +give --token-file", printed)
    assert "hunter2" not in printed


@pytest.mark.parametrize(
    ("server_time", "result", "detail"),
    [(1009, "ok", "within"), (990, "warning", "10s ahead"), (1310, "failed", "5m behind")],
)
def test_a_slow_call_is_not_taken_for_a_wrong_clock(server_time, result, detail):
    finding = remote.check_clock(1000, 1010, server_time)
    assert finding.result == result
    assert detail in finding.detail


def test_a_folder_store_is_tried_and_left_as_it_was(doctor, tmp_path):
    flags = f"--no-worker --snapshot-store {(folder := tmp_path / 'store').as_uri()}"
    assert doctor(flags)["snapshot store"].startswith("warning:")
    folder.mkdir()
    assert doctor(flags)["snapshot store"].startswith("ok:")
    assert list(folder.iterdir()) == []
    assert "takes file://" in doctor("--no-worker --snapshot-store /a", status=1)["snapshot store"]
