"""The Redis configurations that a server refuses, and those that raise an alert."""

import pytest

from rewarm_server.store.redis import RedisStore
from tests.support.processes import BIN, Process, eventually, free_port
from tests.support.sandboxes import LinuxNamespaces
from tests.support.web import WebServer

NO_AOF = "--appendonly", "no"
# Managed services disable CONFIG.
NO_CONFIG = "--rename-command", "CONFIG", ""


def startup_error(run, *flags, program="rewarm-server"):
    result = run(*program.split(), "--listen", f"127.0.0.1:{free_port()}", *flags)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def risks(server):
    return {kind for kind, count in server.samples("rewarm_store_risks", "risk").items() if count}


def test_a_redis_that_may_evict_our_keys_is_refused(start_redis, run):
    redis = start_redis("--maxmemory-policy", "allkeys-lru", *NO_CONFIG)
    assert "noeviction" in startup_error(run, "--redis-url", redis.url, "--redis-disposable")


def test_a_redis_that_evicts_only_keys_with_a_ttl_is_not_a_risk(
    start_redis, start_process, tmp_path
):
    redis = start_redis("--maxmemory-policy", "volatile-lru", *NO_CONFIG)
    assert risks(start_process(WebServer(tmp_path, redis_url=redis.url))) == set()


@pytest.mark.parametrize("program", ["rewarm-server", "rewarm up"])
def test_a_new_installation_needs_an_aof_or_a_replica(start_redis, run, program):
    redis = start_redis(*NO_AOF, *NO_CONFIG)
    assert "--redis-disposable" in startup_error(run, "--redis-url", redis.url, program=program)
    assert redis.client.keys() == []


def test_a_disposable_redis_needs_no_aof_or_replica(start_redis, start_process, tmp_path):
    url = start_redis(*NO_AOF).url
    assert risks(start_process(WebServer(tmp_path, "--redis-disposable", redis_url=url))) == set()


def test_a_replica_is_enough_and_losing_it_only_raises_an_alert(
    start_redis, start_process, tmp_path
):
    master = start_redis(*NO_AOF, *NO_CONFIG, "--repl-diskless-sync-delay", 0)
    replica = start_redis(*NO_AOF, "--replicaof", "127.0.0.1", master.port)
    eventually(lambda: master.client.info()["connected_slaves"])
    server = start_process(WebServer(tmp_path, redis_url=master.url))
    assert risks(server) == set()
    replica.kill()
    eventually(lambda: risks(server) == {"durability"})
    server.stop()
    assert risks(server.start()) == {"durability"}
    replica.start()
    eventually(lambda: risks(server) == set())


@pytest.mark.parametrize("kind", ["redis-7.0", "valkey", "sentinel", "cluster"])
async def test_every_master_is_checked(shared_redis, kind):
    redis = shared_redis(kind)
    store = RedisStore(redis.url)
    masters = redis.masters() if hasattr(redis, "nodes") else [redis]
    assert await store.risks() == []
    masters[-1].client.config_set("maxmemory-policy", "allkeys-random")
    assert [risk.kind for risk in await store.risks()] == ["eviction"]
    await store.close()


async def test_a_redis_that_is_nearly_full_or_denies_info_is_a_risk(redis):
    store = RedisStore(redis.url)
    redis.client.config_set("maxmemory", 1)
    assert [risk.kind for risk in await store.risks()] == ["memory"]
    redis.client.execute_command("ACL", "SETUSER", "default", "-info")
    assert [risk.kind for risk in await store.risks()] == ["unchecked"]
    await store.close()


SENTINEL = "bind 127.0.0.1 192.0.2.1\nprotected-mode no\nsentinel monitor main 192.0.2.1 6379 1\n"
CLUSTER = "--cluster-enabled yes --cluster-announce-ip 192.0.2.1"


@pytest.mark.usefixtures("root")
@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("redis://192.0.2.1", ""),
        ("redis+sentinel://192.0.2.1/main", ""),
        ("redis+sentinel://127.0.0.1/main", ""),
        ("redis://127.0.0.1", CLUSTER),
    ],
    ids=["given", "a Sentinel", "named by a Sentinel", "named by a Cluster"],
)
def test_plaintext_off_loopback_must_be_allowed(start_process, tmp_path, url, options):
    private = start_process(LinuxNamespaces(tmp_path))
    assert private.run("ip address add 192.0.2.1/32 dev lo").returncode == 0

    def start(name, *command):
        return start_process(Process([*private.prefix, *command], tmp_path, name))

    # Entering a mount namespace changes the working directory, so pass --dir.
    common_flags = "--dir", tmp_path, "--appendonly", "yes", "--protected-mode", "no"
    start("redis", "redis-server", *common_flags, *options.split()).wait_for_log("Ready to accept")
    if options:
        private.run("redis-cli cluster addslotsrange 0 16383")
        eventually(lambda: "cluster_state:ok" in private.run("redis-cli cluster info").stdout)
    if "sentinel" in url:
        (settings := tmp_path / "sentinel.conf").write_text(SENTINEL)
        start("sentinel", "redis-server", settings, "--sentinel").wait_for_log("+monitor")
    refused = start("refused", BIN / "rewarm-server", "--redis-url", url)
    assert refused.popen.wait(60) != 0
    assert "--allow-plaintext" in refused.log
    assert "cmdstat_eval" not in private.run("redis-cli info commandstats").stdout
    allowed = start("allowed", BIN / "rewarm-server", "--redis-url", url, "--allow-plaintext")
    allowed.wait_for_log('"serving"')
