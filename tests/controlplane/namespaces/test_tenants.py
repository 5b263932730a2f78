from rewarm import v1 as pb
from tests.support.builders import candidates, refused, runtime, states, worker
from tests.support.processes import eventually


def test_two_tenants_with_the_same_ids_see_nothing_of_each_other(server, namespace):
    ours, theirs = (
        server.client(token=server.client(namespace=name).issue_token(role=pb.ROLE_ADMIN).secret)
        for name in (namespace, f"{namespace}-b")
    )
    for client, build in ((ours, "ours"), (theirs, "theirs")):
        client.register_worker(worker(default=runtime(build=build)))
        client.create_snapshot(snapshot_id="s", worker_id="w1")
        client.reserve(sandbox_id="box", snapshot_id="s")
    assert candidates(ours, runtime(build="theirs")) == []
    their_runtime = theirs.get_snapshot(snapshot_id="s").snapshot.runtime_id
    with refused("NOT_FOUND"):
        ours.get_runtime(runtime_id=their_runtime)
    (their_token,) = theirs.iter_tokens()
    assert not ours.revoke_token(token_id=their_token.token_id).revoked
    ours.drain_worker(pool="default")
    ours.block_runtime(attribute={"key": "architecture", "value": "amd64"})
    ours.delete_snapshot(snapshot_id="s")
    ours.delete_worker(worker_id="w1")
    assert candidates(theirs, snapshot_id="s") == ["w1"]
    assert theirs.release(sandbox_id="box").released


def test_only_the_root_admin_picks_a_namespace(server, client, namespace):
    secret = client.issue_token(role=pb.ROLE_ADMIN).secret
    assert states(server.client(token=secret, namespace=namespace)) == {}
    with refused("PERMISSION_DENIED", "NOT_YOUR_NAMESPACE"):
        server.client(token=secret, namespace="default").list_workers()
    with refused("INVALID_ARGUMENT"):
        server.client(namespace="a}/b").list_workers()


def test_reads_and_refused_writes_in_a_mistyped_namespace_leave_no_trace(server):
    typo = server.client(namespace="tpyo")
    assert states(typo) == {}
    assert list(typo.iter_snapshots()) == []
    assert typo.get_coverage().snapshot_count == 0
    with refused("NOT_FOUND"):
        typo.heartbeat(worker_id="w1")
    assert b"tpyo" not in server.redis.contents()


def test_a_server_for_each_tenant(start_server, redis):
    flags = "--lease-ttl", 1, "--purge-after", 3600
    a, b = (
        start_server("--namespace", name, *flags, redis_url=redis.url, auth=True) for name in "ab"
    )
    for server in (a, b):
        server.client().register_worker(worker())
    # Each has a leader of its own, or one of these would stay READY.
    for client in (a.client(), b.client()):
        eventually(lambda client=client: states(client) == {"w1": "LOST"})
    with refused("PERMISSION_DENIED", "NAMESPACE_NOT_SERVED"):
        a.client(namespace="b").list_workers()
    with refused("PERMISSION_DENIED", "NAMESPACE_NOT_SERVED"):
        a.client(token=b.client().issue_token(role=pb.ROLE_ADMIN).secret).list_workers()


def test_a_replica_keeps_house_for_a_namespace_that_it_was_never_asked_about(start_server, redis):
    first = start_server("--lease-ttl", 1, redis_url=redis.url)
    first.client(namespace="tenant").register_worker(worker())
    first.kill()
    start_server("--lease-ttl", 1, "--purge-after", 1, redis_url=redis.url)
    eventually(lambda: not redis.client.hexists("rewarm:{tenant/fleet}:records", "workers/w1"))
