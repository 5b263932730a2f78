"""Real Redis deployments: one with Sentinels, and a Cluster."""

import contextlib
import subprocess

import redis

from tests.support.processes import Process, Redis, eventually, free_port

_QUICK_SYNC = "--repl-diskless-sync-delay", 0


def _role(node):
    with contextlib.suppress(redis.RedisError):
        return node.popen.poll() is None and node.client.info("replication")["role"]
    return None


class _Deployment:
    def stop(self, *_):
        for process in self.processes:
            if process.popen:
                process.kill()

    def masters(self):
        return [node for node in self.nodes if _role(node) == "master"]

    def wait_for_replicas(self):
        def are_linked():
            replicas = [node for node in self.nodes if _role(node) == "slave"]
            links = [node.client.info("replication")["master_link_status"] for node in replicas]
            return links == ["up"] * (len(self.nodes) // 2)

        eventually(are_linked)


class Sentinels(_Deployment):
    """A master, a replica, and three Sentinels that fail over within seconds."""

    def __init__(self, folder):
        master = Redis(folder / "a", *_QUICK_SYNC)
        self.nodes = [
            master,
            Redis(folder / "b", "--replicaof", "127.0.0.1", master.port, *_QUICK_SYNC),
        ]
        self.ports, self.sentinels = [free_port() for _ in range(3)], []
        for port in self.ports:
            self.sentinels.append(
                Process(
                    ["redis-server", "sentinel.conf", "--sentinel"], folder / str(port), "sentinel"
                )
            )
            (folder / str(port) / "sentinel.conf").write_text(
                f"bind 127.0.0.1\nport {port}\nsentinel monitor main 127.0.0.1 {master.port} 2\n"
                "sentinel down-after-milliseconds main 1500\nsentinel failover-timeout main 3000\n"
            )
        self.processes, self.popen = [*self.sentinels, *self.nodes], True
        self.url = f"redis+sentinel://{','.join(f'127.0.0.1:{port}' for port in self.ports)}/main"

    def start(self):
        for node in self.nodes:
            node.start()
        self.wait_for_replicas()
        for sentinel in self.sentinels:
            sentinel.start()
        for sentinel in self.sentinels:
            sentinel.wait_for_log("+sentinel", times=2)
            sentinel.wait_for_log("+slave")
        return self


class Cluster(_Deployment):
    """Three masters, each with a replica."""

    def __init__(self, folder):
        options = "--cluster-enabled", "yes", "--cluster-node-timeout", 2000, *_QUICK_SYNC
        self.nodes = [
            Redis(folder / str(n), *options, "--cluster-port", free_port()) for n in range(6)
        ]
        self.processes, self.popen = self.nodes, True
        self.url = self.nodes[0].url

    def start(self):
        for node in self.nodes:
            node.start()
        self.cli(
            "create", *(f"127.0.0.1:{node.port}" for node in self.nodes), "--cluster-replicas", 1
        )
        self.wait_for_replicas()
        eventually(
            lambda: all(node.client.cluster("info")["cluster_state"] == "ok" for node in self.nodes)
        )
        return self

    def cli(self, *words):
        command = ["redis-cli", "--cluster", *map(str, words), "--cluster-yes"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    def move_slot(self, tag, target):
        """Move one hash tag's slot to `target` key by key, as `reshard` does."""
        slot = target.client.cluster("keyslot", tag)
        source = next(
            node for node in self.masters() if node.client.cluster("countkeysinslot", slot)
        )
        if source is target:
            return
        ids = {node: node.client.cluster("myid") for node in (source, target)}
        target.client.cluster("setslot", slot, "importing", ids[source])
        source.client.cluster("setslot", slot, "migrating", ids[target])
        for key in source.client.cluster("getkeysinslot", slot, 100):
            source.client.migrate("127.0.0.1", target.port, [key], 0, 5000)
        for node in (target, source):
            node.client.cluster("setslot", slot, "node", ids[target])
