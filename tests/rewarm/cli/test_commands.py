import json
import os
import signal
import stat
import subprocess
import typing

import pytest

from rewarm import compat
from rewarm import v1 as pb
from rewarm._values.text import format_enum
from rewarm.cli import events
from tests.support.builders import (
    host_access_fields,
    runtime,
    sandbox,
    snapshot_location,
    worker,
    worker_states,
)
from tests.support.processes import BIN, environment, free_port

OLD = runtime(build="old")


def test_a_worker_can_be_listed_shown_drained_and_deleted(cli, client):
    client.register_worker(worker(labels={"note": "[bold]x\x1b[2J"}, restorable=[OLD]))
    assert cli("worker list").splitlines()[1].split()[:4] == ["w1", "ready", "default", "gvisor"]
    printed = cli("worker get w1")
    assert "note=[bold]x\\x1b[2J" in printed
    assert compat.runtime_id(OLD) in printed
    assert len(cli("runtime list").splitlines()) == 3
    cli("worker drain w1 --reason disk")
    assert "disk" in cli("worker drains")
    assert cli("worker list --json")["workers"][0]["state"] == "WORKER_STATE_DRAINING"
    assert cli("worker resume w1 --json") == {"resumed": True}
    assert cli("worker delete w1 --json") == {"deleted": True}
    assert cli("worker get w1", status=4) == 'rewarm: worker "w1" is not registered\n'


def test_a_snapshot_can_be_recorded_queried_reserved_and_deleted(cli, client):
    client.register_worker(worker())
    as_json = json.dumps(cli(f"runtime get {compat.runtime_id(runtime())} --json"))
    cli("snapshot create s --runtime - --size 1Gi --ttl 1h", stdin=as_json.encode("utf-16"))
    cli("snapshot holders s --add w1")
    assert cli("snapshot list").splitlines()[1].split()[2:4] == ["1Gi", "w1"]
    assert "gvisor_asset_hash" in cli("snapshot get s")
    assert cli("candidates s --json")["candidates"][0]["worker_id"] == "w1"
    assert "cpu_millis: 4500 wanted" in cli("candidates --like-worker w1 --cpu 4.5")
    assert "no result for unknown" in cli("candidates s unknown", status=4)
    assert "on w1" in cli("reserve box --snapshot s --memory 512Mi")
    cli("report-restore box failed --detail boom")
    failure = cli("events --since 1h --kind restore-failed").splitlines()[1]
    assert " ".join(failure.split()[1:]) == "restore-failed default w1 s - sandbox box: boom"
    assert cli("events --json --group-by pool attribute")["groups"][0]["pool"] == "default"
    assert cli("release box --json") == {"released": True}
    assert cli("snapshot delete s --json") == {"deleted": True}


@pytest.mark.parametrize("store", ["s3://other", ""])
def test_a_worker_with_another_snapshot_store_is_never_a_candidate(cli, client, namespace, store):
    client.register_worker(worker("w0", **host_access_fields("s3://ours")))
    client.register_worker(worker("w1", **host_access_fields(store)))
    files = snapshot_location("s3://ours", "s", namespace)
    client.create_snapshot(snapshot_id="s", worker_id="w0", location=files)
    assert [item["worker_id"] for item in cli("candidates s --json")["candidates"]] == ["w0"]
    assert "Fits" in cli("explain s w0")
    assert '--snapshot-store is not "s3://ours"' in cli("explain s w1", status=3)
    assert "1 ON ONE WORKER" in cli("coverage")
    assert "Not safe: 1 snapshot" in cli("plan --remove-worker w0", status=3)
    assert "Safe" in cli("plan --remove-worker w1")


