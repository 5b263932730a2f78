"""Workers that one test after another borrows, since starting one costs more than most tests do."""

import contextlib

from tests.support.processes import Redis, Server
from tests.support.sandboxes import Worker


class Lender:
    """A server of its own, and workers on one snapshot store. Those not lent out are drained."""

    namespace = "lent"

    def __init__(self, folder, allowed):
        self._folder = folder
        self._allowed = allowed
        self._kinds = {}
        self._lent = []
        self.store = f"file://{folder}/store"

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            redis = Redis(self._folder).start()
            stack.callback(redis.kill)
            self.server = Server(self._folder, "--lease-ttl", 3600, redis_url=redis.url, auth=True)
            self.server.redis = redis
            stack.callback(self.server.start().stop)
            self._client = self.server.client(namespace=self.namespace)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def lend(self, *flags):
        """A worker with these flags that runs nothing, on a host of its own."""
        of_kind = self._kinds.setdefault(flags, [])
        worker = next((each for each in of_kind if each not in self._lent), None)
        if worker is None:
            of_kind.append(worker := self._start(flags))
        self._lent.append(worker)
        self._client.resume_worker(worker_id=worker.id)
        return worker

    def take_back(self):
        """Leaves no sandbox that runs, no snapshot, and no worker but its own."""
        client, lent, self._lent = self._client, self._lent, []
        ours = {worker.id for worker in self._workers()}
        for other in {each.worker_id for each in client.iter_workers()} - ours:
            client.delete_worker(worker_id=other)
        for worker in lent:
            if worker.popen.poll() is not None:
                worker.restart()
            client.drain_worker(worker_id=worker.id)
            for sandbox in list(client.iter_sandboxes(worker_id=worker.id)):
                client.stop_sandbox(sandbox_id=sandbox.sandbox_id, grace_period={})
        for snapshot in list(client.iter_snapshots()):
            client.delete_snapshot(snapshot_id=snapshot.snapshot_id)

    def _workers(self):
        return [worker for of_kind in self._kinds.values() for worker in of_kind]

    def _start(self, flags):
        worker_id = f"lent{len(self._workers())}"
        flags += "--allow-path", self._allowed, "--snapshot-store", self.store
        env = {
            "REWARM_TOKEN": self.server.admin_token,
            "REWARM_NAMESPACE": self.namespace,
            "REWARM_LOG_LEVEL": "debug",
        }
        worker = Worker(self._folder / worker_id / "w", self.server, worker_id, *flags, env=env)
        self._stack.callback(lambda: worker.popen and worker.stop())
        return worker.restart()
