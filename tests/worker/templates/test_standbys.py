"""Standbys on real workers: claimed once, frozen meanwhile, and never in the way or left behind."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

from rewarm import v1 as pb
from rewarm_worker.daemon import open_ledger
from rewarm_worker.system.cgroup import Cgroup
from tests.support import templates
from tests.support.builders import refused
from tests.support.leftovers import cgroups
from tests.support.processes import eventually
from tests.support.sandboxes import execute, is_all_free, sandbox_state, tripwire
from tests.support.snapshots import checkpoint, layer_dir, snapshot_dir
from tests.support.templates import wait_for_standbys

MIB = 2**20
IDENTITY = "echo $(cat /run/rewarm/sandbox_id) $(hostname) $WHO $(cat /tmp/restores)"
ON_RESTORE = ["sh", "-c", "echo $WHO@$(hostname) >>/tmp/restores"]


def start(client, sandbox_id, **fields):
    return client.create_sandbox(sandbox_id=sandbox_id, template_id="py", **fields).sandbox


def standby_ids(worker):
    return {path.name for path in worker.worker_dir.glob("standbys/*")}


def count_alive(ids):
    return sum(bool(Cgroup(standby_id).pids()) for standby_id in ids)


def test_a_standby_becomes_one_sandbox_like_any_other(
    new_worker, client, apply, store_flags, subtests
):
    workers = [new_worker(name, *store_flags) for name in ("w1", "w2")]
    spinning = "touch /tmp/ready; until [ -e /tmp/restores ]; do :; done; exec sleep 999"
    # Without ballast, the kernel's state alone would make a delta too large for its base.
    script = f"head -c {4 * MIB} /dev/urandom >/tmp/ballast; {spinning}"
    apply(standby_count=2, spec={"command": ["sh", "-c", script], "on_restore": ON_RESTORE})
    wait_for_standbys(client, 2)
    first_ids = [standby_id for worker in workers for standby_id in standby_ids(worker)]
    cpu_seconds = [Cgroup(standby_id).cpu_seconds for standby_id in first_ids]

    with subtests.test("they are spread, take no capacity or CPU, and are nobody's sandboxes"):
        assert [len(standby_ids(worker)) for worker in workers] == [1, 1]
        assert not list(client.iter_sandboxes())
        assert all(is_all_free(client, worker.id) for worker in workers)
        assert all(cpu_seconds)
        assert [Cgroup(standby_id).cpu_seconds for standby_id in first_ids] == cpu_seconds

    with subtests.test("starts at once find them all, and the others restore"):

        def start_as(name):
            return start(client, name, spec={"env": {"WHO": name.upper()}}, metadata={"n": name})

        with ThreadPoolExecutor() as pool:
            started = list(pool.map(start_as, "abc"))
        assert sum(sandbox.is_from_standby for sandbox in started) >= 2
        for name in "abc":
            expected = f"{name} {name} {name.upper()} {name.upper()}@{name}\n"
            assert execute(client, name, IDENTITY) == (expected, 0)
        assert {it.sandbox_id: it.metadata["n"] for it in client.iter_sandboxes()} == {
            name: name for name in "abc"
        }

    claimed = next(sandbox for sandbox in started if sandbox.is_from_standby)
    name, home = claimed.sandbox_id, next(it for it in workers if it.id == claimed.worker_id)
    with subtests.test("it holds capacity under its own id, outlives its worker, and moves"):
        claim = open_ledger(home.host_dir).read().claims[claimed.launch_id]
        assert claim.sandbox_id == name
        wait_for_standbys(client, 2)
        home.restart()
        snapshot = checkpoint(client, "s", name, leave_running=True)
        manifest = json.loads((snapshot_dir(snapshot) / "manifest.json").read_text())
        (variant,) = client.get_template(template_id="py").template.variants
        template = client.get_snapshot(snapshot_id=variant.snapshot_id).snapshot
        assert manifest["base"]["id"] == layer_dir(template).name
        assert not client.move_sandbox(sandbox_id=name).sandbox.is_from_standby
        assert execute(client, name, "echo $WHO") == (f"{name.upper()}\n", 0)

    with subtests.test("nothing is left after a deletion"):
        client.delete_template(template_id="py")
        for name in "abc":
            client.stop_sandbox(sandbox_id=name, grace_period={})
        for worker in workers:
            eventually(lambda worker=worker: worker.leftovers() == ([], []))
            eventually(lambda worker=worker: not standby_ids(worker))
        assert not [path for path in cgroups() if any(it in path.name for it in first_ids)]


def test_standbys_give_way_and_come_back(new_worker, client, apply, create, subtests, tmp_path):
    worker = new_worker("w1", "--allocatable-cpu", "2", "--allocatable-memory", "600Mi")
    (mounted := tmp_path / "mounted").mkdir()
    spec = {"mounts": [{"source": str(mounted), "target": "/data", "read_only": True}]}
    apply(standby_count=3, spec=spec)
    wait_for_standbys(client, 2)

    with subtests.test("to a launch that needs their memory"):
        create(resources={"cpu_millis": 500, "memory_bytes": 512 * MIB})
        assert not count_alive(standby_ids(worker))
        eventually(lambda: not standby_ids(worker))
        eventually(lambda: "has the memory" in str(templates.get(client).warnings))
        client.stop_sandbox(sandbox_id="box", grace_period={})
        wait_for_standbys(client, 2)

    with subtests.test("but not to a claim, and one that fails costs one standby"):
        old_ids = standby_ids(worker)
        assert start(client, "box").is_from_standby
        assert len(old_ids & standby_ids(worker)) == 1
        client.stop_sandbox(sandbox_id="box", grace_period={})
        eventually(lambda: worker.log.count("a standby is ready") == 5)
        old_ids = standby_ids(worker)
        for standby_id in old_ids:
            (worker.worker_dir / "standbys" / standby_id / ".environment.draft").mkdir()
        assert not start(client, "box").is_from_standby
        eventually(lambda: len(old_ids & standby_ids(worker)) == 1)
        assert worker.log.count("could not use a standby") == 1
        client.stop_sandbox(sandbox_id="box", grace_period={})

    with subtests.test("to a drain"):
        client.drain_worker(worker_id="w1")
        eventually(lambda: not standby_ids(worker))
        wait_for_standbys(client, 0)
        client.resume_worker(worker_id="w1")

    with subtests.test("to a new version"):
        wait_for_standbys(client, 2)
        old_ids = standby_ids(worker)
        apply("two", standby_count=1, spec=spec)
        templates.wait_ready(client)
        eventually(lambda: old_ids.isdisjoint(standby_ids(worker)))
        wait_for_standbys(client, 1)
        assert start(client, "box").is_from_standby
        assert execute(client, "box", "cat /setup") == ("two\n", 0)

    def kill_standby():
        for pid in Cgroup(*standby_ids(worker)).pids():
            os.kill(pid, signal.SIGKILL)

    def replace_mount():
        mounted.rename(tmp_path / "old")
        mounted.mkdir()

    for case, prepare, resources in (
        ("other limits", lambda: None, {"memory_bytes": 300 * MIB}),
        ("a dead standby", kill_standby, {}),
        ("a replaced mount", replace_mount, {}),
    ):
        with subtests.test(f"a start restores after {case}"):
            client.stop_sandbox(sandbox_id="box", grace_period={})
            wait_for_standbys(client, 1)
            prepare()
            sandbox = start(client, "box", spec={"resources": resources})
            assert (sandbox.start, sandbox.is_from_standby) == (pb.START_KIND_WARM, False)


def test_a_worker_that_dies_in_a_claim_leaves_that_sandbox_whole_or_gone(new_worker, client, apply):
    worker = new_worker("w1", env=tripwire(r"os.rename .*/standbys/\w+', .*/sandboxes/"))
    apply(standby_count=2, spec={"on_restore": ON_RESTORE})
    once = client.with_options(retry=False)
    for name, is_claimed in (("before", False), ("after", True)):
        wait_for_standbys(client, 2)
        eventually(lambda: len(standby_ids(worker)) == 2)
        old_ids = standby_ids(worker)
        with refused("UNAVAILABLE", "WORKER_UNREACHABLE"):
            start(once, name, spec={"env": {"WHO": "me"}})
        worker.wait_for_tripwire()
        # Only a standby whose folder was renamed outlives its worker.
        eventually(lambda ids=old_ids, count=int(is_claimed): count_alive(ids) == count)

        after_rename = r"os.rename .*/standbys/\w+', .*/sandboxes/", r"open .*/config.json"
        worker.env |= tripwire(*() if is_claimed else after_rename)
        worker.restart()
        assert old_ids.isdisjoint(standby_ids(worker))
        if is_claimed:
            eventually(lambda: sandbox_state(client, "after") == "RUNNING")
            assert execute(client, name, IDENTITY) == ("after after me me@after\n", 0)
        else:
            client.stop_sandbox(sandbox_id=name)
            eventually(lambda: worker.log.count("standby is ready") == 4)
    assert [it.sandbox_id for it in open_ledger(worker.host_dir).read().claims.values()] == [
        "after"
    ]


def test_a_standby_that_is_being_restored_ends_with_its_worker(new_worker, apply):
    after_the_shim = r"subprocess.Popen .*'shim'.*/standbys/", r"open .*/standbys/\w+/alive"
    worker = new_worker("w1", env=tripwire(*after_the_shim))
    apply(standby_count=1)
    worker.wait_for_tripwire()
    (folder,) = worker.worker_dir.glob("standbys/*")
    eventually(lambda: (folder / "exit").read_text().strip())
    eventually(lambda: not count_alive([folder.name]))