@pytest.mark.parametrize(
    "change", ["--remove-worker a", "--remove-pool p", f"--retire-runtime {compat.runtime_id(OLD)}"]
)
def test_a_plan_lists_the_sandboxes_that_block_it(cli, client, change):
    running = [sandbox("one"), sandbox("two")]
    client.register_worker(worker("a", OLD, pool="p", sandboxes=running, **host_access_fields()))
    client.register_worker(worker("b", sandboxes=[sandbox("elsewhere")], **host_access_fields()))
    printed = cli(f"plan {change}", status=3)
    rows = [line.split()[:3] for line in printed.splitlines() if "STUCK" in line]
    assert rows == [["one", "a", "STUCK"], ["two", "a", "STUCK"]]
    assert "Not safe: 2 sandboxes would be stuck." in printed
    assert "Safe" not in printed


def test_a_plain_drain_keeps_an_evacuation_going(cli, client):
    client.register_worker(worker())
    assert "No sandbox is left on w1." in cli("worker drain w1 --evacuate --reason disk")
    assert "Its evacuation continues" in cli("worker drain w1")
    assert cli("worker drains").splitlines()[1].split()[-2:] == ["yes", "disk"]
    assert "1 evacuation active" in cli("status")
    assert "Its evacuation has ended" in cli("worker drain w1 --no-evacuate")
    assert not client.list_drains().drains[0].evacuate


def test_an_evacuation_names_what_is_stuck_and_what_would_be_stranded(cli, client):
    client.register_worker(worker(pool="p", sandboxes=[sandbox("one")]))
    client.create_snapshot(snapshot_id="s", worker_id="w1", local_only=True)
    printed = cli("worker drain --pool p --evacuate", status=3)
    assert printed.splitlines()[1].split()[:3] == ["one", "w1", "CreateSandbox"]
    assert "removing pool p would strand 1 snapshot" in printed
    response = cli("worker drain w1 --evacuate --json", status=3)
    assert response["drain"]["evacuate"]
    assert response["plan"]["stuck_count"] == "1"


def test_an_unknown_pool_does_not_count_as_evacuated(cli, client):
    client.register_worker(worker())
    cli("worker drain --pool typo --evacuate --wait", status=4)
    assert not client.list_drains().drains


def test_ctrl_c_leaves_an_evacuation_running(start_cli, client):
    client.register_worker(worker(sandboxes=[sandbox("one")]))
    waiting = start_cli("worker drain w1 --evacuate --wait")
    waiting.wait_for_log("one is stuck")
    waiting.popen.send_signal(signal.SIGINT)
    assert waiting.popen.wait(30) == 130
    assert "The evacuation continues; `rewarm worker resume w1` ends it." in waiting.log
    assert client.list_drains().drains[0].evacuate


def test_waiting_fails_once_someone_else_ends_the_drain(start_cli, client):
    client.register_worker(worker(sandboxes=[sandbox("one")]))
    waiting = start_cli("worker drain w1 --wait")
    waiting.wait_for_log("0 of 1 sandbox done")
    client.resume_worker(worker_id="w1")
    assert waiting.popen.wait(30) == 1


def test_snapshot_create_prints_the_expiry(cli, client):
    client.register_worker(worker())
    printed = cli("snapshot create s --worker w1 --ttl 7d")
    expiry = client.get_snapshot(snapshot_id="s").snapshot.expire_time.ToDatetime()
    assert printed.endswith(f" It expires at {expiry:%Y-%m-%dT%H:%M:%S}Z.\n")
    assert "expires" not in cli("snapshot create kept --worker w1")


def test_events_accepts_every_kind_of_the_api(cli):
    kinds = {format_enum(pb.EventKind, item) for item in pb.EventKind.values() if item}
    assert set(typing.get_args(events.Kind)) == kinds
    assert cli("events --kind sandbox-superseded --json") == {"events": []}


