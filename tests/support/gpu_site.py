"""A `Site` whose host also runs a simulated Thunder, with real workers that have virtual GPUs."""

import itertools
import json
from types import SimpleNamespace

import rewarm
from rewarm.simulate.thunder.node import write_nvidia_root
from tests.conftest import require_program
from tests.support.network_site import DNS, Site
from tests.support.processes import eventually
from tests.support.sandboxes import NEW_RUNSC, SMALL_RESOURCES, Worker, execute
from tests.support.thunder import Thunder

VIRTUAL = SMALL_RESOURCES | {"gpu_count": 2, "gpu_type": "L40S", "gpu_virtualized": True}


class GpuSite(Site):
    """The zone of the pool "default" starts with one node of four GPUs, on the host's loopback."""

    def __init__(self, folder, rootfs, stack):
        self.thunder, self._rootfs, self._numbers = Thunder(folder), rootfs, itertools.count()
        self.server_env = self.thunder.settings | {"REWARM_THUNDER_REAP_INTERVAL": "1"}
        # No agent reports the nodes' machines.
        self.server_env["REWARM_PURGE_AFTER"] = "1d"
        super().__init__(folder, rootfs / "bin/busybox", stack, self.server_env)
        self.thunder.command[:0] = self.host.prefix
        self._start(self.thunder)
        self.thunder.http.base_url = f"http://{self.relay(self.thunder.address.split(':')[1])}"
        stack.callback(self.thunder.http.close)
        self.client = stack.enter_context(rewarm.Client(self.address))
        self.store, self.mountable = folder / "store", folder / "mountable"
        self.mountable.mkdir()
        self.node = self.add_node("127.0.0.1")

    def add_node(self, address, first_port=32000, last_port=32199):
        """Enroll a node as an agent would. Return the fields with which it is confirmed."""
        owner = {"machine_id": f"node-{next(self._numbers)}", "pool": "default"}
        created = self.client.create_node_enrollment(**owner)
        self.thunder.http.post(
            "/sim/node/enroll",
            headers={"Authorization": f"Bearer {created.enrollment_token}"},
            data={"name": created.display_name, "address": address}
            | {"ports": f"{first_port}-{last_port}"},
        ).raise_for_status()
        endpoint = {"address": address, "first_port": first_port, "last_port": last_port}
        node = owner | {"enrollment_token_id": created.enrollment_token_id, "endpoint": endpoint}
        self.client.confirm_enrollment(**node)
        return node

    def new_worker(self, worker_id, *flags, has_gpus=True):
        """Return a worker that has yet to be started. Its `nvidia-smi` is the stand-in client."""
        folder = self.host.folder.with_name(worker_id)
        flags += ("--allow-path", self._rootfs, "--allow-path", self.mountable, "--dns", DNS)
        flags += ("--snapshot-store", f"file://{self.store}")
        if has_gpus:
            flags += ("--thunder-installer", f"{self.thunder.url}/install.sh")
            flags += ("--nvidia-root", write_nvidia_root(folder / "nvidia"))
        server = SimpleNamespace(address="127.0.0.1:7411")
        env = {"REWARM_RUNSC": require_program(NEW_RUNSC)}
        worker = Worker(folder, server, worker_id, *flags, env=env, prefix=self.host.prefix)
        return worker.share_runsc()

    def restart_server(self):
        """Start the server that a test has killed, and wait until the client reaches it."""
        times = self.server.log.count('"serving"') + 1
        self.server.start().wait_for_log('"serving"', times)
        self.client.with_options(timeout=60).list_workers()

    def live_clients(self):
        return set(self.thunder.state()["clients"])

    def wait_for_clients(self, *client_ids):
        eventually(lambda: self.live_clients() == set(client_ids), 60)

    def credential(self, sandbox_id="box"):
        return json.loads(execute(self.client, sandbox_id, "cat /etc/thunder/config.json")[0])

    def use_gpus(self, sandbox_id="box"):
        """Open a session from the sandbox, and return the client's id that the node has seen."""
        output, exit_code = execute(self.client, sandbox_id, "/usr/bin/nvidia-smi")
        assert exit_code == 0, output
        return output.split()[-1]

    def hold_gpus(self, sandbox_id="box"):
        """Open a session that lasts until `release_gpus`."""
        script = "/usr/bin/nvidia-smi --hold 9999 </dev/null >/tmp/held 2>&1 &"
        script += " until grep -qs simulated /tmp/held; do sleep 0.1; done; rm /tmp/held"
        assert execute(self.client, sandbox_id, script) == ("", 0)

    def release_gpus(self, sandbox_id="box"):
        execute(self.client, sandbox_id, "kill $(ps | awk '/[s]leep 9999$/ {print $1}')")
        eventually(lambda: all(session["end"] for session in self.thunder.state()["sessions"]))
