"""Two real workers with virtual GPUs, a real agent as their node, and their snapshot store."""

import contextlib
import os
import re
from pathlib import Path
from types import SimpleNamespace

from rewarm.simulate.thunder.node import write_nvidia_root
from tests.chaos import deployments
from tests.chaos.waiting import until
from tests.support.network_site import DNS
from tests.support.processes import BIN, Process
from tests.support.sandboxes import Worker
from tests.support.snapshots import read_unpacked

# The simulated node has four GPUs.
_OVERSUBSCRIPTION, CAPACITY = 1.5, 6
_CREDENTIAL = re.compile(rb'"clientId": "(c-\d+)"[^}]{0,100}"authToken": "\w+"')


@contextlib.asynccontextmanager
async def running(folder, deployment, rootfs):
    """Start the agent and the workers. On exit, stop them and their sandboxes."""
    fleet, thunder = Fleet(folder, deployment, rootfs), deployment.thunder
    with contextlib.ExitStack() as stack:
        for worker in fleet.workers.values():
            stack.callback(lambda worker=worker: worker.popen and worker.stop())
        await deployments.start(stack, fleet.agent, *fleet.workers.values())
        await until("the node enrolls", lambda: thunder.state()["hosts"], 0.3)
        (zone_id,) = thunder.state()["zones"]
        target = {"defaultOversubscriptionTarget": _OVERSUBSCRIPTION}
        path = f"/zones/{zone_id}/oversubscription-targets"
        thunder.api("PUT", path, json=target).raise_for_status()
        yield fleet


class Fleet:
    def __init__(self, folder, deployment, rootfs):
        self.rootfs, self._store, self._scanned = rootfs, folder / "store", set()
        self._store.mkdir(parents=True)
        replicas = SimpleNamespace(address=",".join(it.address for it in deployment.servers))
        installer = "--thunder-installer", f"{deployment.thunder.url}/install.sh"
        flags = *installer, "--nvidia-root", write_nvidia_root(folder / "nvidia"), "--dns", DNS
        flags += "--allow-path", rootfs, "--snapshot-store", f"file://{self._store}"
        self.workers = {name: Worker(folder / name, replicas, name, *flags) for name in "ab"}
        node = folder / "node"
        command = [BIN / "rewarm-agent", "--server", replicas.address, "--data-dir", node / "data"]
        command += [*installer, "--pool", "default", "--thunder-address", "127.0.0.1"]
        self.agent = Process(command, node, "agent", {"THUNDER_SIM_ROOT": node})
        self.agent.env["PATH"] = f"{node}/bin:{self.agent.env['PATH']}"

    def scan_snapshots(self):
        """Yield a folder and a client's id for each credential in a newly stored file."""
        for folder, _, names in os.walk(self._store / "default"):
            for path in (Path(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    if (version := (path, path.stat().st_size)) not in self._scanned:
                        self._scanned.add(version)
                        for client_id in set(_CREDENTIAL.findall(read_unpacked(path))):
                            yield str(path.parent.relative_to(self._store)), client_id.decode()
