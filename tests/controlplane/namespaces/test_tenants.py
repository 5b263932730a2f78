from rewarm import v1 as pb
from tests.support.builders import candidate_ids, refused, runtime, worker, worker_states
from tests.support.processes import eventually


def test_two_tenants_with_the_same_ids_see_nothing_of_each_other(server, namespace):
    tenant_a, tenant_b = (
        server.client(token=server.client(namespace=name).issue_token(role=pb.ROLE_ADMIN).secret)
        for name in (namespace, f"{namespace}-b")
    )
    for client, build in ((tenant_a, "a"), (tenant_b, "b")):
        client.register_worker(worker(default=runtime(build=build)))
        client.create_snapshot(snapshot_id="s", worker_id="w1")
        client.reserve(sandbox_id="box", snapshot_id="s")
    assert candidate_ids(tenant_a, runtime(build="b")) == []
    runtime_id = tenant_b.get_snapshot(snapshot_id="s").snapshot.runtime_id
    with refused("NOT_FOUND"):
        tenant_a.get_runtime(runtime_id=runtime_id)
    (token_b,) = tenant_b.iter_tokens()
    assert not tenant_a.revoke_token(token_id=token_b.token_id).revoked
    tenant_a.drain_worker(pool="default")
    tenant_a.block_runtime(attribute={"key": "architecture", "value": "amd64"})
    tenant_a.delete_snapshot(snapshot_id="s")
    tenant_a.delete_worker(worker_id="w1")
    assert candidate_ids(tenant_b, snapshot_id="s") == ["w1"]
    assert tenant_b.release(sandbox_id="box").released


def test_only_the_root_admin_picks_a_namespace(server, client, namespace):
    secret = client.issue_token(role=pb.ROLE_ADMIN).secret
    assert worker_states(server.client(token=secret, namespace=namespace)) == {}
    with refused("PERMISSION_DENIED", "NOT_YOUR_NAMESPACE"):
        server.client(token=secret, namespace="default").list_workers()
    with refused("INVALID_ARGUMENT"):
        server.client(namespace="a}/b").list_workers()


def test_reads_and_refused_writes_in_a_mistyped_namespace_leave_no_trace(server):
    typo = server.client(namespace="tpyo")
    assert worker_states(typo) == {}
    assert list(typo.iter_snapshots()) == []
    assert typo.get_coverage().snapshot_count == 0
    with refused("NOT_FOUND"):
        typo.heartbeat(worker_id="w1")
    assert b"tpyo" not in server.redis.contents()


def test_servers_that_share_redis_each_serve_only_their_namespace(start_server, redis):
    flags = "--lease-ttl", 1, "--purge-after", 3600
    a, b = (
        start_server("--namespace", name, *flags, redis_url=redis.url, auth=True) for name in "ab"
    )
    for server in (a, b):
        server.client().register_worker(worker())
    # Each namespace has its own leader. Otherwise one of these workers would stay READY.
    for client in (a.client(), b.client()):
        eventually(lambda client=client: worker_states(client) == {"w1": "LOST"})
    with refused("PERMISSION_DENIED", "NAMESPACE_NOT_SERVED"):
        a.client(namespace="b").list_workers()
    with refused("PERMISSION_DENIED", "NAMESPACE_NOT_SERVED"):
        a.client(token=b.client().issue_token(role=pb.ROLE_ADMIN).secret).list_workers()


def test_a_replica_runs_controllers_for_a_namespace_that_it_never_got_a_call_for(
    start_server, redis
):
    first = start_server("--lease-ttl", 1, redis_url=redis.url)
    first.client(namespace="tenant").register_worker(worker())
    first.kill()
    start_server("--lease-ttl", 1, "--purge-after", 1, redis_url=redis.url)
    eventually(lambda: not redis.client.hexists("rewarm:{tenant/fleet}:records", "workers/w1"))