def test_coverage_and_plans_follow_runtimes_and_blocks(cli, client):
    client.register_worker(worker("a", restorable=[OLD]))
    client.register_worker(worker("b", runtime("avx,mpx")))
    client.create_snapshot(snapshot_id="s", runtime=OLD)
    assert "1 ON ONE WORKER" in cli("coverage")
    assert "Safe" in cli("plan --remove-worker b")
    printed = cli(f"plan --retire-runtime {compat.runtime_id(OLD)}", status=3)
    assert "Not safe: 1 snapshot" in printed
    assert cli(printed.split("`rewarm ")[1].split("`")[0]).splitlines()[1].split()[0] == "s"
    assert "mpx" in cli("baseline")
    cli("runtime block gvisor_asset_hash=old --reason flaw")
    assert "flaw" in cli("runtime blocks")
    assert "1 STRANDED" in cli("coverage")
    assert cli("runtime unblock gvisor_asset_hash=old --json") == {"unblocked": True}


def test_retiring_one_runtime_shows_and_plans_its_whole_build(cli, client):
    wider, old_id = runtime("avx,avx2", "old"), compat.runtime_id(OLD)
    client.register_worker(worker("a", restorable=[OLD]))
    client.register_worker(worker("b", wider, sandboxes=[sandbox("one")]))
    assert "1 sandbox would be stuck" in cli(f"plan --retire-runtime {old_id}", status=3)
    printed = cli(f"runtime retire {old_id} --reason flaw", status=3)
    assert "Stuck on build old: 1 sandbox" in printed
    assert compat.runtime_id(wider) in printed
    assert "still the default of 1 worker" in printed
    assert cli("runtime list").count("old (retired)") == 2
    assert "flaw" in cli("runtime retirements")
    assert "Reinstated build old." in cli(f"runtime reinstate {old_id}")
    assert "retired" not in cli("runtime list")


def test_a_build_is_named_as_the_lists_show_it_even_once_no_worker_has_it(cli, client):
    client.register_worker(worker(restorable=[runtime(build="ab" * 32)]))
    assert "Safe" in cli(f"plan --retire-runtime {'ab' * 32}")
    assert "No sandbox is left on build abababababab." in cli("runtime retire abababababab")
    client.delete_worker(worker_id="w1")
    assert "Reinstated build abababababab." in cli("runtime reinstate abababababab")
    assert '"abab" is neither a runtime' in cli("runtime retire abab", status=2)


def test_status_shows_a_retirement_until_no_worker_has_its_build(cli, client):
    client.register_worker(worker("a", OLD))
    client.register_worker(worker("b", restorable=[OLD]))
    client.retire_runtime(runtime_ids=[compat.runtime_id(OLD)])
    printed = cli("status")
    assert "1 worker with a retired default runtime" in printed
    assert "1 retired build still on workers" in printed
    assert [each["build"] for each in cli("status --json")["retired_runtimes"]] == ["old"]
    client.delete_worker(worker_id="a")
    client.delete_worker(worker_id="b")
    assert "retired" not in cli("status")


def test_a_pool_can_be_applied_reconciled_and_deleted(cli, client, tmp_path):
    for number in range(3):
        client.register_worker(worker(f"gpu-{number}", pool="gpu"))
    cli("pool apply gpu --hostname-template gpu-")
    assert "gpu-" in cli("pool list")
    assert "--allow-empty" in cli("pool reconcile gpu", stdin=b"\n", status=1)
    assert (
        cli("pool reconcile gpu --dry-run", stdin=b"pod/gpu-0\n")
        == "gpu-1\ngpu-2\nWould delete 2 workers.\n"
    )
    (tmp_path / "live").write_bytes(b"gpu-0 \r\ngpu-1 \r\n")
    assert cli("pool reconcile gpu live --list-time 1h --json")["deleted_worker_ids"] == []
    cli("pool reconcile gpu live")
    assert cli("pool get gpu --json")["pool"]["worker_count"] == 2
    assert cli("pool delete gpu --json") == {"deleted": True}


