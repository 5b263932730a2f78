"""A small real installation for the tests of the SDK, the CLI and the examples."""

import contextlib
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.support.processes import Server
from tests.support.sandboxes import Worker


class Cluster:
    """A server, and the workers w1 and w2, which share a snapshot store."""

    def __init__(self, folder, allowed_path, runsc, *server_flags):
        self._folder, self._server_flags = folder, ("--lease-ttl", 3600, *server_flags)
        self._flags = ["--runsc", runsc, "--allow-path", allowed_path]
        self._flags += ["--snapshot-store", f"file://{folder}/store"]

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.server = Server(self._folder, *self._server_flags, auth=True).start()
            stack.callback(self.server.stop)
            token = {"REWARM_TOKEN": self.server.admin_token}
            self.settings = token | {"REWARM_SERVER": self.server.address}
            self.client, self.workers = self.server.client(), []
            for name in ("w1", "w2"):
                worker = Worker(self._folder / name, self.server, name, *self._flags, env=token)
                stack.callback(worker.share_runsc().start().stop)
                self.workers.append(worker)
            for worker in self.workers:
                worker.wait_for_log('"registered"')
            stack.callback(self.clear)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def sandbox_ids(self):
        return [sandbox.sandbox_id for sandbox in self.client.iter_sandboxes()]

    def snapshot_ids(self):
        return [snapshot.snapshot_id for snapshot in self.client.iter_snapshots()]

    def clear(self):
        for template in self.client.iter_templates():
            self.client.delete_template(template_id=template.template_id)
        for sandbox_id in self.sandbox_ids():
            self.client.stop_sandbox(sandbox_id=sandbox_id, grace_period={})
        for snapshot_id in self.snapshot_ids():
            self.client.delete_snapshot(snapshot_id=snapshot_id)


def add_python(root):
    """Install this Python and its numpy in a root file system, as /usr/local/bin/python."""
    stdlib, packages = (Path(sysconfig.get_path(name)) for name in ("stdlib", "platlib"))
    library = root / "usr/local/lib" / stdlib.name
    unused = "site-packages", "test", "tests", "config-*", "*.opt-?.pyc", "idlelib", "ensurepip"
    ignore = shutil.ignore_patterns(*unused)
    shutil.copytree(stdlib, library, ignore=ignore)
    for name in ("numpy", "numpy.libs"):
        shutil.copytree(packages / name, library / name, ignore=ignore)
    (root / "usr/local/bin").mkdir()
    shutil.copy(sys.executable, root / "usr/local/bin/python")
    programs = sys.executable, *stdlib.glob("lib-dynload/*.so"), *library.glob("numpy/**/*.so")
    linked = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for name, path in set(re.findall(r"(?:(\S+) => )?(/\S+) \(0x", linked)):
        if not Path(path).is_relative_to(root):
            # The loader is found by its path, and searches /lib for the rest.
            copy = root / "lib" / name if name and "/" not in name else root / (name or path)[1:]
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
    return root
