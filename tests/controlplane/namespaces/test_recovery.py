"""What a replica writes back after Redis has restarted from an older save."""

import pytest

from rewarm import v1 as pb
from rewarm_server.access import directory
from rewarm_server.namespaces import recovery
from rewarm_server.planning import blocks
from rewarm_server.sandboxes import ownership
from rewarm_server.v1.records_pb2 import RevocationRecord
from tests.support.builders import outcome, worker
from tests.support.core import Core
from tests.support.processes import eventually

RUNNING = {"sandbox_id": "box", "state": pb.SANDBOX_STATE_RUNNING, "launch_id": "1" * 16}
RUNNING["create_time"] = {"seconds": 1}


def build(name):
    return {"key": "gvisor_asset_hash", "value": name}


@pytest.fixture
def redis(start_redis):
    """It has only the saves that a test asks for."""
    return start_redis("--appendonly", "no")


@pytest.fixture
def replica(start_server, redis):
    return lambda: start_server("--redis-disposable", redis_url=redis.url, auth=True)


def roll_back(redis):
    redis.kill()
    redis.start()


def test_a_revoked_token_stays_revoked(replica, redis):
    admin = (server := replica()).client()
    issued = admin.issue_token(role=pb.ROLE_VIEWER)
    redis.client.save()
    admin.revoke_token(token_id=issued.token.token_id)
    roll_back(redis)
    assert list(admin.iter_tokens()) == []
    assert outcome(server.client(token=issued.secret).list_workers) == "UNAUTHENTICATED"
    server.stop()
    assert outcome(replica().client(token=issued.secret).list_workers) == "UNAUTHENTICATED"


def test_so_it_does_when_an_emptied_redis_is_filled_from_a_backup(replica, redis):
    admin = replica().client()
    issued = admin.issue_token(role=pb.ROLE_VIEWER)
    admin.create_snapshot(snapshot_id="s", runtime=worker().default_runtime)
    backup = list(admin.export_store())
    admin.revoke_token(token_id=issued.token.token_id)
    roll_back(redis)
    for part in backup:
        admin.import_store(records=part.records)
    assert outcome(admin.get_snapshot, snapshot_id="s") == "OK"
    assert list(admin.iter_tokens()) == []


def test_blocks_stay_as_they_were_last_set(replica, redis):
    admin = replica().client()
    admin.block_runtime(attribute=build("lifted"))
    redis.client.save()
    admin.unblock_runtime(attribute=build("lifted"))
    added = admin.block_runtime(attribute=build("added")).block
    roll_back(redis)
    assert admin.list_runtime_blocks().blocks == [added]
    assert replica().client().list_runtime_blocks().blocks == [added]


@pytest.mark.parametrize("comes_back", ["older", "empty"])
def test_a_pending_stop_stays_pending(replica, redis, comes_back):
    admin = replica().client()
    admin.register_worker(worker(report_sequence=1, sandbox_details=[RUNNING]))
    admin.delete_worker(worker_id="w1")
    if comes_back == "older":
        redis.client.save()
    admin.stop_sandbox(sandbox_id="box")
    roll_back(redis)
    eventually(
        lambda: redis.client.hexists("rewarm:{default/fleet}:records", f"stops/w1/{'1' * 16}")
    )
    running = {"sandboxes": [{"sandbox_id": "box"}], "sandbox_details": [RUNNING]}
    admin.register_worker(worker(report_sequence=2, **running))
    assert admin.get_sandbox(sandbox_id="box").sandbox.state == pb.SANDBOX_STATE_STOPPING


def test_so_does_the_stop_of_an_id_that_no_worker_has_reported(replica, redis):
    admin = replica().client()
    admin.stop_sandbox(sandbox_id="box")
    roll_back(redis)
    running = {"sandboxes": [{"sandbox_id": "box"}], "sandbox_details": [RUNNING]}
    admin.register_worker(worker(report_sequence=1, **running))
    assert admin.get_sandbox(sandbox_id="box").sandbox.state == pb.SANDBOX_STATE_STOPPING


def test_a_launch_that_is_reported_before_the_write_back_is_stopped_too():
    old, new = Core(), Core()
    old.decide(ownership.request_stop, "box", 0, old.now)
    new.register(worker(report_sequence=1, sandbox_details=[RUNNING]))
    for edit in recovery.of_fleet(old.fleet, new.fleet, new.now):
        new.commit(edit)
    assert [each.is_final for each in new.fleet.stops.of_sandbox("box")] == [True]


def test_a_replica_that_was_behind_takes_back_no_later_change_of_blocks():
    behind, current = Core(), Core()
    for core in (behind, current):
        core.decide(blocks.block, pb.BlockRuntimeRequest(attribute=build("a")), core.now)
    current.decide(blocks.unblock, pb.UnblockRuntimeRequest(attribute=build("a")), current.now)
    assert recovery.of_fleet(behind.fleet, current.fleet, current.now) == []


def test_the_oldest_revocations_make_room(monkeypatch):
    monkeypatch.setattr(directory, "MAX_REVOCATIONS", 2)
    view = directory.Directory()
    for key, when in (("a/x", 3), ("a/y", 1), ("a/z", 2), ("b/x", 0.5)):
        view.apply(f"revoked/{key}", 1, RevocationRecord(revoke_time=when).SerializeToString())
    assert view.excess() == ["revoked/a/y"]