def test_pool_apply_changes_only_what_it_is_given(cli, client):
    cli("pool apply p --thunder-zone gpu --hostname-template gpu-")
    cli("pool apply p --sandbox-class gvisor")
    assert client.get_pool(name="p").pool == pb.Pool(
        name="p", sandbox_class="gvisor", hostname_template="gpu-", thunder_zone="gpu"
    )
    cli("pool apply p --clear sandbox-class --clear hostname-template")
    assert client.get_pool(name="p").pool == pb.Pool(name="p", thunder_zone="gpu")


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("worker drain w1", "drain"),
        ("worker drain --pool p", "drain"),
        ("runtime block cpu_features=SSE,avx", "block"),
    ],
)
def test_a_repeated_command_keeps_its_reason_unless_given_another(cli, client, line, kind):
    client.register_worker(worker())
    cli(f"{line} --reason flaw")
    assert cli(f"{line} --json")[kind]["reason"] == "flaw"
    assert cli(f"{line} --json --reason", "")[kind]["reason"] == ""


def test_a_wrong_list_deletes_no_live_worker_unless_forced(cli, client, settings):
    for worker_id in ("node-1", "node-2"):
        client.register_worker(worker(worker_id))
        client.heartbeat(worker_id=worker_id)
    settings["REWARM_FORCE"] = "true"
    assert "--force" in cli("pool reconcile default", stdin=b"pod/some-name\n", status=1)
    assert "heartbeat: node-2." in cli("pool reconcile default", stdin=b"node/node-1\n")
    assert list(worker_states(client)) == ["node-1", "node-2"]
    cli("pool reconcile default --force", stdin=b"node/node-1\n")
    assert list(worker_states(client)) == ["node-1"]


def test_a_machine_is_shown_with_its_health(cli, client):
    client.report_machine(machine_id="m", pool="p", unhealthy_reason="a full disk")
    assert cli("machine list").splitlines()[1].split()[:3] == ["m", "unhealthy", "p"]
    assert "reason   a full disk" in cli("machine get m")


def test_a_token_can_be_issued_to_a_file_and_revoked(cli, tmp_path):
    issued = cli("token issue viewer --ttl 1d --out viewer.token --json")
    assert issued["secret"] == ""
    assert stat.S_IMODE((tmp_path / "viewer.token").stat().st_mode) == 0o600
    assert "may not call DrainWorker" in cli(
        "worker drain --pool p --token-file viewer.token", status=5
    )
    cli("token issue viewer --out absent/viewer.token", status=1)
    assert len(cli("token list").splitlines()) == 2
    cli("token revoke", issued["token"]["token_id"])
    assert "revoked" in cli("worker list --token-file viewer.token", status=5)


def test_one_config_file_serves_every_command(cli, client, settings, tmp_path):
    client.register_worker(worker())
    (tmp_path / "rewarm.toml").write_text('namespace = "other"\nlease_ttl = 5')
    del settings["REWARM_NAMESPACE"]
    assert "No workers" in cli("worker list --config rewarm.toml")
    assert "No snapshots" in cli("coverage --config rewarm.toml")


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("candidates", 2, "name a snapshot"),
        ("candidates s --memory lots", 2, '--memory: "lots" is not a size'),
        ("candidates s --gpus 99999999999", 2, "--gpus"),
        ("candidates --runtime -", 1, "not a SandboxRuntime"),
        ("events --since yesterday", 2, "yesterday"),
        ("snapshot create s --worker w --ttl 99999999999999d", 2, "ttl"),
        ("snapshot create s --worker w --ttl 7", 2, '--ttl: "7" needs a unit'),
        ("sandbox checkpoint c s --ttl 7", 2, '--ttl: "7" needs a unit'),
        ("sandbox checkpoint c s --ttl 7.", 2, '--ttl: "7." needs a unit'),
        ("worker get \udcff", 2, "UTF-8"),
        ("pool reconcile gpu --dry-runn", 2, "not a flag of this command"),
        ("pool apply p --thunder-zone a --clear thunder-zone", 2, "either --thunder-zone or"),
        ("sandbox run box --image x --mount /a:/b:share", 2, "SOURCE:TARGET[:ro|:rw|:shared]"),
        ("sandbox exec box ls -l", 2, "goes after --"),
        ("sandbox exec box rm -i file", 2, "put -- before the command"),
        ("worker list --version", 2, "--version"),
        ("status --token-file ~no-such-user/token", 1, "cannot read the token file"),
        ("sandbox run box --image x --env A=hunter2\udcff", 2, 'value of "A" is not valid'),
        ("worker lst", 2, "list"),
        ("--server x worker list", 2, "flags go after the command"),
        ("worker list --server no:port", 2, "HOST:PORT"),
    ],
    ids=ascii,
)
def test_a_mistake_is_one_clear_line(cli, line, status, cause):
    (message,) = cli(line, status=status, stdin=b"[1").splitlines()
    assert cause in message


