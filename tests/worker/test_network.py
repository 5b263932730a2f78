"""Sandbox networks, between namespaces of the test's own: a host, and the world outside it."""

import contextlib
import json
import socketserver
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

import rewarm
from tests.conftest import program
from tests.support.builders import refused
from tests.support.processes import BIN, Process, eventually
from tests.support.sandboxes import NEW, OLD, Namespaces, Worker, execute

HOST, OUTSIDE, LINK_LOCAL = "192.0.2.1", "192.0.2.2", "169.254.77.7"
# Its page exists in its memory alone.
HTTPD = "mkdir /tmp/www; echo $RANDOM$RANDOM >/tmp/www/index.html; exec httpd -f -p 80 -h /tmp/www"
# Gives its own address for every name.
NAME_SERVER = r"""
import socket, sys
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind((sys.argv[1], 53))
record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(sys.argv[1])
while True:
    query, peer = server.recvfrom(512)
    is_ipv4 = query.endswith(b"\0\1\0\1")
    header = query[:2] + b"\x81\x80\0\1\0" + bytes([is_ipv4]) + bytes(4)
    server.sendto(header + query[12:] + record * is_ipv4, peer)
"""


class Site:
    """A host with a server, a link, and outside it a web server and a name server."""

    def __init__(self, folder, busybox, stack):
        self._folder, self._busybox, self._stack = folder, busybox, stack
        self.host, self.outside = (
            self._start(Namespaces(folder / name)) for name in ("host", "outside")
        )
        wire = f"ip link add up0 type veth peer name up0 netns {self.outside.popen.pid}"
        for where, script in (
            (self.host, f"{wire}; ip address add {HOST}/24 dev up0; ip link set up0 up"),
            (self.host, f"ip route add default via {OUTSIDE}"),
            (self.outside, f"ip address add {OUTSIDE}/24 dev up0; ip link set up0 up"),
            (self.outside, f"ip address add {LINK_LOCAL}/32 dev up0"),
        ):
            assert where.run(script).returncode == 0
        (folder / "index.html").write_text("a page")
        web = [busybox, "httpd", "-f", "-p", "8000", "-h", folder]
        self._serve(self.host, "host-web", *web)
        self._serve(self.outside, "web", *web)
        self._serve(self.outside, "names", sys.executable, "-c", NAME_SERVER, OUTSIDE)
        server = BIN / "rewarm-server", "--no-auth", "--data-dir", folder / "server"
        self._serve(self.host, "server", *server).wait_for_log('"serving"')
        self.address = self._relay()

    def get(self, where, address, seconds=20):
        return where.run(f"timeout {seconds} {self._busybox} wget -qO- http://{address}/").stdout

    def left(self):
        """What sandboxes have on the host."""
        shown = "ip netns list; ip -o link; nft list table inet rewarm | sed -n '/map /,/set /p'"
        said = self.host.run(shown).stdout
        return [each for each in ("rewarm-", "rewarm0", "elements") if each in said]

    def _start(self, process):
        self._stack.callback(lambda: process.popen and process.stop())
        return process.start()

    def _serve(self, where, name, *command):
        return self._start(Process([*where.prefix, *command], self._folder, name))

    def _relay(self):
        """Gives an address on our own loopback that leads to the server."""
        command = [*self.host.prefix, self._busybox, "nc", "127.0.0.1", "7411"]

        def carry(connection, *_):
            subprocess.run(command, stdin=connection, stdout=connection, check=False)

        relay = self._stack.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), carry))
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        self._stack.callback(relay.shutdown)
        return f"127.0.0.1:{relay.server_address[1]}"


@pytest.fixture(scope="module")
def site(tmp_path_factory, rootfs):
    program("nft")
    with contextlib.ExitStack() as stack:
        yield Site(tmp_path_factory.mktemp("site"), rootfs / "bin/busybox", stack)


@pytest.fixture
def client(site, namespace):
    with rewarm.Client(site.address, namespace=namespace) as connected:
        yield connected


@pytest.fixture
def hosting(site, client, namespace, running, rootfs):
    """Starts a worker on the host. Once its sandboxes are stopped, nothing of them may be left."""

    def start(worker_id, *flags, runsc=NEW):
        folder = site.host.folder.with_name(namespace)
        flags += (
            "--allow-path",
            rootfs,
            "--dns",
            OUTSIDE,
            "--snapshot-store",
            f"file://{folder}/store",
        )
        server = SimpleNamespace(address="127.0.0.1:7411")
        env = {"REWARM_RUNSC": program(runsc), "REWARM_NAMESPACE": namespace}
        worker = Worker(
            folder / worker_id, server, worker_id, *flags, env=env, prefix=site.host.prefix
        )
        running(worker).wait_for_log('"registered"')
        return worker

    yield start
    for sandbox in list(client.iter_sandboxes()):
        client.stop_sandbox(sandbox_id=sandbox.sandbox_id, grace_period={})
    assert site.left() == []


