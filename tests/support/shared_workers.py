"""Workers that tests share one after another, since starting one costs more than most tests do."""

import contextlib

from tests.support.processes import Redis, Server
from tests.support.sandboxes import Worker


class SharedWorkers:
    """A server, and workers that share one snapshot store. Idle workers are kept drained."""

    namespace = "lent"

    def __init__(self, folder, allowed_path):
        self._folder = folder
        self._allowed_path = allowed_path
        self._workers_by_flags = {}
        self._in_use = []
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

    def acquire(self, *flags):
        """Return an idle worker with these flags and its own host folder. Start one if needed."""
        matching = self._workers_by_flags.setdefault(flags, [])
        worker = next((idle for idle in matching if idle not in self._in_use), None)
        if worker is None:
            matching.append(worker := self._start(flags))
        self._in_use.append(worker)
        self._client.resume_worker(worker_id=worker.id)
        return worker

    def release_all(self):
        """Stop all sandboxes, and delete all snapshots and the workers that the test registered."""
        client, in_use, self._in_use = self._client, self._in_use, []
        shared_ids = {worker.id for worker in self._workers()}
        for worker_id in {entry.worker_id for entry in client.iter_workers()} - shared_ids:
            client.delete_worker(worker_id=worker_id)
        for worker in in_use:
            if worker.popen.poll() is not None:
                worker.restart()
            client.drain_worker(worker_id=worker.id)
        for sandbox in list(client.iter_sandboxes()):
            client.stop_sandbox(sandbox_id=sandbox.sandbox_id, grace_period={})
        for snapshot in list(client.iter_snapshots()):
            client.delete_snapshot(snapshot_id=snapshot.snapshot_id)

    def _workers(self):
        return [worker for matching in self._workers_by_flags.values() for worker in matching]

    def _start(self, flags):
        worker_id = f"lent{len(self._workers())}"
        flags += "--allow-path", self._allowed_path, "--snapshot-store", self.store
        env = {
            "REWARM_TOKEN": self.server.admin_token,
            "REWARM_NAMESPACE": self.namespace,
            "REWARM_LOG_LEVEL": "debug",
        }
        worker = Worker(self._folder / worker_id / "w", self.server, worker_id, *flags, env=env)
        self._stack.callback(lambda: worker.popen and worker.stop())
        return worker.share_runsc().restart()
