"""Real rewarm-workers, and their sandboxes and snapshots as /proc and the disk show them."""

import contextlib
import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

from tests.chaos import deployments
from tests.support.sandboxes import Worker

# The lease is short, because most faults last until a worker is purged.
LEASE_FLAGS = "--lease-ttl", 3, "--purge-after", 3
SHARING = ["a", "b", "c"]
_STORES = dict.fromkeys(SHARING, "shared") | {"apart": "other", "storeless": None}
# The command line of gVisor's kernel, which is the sandbox.
_KERNEL = re.compile(r"\0boot\0.*?--bundle=([^\0]+)")


def find_kernels(folders):
    """Return the folder of each launch in these folders that has a process of gVisor's kernel."""
    found = set()
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            kernel = _KERNEL.search(path.read_text(errors="replace"))
            if kernel and (bundle := Path(kernel[1])).parent in folders:
                found.add(bundle)
    return found


class RealFleet:
    def __init__(self, folder, servers, rootfs):
        self.rootfs, self.workers = rootfs, {}
        self._folder, self._names = folder, {}
        all_replicas = SimpleNamespace(address=",".join(server.address for server in servers))
        for name, store in _STORES.items():
            flags = ["--allow-path", rootfs]
            flags += ["--snapshot-store", f"file://{folder}/stores/{store}"] if store else []
            self.workers[name] = Worker(folder / name, all_replicas, name, *flags)
        self._bundles = {worker.worker_dir / "sandboxes" for worker in self.workers.values()}

    @contextlib.asynccontextmanager
    async def running(self):
        """Start the workers. On exit, stop them and their sandboxes."""
        for store in filter(None, _STORES.values()):
            (self._folder / "stores" / store).mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            for worker in self.workers.values():
                stack.callback(lambda worker=worker: worker.popen and worker.stop())
            await deployments.start(stack, *self.workers.values())
            yield self

    def launches(self):
        """Return the sandbox id of each launch whose kernel is running, without asking Rewarm."""
        found = {}
        for bundle in find_kernels(self._bundles):
            with contextlib.suppress(OSError):
                found[bundle.name] = self._name(bundle)
        return found

    def stored(self):
        """Return the ids of snapshots with files in a snapshot store or on the storeless worker."""
        found = {path.parts[-3] for path in self._folder.glob("stores/*/default/[!.]*/b3-*/*")}
        for manifest in self.workers["storeless"].worker_dir.glob("snapshots/*/manifest.json"):
            with contextlib.suppress(OSError):
                found.add(json.loads(manifest.read_text())["snapshot_id"])
        return sorted(found)

    def shared_files(self):
        """Return the files of the snapshot stores' layers and root file systems, and their pins."""
        found = []
        for store in filter(None, set(_STORES.values())):
            for kind in (".pages", ".roots"):
                walk = os.walk(self._folder / "stores" / store / "default" / kind)
                found += (f"{folder}/{name}" for folder, _, names in walk for name in names)
        return sorted(found)

    def is_saving(self, worker, launch_id):
        return (worker.worker_dir / "sandboxes" / launch_id / "checkpoint/image").exists()

    def is_uploading(self, worker):
        store = self._folder / "stores/shared/default"
        with contextlib.suppress(FileNotFoundError):
            uploads = (store / ".unfinished" / worker.id).iterdir()
            return any((store / ".pages/copies" / upload.name).exists() for upload in uploads)
        return False

    def _name(self, bundle):
        if bundle not in self._names:
            record = json.loads((bundle / "record.json").read_text())
            self._names[bundle] = record["sandbox"]["sandbox_id"]
        return self._names[bundle]