def test_an_unreachable_server_exits_with_6(cli):
    assert "rewarm doctor" in cli(f"status --server 127.0.0.1:{free_port()}", status=6)


def test_a_simulated_fleet_stays_registered_until_interrupted(start_cli, client):
    fleet = start_cli("simulate fleet --workers 20")
    fleet.wait_for_log("20 simulated workers")
    assert len({item.default_runtime_id for item in client.iter_workers()}) > 5
    assert fleet.stop(signal.SIGINT) == 0
    assert worker_states(client) == {}


def test_the_target_of_a_change_is_never_taken_from_the_environment(cli, client, settings):
    client.register_worker(worker())
    settings |= {"REWARM_POOL": "default", "REWARM_ALLOW_EMPTY": "true", "REWARM_WORKER_ID": "w1"}
    cli("worker delete", status=2)
    cli("worker drain", status=2)
    cli("pool reconcile default", stdin=b"NODELIST\n", status=1)
    settings |= {"REWARM_ROLE": "admin", "REWARM_TTL": "5s", "REWARM_SANDBOX_CLASS": "microvm"}
    cli("token issue", status=2)
    assert "expire_time" not in cli("token issue viewer --json")["token"]
    assert cli("pool apply new --json")["pool"]["sandbox_class"] == ""
    assert worker_states(client) == {"w1": "READY"}


def test_a_secret_is_neither_echoed_nor_left_behind(cli, server, tmp_path):
    assert server.admin_token not in cli("worker list --token-file", server.admin_token, status=1)
    (tmp_path / "keys/folder").mkdir(parents=True)
    cli("token issue viewer --out keys/folder", status=1)
    assert [item.name for item in (tmp_path / "keys").rglob("*")] == ["folder"]


def test_only_a_regular_file_is_written_and_a_link_is_followed(cli, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("target")
    for command in ("token issue viewer --out", "store export"):
        assert "not a regular file" in cli(command, "pipe", status=1)
    cli("token issue viewer --out ~/link")
    assert (tmp_path / "pipe").is_fifo()
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target").read_text().startswith("rewarm_")


def test_an_empty_variable_counts_as_unset(cli, settings):
    settings |= dict.fromkeys(("REWARM_TOKEN_FILE", "REWARM_CONFIG", "REWARM_JSON"), "")
    assert cli("worker drains") == "No drains.\n"


def test_text_that_stdout_cannot_encode_is_escaped(cli, client, settings):
    client.drain_worker(pool="p", reason="磁盘")
    settings["PYTHONIOENCODING"] = "ascii"
    assert "\\u78c1\\u76d8" in cli("worker drains")


@pytest.mark.parametrize(("redirect", "status"), [(">/dev/full", 1), (">&- <&-", 0)])
def test_a_full_stdout_fails_and_a_closed_one_does_not(settings, tmp_path, redirect, status):
    command = ["sh", "-c", f'"$0" pool list --json {redirect}', BIN / "rewarm"]
    result = subprocess.run(command, env=environment(tmp_path, **settings), capture_output=True)
    assert result.returncode == status
    assert len(result.stderr.splitlines()) == status
