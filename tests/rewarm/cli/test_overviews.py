"""rewarm status and rewarm explain, and how they look on a terminal."""

import contextlib
import os
import pty
import re
import subprocess
from collections import Counter

import pytest

from rewarm import compat
from rewarm import v1 as pb
from rewarm.cli import status
from tests.support.builders import runtime, sandbox, worker
from tests.support.processes import BIN, environment

OLD = runtime("avx,mpx", build="old")


@pytest.fixture
def on_terminal(settings, tmp_path):
    def call(line, stream="stdout", **env):
        primary, secondary = pty.openpty()
        env = environment(
            tmp_path, **settings | {"COLUMNS": 80, "TERM": "xterm", "NO_COLOR": ""} | env
        )
        printed = b""
        with subprocess.Popen([BIN / "rewarm", *line.split()], env=env, **{stream: secondary}):
            os.close(secondary)
            # Linux reports the other end's closing as an error.
            with contextlib.suppress(OSError):
                while chunk := os.read(primary, 4096):
                    printed += chunk
        os.close(primary)
        return printed.decode()

    return call


def test_status_tells_an_empty_fleet_from_a_healthy_one(cli, client):
    assert "no worker is registered" in cli("status")
    client.register_worker(worker())
    printed = cli("status")
    assert "1 of 1 ready, in 1 pool, with 1 runtime" in printed
    assert "4 CPUs, 8Gi of memory" in printed
    assert printed.endswith("Nothing needs attention.\n")


def test_status_fits_one_screen_however_much_is_wrong(cli, client, on_terminal):
    for number in range(30):
        client.register_worker(worker(f"w{number}", pool=f"pool-{number}"))
    client.register_worker(worker("sick", pool="worst", unhealthy_reason="disk"))
    client.report_machine(machine_id="m", pool="worst")
    client.drain_worker(pool="none")
    client.block_runtime(attribute={"key": "a", "value": "b"})
    client.create_snapshot(snapshot_id="stranded", runtime=OLD)
    client.create_snapshot(snapshot_id="local", worker_id="w1", local_only=True)
    client.reserve(sandbox_id="cold", snapshot_id="stranded", allow_cold_start=True)
    client.reserve(sandbox_id="warm", snapshot_id="local")
    client.report_restore(sandbox_id="warm", outcome="RESTORE_OUTCOME_FAILED")
    coloured = on_terminal("status")
    lines = re.sub("\x1b\\[[0-9;]*m", "", coloured).splitlines()
    assert len(lines) <= 24, lines
    assert max(map(len, lines)) <= 80, lines
    assert lines[8].split()[:4] == ["worst", "0", "0", "1"]
    assert "\x1b[1;31m1 snapshot stranded" in coloured
    assert "1 unwanted cold start in the last hour" in coloured
    assert "NEEDS ATTENTION (6 OF 7)" in coloured
    assert "\x1b" not in on_terminal("status", NO_COLOR=1)
    response = cli("status --json")
    assert response["last_hour"] == {"cold-start": 1, "restore-failed": 1}
    assert len(response["fleet"]["pools"]) == 31
    assert response["snapshots"]["stranded_count"] == "1"


def test_status_fits_one_screen_with_every_total(capsys):
    fleet = pb.GetFleetSummaryResponse(
        total={"worker_count": 9, "lost_count": 1, "unhealthy_count": 1},
        pools=[{"pool": f"pool-{number}"} for number in range(9)],
        pool_count=9,
        virtual_gpus={"capacity": 4},
        suspended_count=3,
        machine_count=1,
        block_count=1,
        drain_count=2,
        evacuation_count=1,
    )
    coverage = pb.GetCoverageResponse(templates=[{"is_failing": True}])
    status.print_screen("here", fleet, coverage, Counter(), [])
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) <= 24, printed
    for text in ("3 suspended", "1 template failing to build", "1 evacuation active"):
        assert text in printed


def test_an_evacuation_has_a_progress_bar_on_a_terminal(client, on_terminal):
    client.register_worker(worker(sandboxes=[sandbox("one")]))
    assert "━ 0 of 1 sandbox done, 1 stuck" in re.sub(
        "\x1b\\[[0-9;]*m", "", on_terminal("worker drain w1 --evacuate", "stderr")
    )


def test_explain_compares_the_nearest_runtime(cli, client, on_terminal):
    near = runtime("avx,sse", build="old", name="x" * 200)
    client.register_worker(worker(restorable=[near]))
    client.create_snapshot(snapshot_id="s", runtime=OLD)
    rows = {
        line.split()[0]: line.split()[1:]
        for line in cli("explain s w1", status=3).split("\n")
        if line
    }
    assert rows["runtime"] == [compat.runtime_id(OLD), compat.runtime_id(near), "(restorable)"]
    assert rows["cpu_features"] == ["NO", "2", "features", "lacks", "mpx"]
    assert rows["gvisor_asset_hash"] == ["yes", "old", "old"]
    assert max(map(len, on_terminal("explain s w1", NO_COLOR=1).splitlines())) <= 80


def test_explain_takes_its_verdict_from_the_server(cli, client):
    client.register_worker(worker(default=runtime("avx,mpx,sse", build="old")))
    client.create_snapshot(snapshot_id="s", runtime=OLD)
    assert cli("explain s w1").endswith("Fits: w1 can restore s warm.\n")
    client.drain_worker(worker_id="w1", reason="disk")
    response = cli("explain s w1 --json", status=3)
    assert all(comparison["matches"] for comparison in response["comparisons"])
    assert not response["fits"]
    assert response["rejection"]["detail"] == "drained: disk"
    assert "is not registered" in cli("explain s unknown", status=4)
