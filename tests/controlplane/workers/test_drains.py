"""Draining and resuming workers and pools."""

from tests.support.builders import candidate_ids, sandbox, worker, worker_states


def test_only_resume_lifts_a_drain(client):
    client.register_worker(worker(sandboxes=[sandbox("stays")]))
    client.drain_worker(worker_id="w1", reason="disk")
    drained = client.get_worker(worker_id="w1").worker
    assert drained.state_reason == "drained: disk"
    assert drained.sandbox_count == 1
    client.heartbeat(worker_id="w1", unhealthy_reason="hot")
    client.heartbeat(worker_id="w1")
    client.delete_worker(worker_id="w1")
    assert [drain.reason for drain in client.iter_drains()] == ["disk"]
    client.register_worker(worker(instance_id="rebooted", pool="other"))
    assert worker_states(client) == {"w1": "DRAINING"}
    assert candidate_ids(client) == []
    assert client.resume_worker(worker_id="w1").resumed
    assert candidate_ids(client) == ["w1"]


def test_a_pools_drain_covers_later_workers_and_is_lifted_on_its_own(client):
    client.register_worker(worker("a", pool="p"))
    assert client.drain_worker(pool="p").worker_count == 1
    client.register_worker(worker("b", pool="p"))
    client.register_worker(worker("c", pool="q"))
    client.drain_worker(worker_id="a")
    assert not client.resume_worker(worker_id="b").resumed
    assert candidate_ids(client) == ["c"]
    client.resume_worker(pool="p")
    assert candidate_ids(client) == ["b", "c"]