def published(sandbox):
    (endpoint,) = sandbox.endpoints
    return endpoint.address


def test_an_http_server_answers_before_and_after_a_move(site, client, hosting, rootfs):
    first = hosting("w1", "--listen", f"{HOST}:0")
    flags = "--json", "--rootfs", rootfs, "--port", 80
    said = first.run(BIN / "rewarm", "sandbox", "run", "web", *flags, "--", "sh", "-c", HTTPD)
    before = json.loads(said)["sandbox"]["endpoints"][0]["address"]
    page = eventually(lambda: site.get(site.outside, before))
    client.checkpoint_sandbox(sandbox_id="web", snapshot_id="copy", leave_running=True)
    first.kill()
    assert (site.get(site.outside, before), site.get(site.host, before)) == (page, page)
    first.restart()
    client.checkpoint_sandbox(sandbox_id="web", snapshot_id="s")
    assert site.get(site.outside, before) == ""

    hosting("w2")
    after = published(
        client.create_sandbox(sandbox_id="web", snapshot_id="s", worker_id="w2").sandbox
    )
    assert [site.get(site.host, after) for _ in range(3)] == [page] * 3
    # That worker is on loopback, and so are its ports.
    assert site.get(site.outside, after.replace("127.0.0.1", HOST)) == ""
    assert execute(client, "web", "wget -qO- http://outside.test:8000/") == ("a page", 0)
    assert site.left() == ["rewarm-", "rewarm0", "elements"]


@pytest.mark.parametrize("sandbox_class", ["gvisor", "container"])
def test_only_the_way_out_is_open(site, client, hosting, create, rootfs, sandbox_class):
    worker = hosting("w1", "--listen", f"{HOST}:0", "--sandbox-class", sandbox_class)
    web = published(
        create("web", f"mkdir -p /tmp; {HTTPD}", ports=[80], sandbox_class=sandbox_class)
    )
    eventually(lambda: site.get(site.outside, web))
    flags = "--rootfs", rootfs, "--sandbox-class", sandbox_class, "--network"
    worker.run(BIN / "rewarm", "sandbox", "run", "box", *flags, "--", "sleep", "600")
    addresses = {
        each["sandbox"]["sandbox_id"]: each["address"] for each in worker.records().values()
    }
    prefix, _, last = addresses["box"].rpartition(".")

    closed = [
        f"{HOST}:8000",
        f"{prefix}.{int(last) - 1}:8000",
        f"{LINK_LOCAL}:8000",
        f"{addresses['web']}:80",
        web,
    ]
    # Each of them does answer the host, so a refusal is the firewall's.
    assert all(site.get(site.host, each) for each in closed)
    assert execute(client, "box", "wget -qO- http://outside.test:8000/") == ("a page", 0)
    tries = (f"timeout 2 wget -qO /dev/null http://{each}/ && echo {each}" for each in closed)
    assert execute(client, "box", f"exec 2>/dev/null; {' & '.join(tries)} & wait")[0] == ""

    assert site.outside.run(f"ip route replace 10.211.0.0/16 via {HOST}").returncode == 0
    assert site.get(site.outside, addresses["web"], seconds=1) == ""


def test_the_old_build_serves_but_refuses_the_checkpoint_that_would_kill_it(
    site, client, hosting, create
):
    hosting("w1", runsc=OLD)
    address = published(create("web", HTTPD, ports=[80]))
    page = eventually(lambda: site.get(site.host, address))
    with refused("FAILED_PRECONDITION", "RUNSC_TOO_OLD"):
        client.checkpoint_sandbox(sandbox_id="web", snapshot_id="s")
    assert site.get(site.host, address) == page


def test_the_network_of_a_sandbox_whose_record_is_lost_goes_with_it(site, client, hosting, create):
    worker = hosting("w1")
    sandbox = create("web", "sleep 600", ports=[80])
    worker.kill()
    (worker.own / "sandboxes" / sandbox.launch_id / "record.json").write_text("{")
    worker.restart()
    client.stop_sandbox(sandbox_id="web", grace_period={})
    assert site.left() == []
