"""Sandbox networks, between namespaces of the test's own: a host, and the world outside it."""

import contextlib
import json
import socket
import socketserver
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

import rewarm
from rewarm import v1 as pb
from rewarm._values.addresses import Address
from rewarm_worker.network import Network
from rewarm_worker.settings import Settings
from tests.conftest import require_program
from tests.support.builders import count_rejections, refused
from tests.support.processes import BIN, Process, eventually
from tests.support.sandboxes import NEW_RUNSC, OLD_RUNSC, LinuxNamespaces, Worker, execute
from tests.support.snapshots import checkpoint, restore

# OUTSIDE stands for the internet. The same namespace has the addresses that are not public.
HOST, OUTSIDE = "192.0.2.1", "192.0.2.2"
PRIVATE, NEARBY, SHARED, LINK_LOCAL = "10.1.0.7", "10.2.0.7", "100.64.0.7", "169.254.77.7"
NAMES = "192.168.0.53"
FAR = OUTSIDE, PRIVATE, NEARBY, SHARED, LINK_LOCAL, NAMES
# The host's second network, and a machine on it.
HOST_BEHIND, BEHIND = "172.20.0.1", "172.20.0.2"
IP_FORWARD = "/proc/sys/net/ipv4/ip_forward"
TRACES = ["rewarm-", "rewarm0", "inet rewarm", "forwarding:2"]
# Its page exists in its memory alone.
HTTPD = "mkdir /tmp/www; echo $RANDOM$RANDOM >/tmp/www/index.html; exec httpd -f -p 80 -h /tmp/www"
# Gives its second argument for every name.
NAME_SERVER = r"""
import socket, sys
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind((sys.argv[1], 53))
record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(sys.argv[2])
while True:
    query, peer = server.recvfrom(512)
    is_ipv4 = query.endswith(b"\0\1\0\1")
    header = query[:2] + b"\x81\x80\0\1\0" + bytes([is_ipv4]) + bytes(4)
    server.sendto(header + query[12:] + record * is_ipv4, peer)
"""
# Takes one connection, and says whether a line comes back: at once, and again when it is asked.
CALLED = r"""
import socket
server = socket.create_server(("", 9000))
server.settimeout(30)
print("listening")
peer = server.accept()[0]
peer.settimeout(3)
for is_last in (False, True):
    try:
        peer.sendall(b"hello\n")
        print("answered" if peer.recv(64) else "cut")
    except OSError:
        print("cut")
    if not is_last:
        input()
"""


class Site:
    """A host with a server, a web server and a name server outside it, and a machine behind it."""

    def __init__(self, folder, busybox, stack):
        self._folder, self._busybox, self._stack = folder, busybox, stack
        self.host, self.outside, self.behind = (
            self._start(LinuxNamespaces(folder / name)) for name in ("host", "outside", "behind")
        )
        back = f"ip link add lan0 type veth peer name lan0 netns {self.behind.popen.pid}"
        wire = f"ip link add up0 type veth peer name up0 netns {self.outside.popen.pid}"
        for where, script in (
            (self.host, f"{wire}; ip address add {HOST}/24 dev up0; ip link set up0 up"),
            (self.host, f"ip route add default via {OUTSIDE}"),
            (self.outside, f"ip address add {OUTSIDE}/24 dev up0; ip link set up0 up"),
            *((self.outside, f"ip address add {each}/32 dev up0") for each in FAR[1:]),
            (self.outside, f"ip route add default via {HOST}"),
            (self.host, f"{back}; ip address add {HOST_BEHIND}/24 dev lan0; ip link set lan0 up"),
            (self.behind, f"ip address add {BEHIND}/24 dev lan0; ip link set lan0 up"),
            (self.behind, f"ip route add default via {HOST_BEHIND}"),
            # A new namespace has the machine's setting.
            (self.host, f"echo 0 >{IP_FORWARD}"),
        ):
            assert where.run(script).returncode == 0
        (folder / "index.html").write_text("a page")
        web = [busybox, "httpd", "-f", "-p", "8000", "-h", folder]
        self._serve(self.host, "host-web", *web)
        self._serve(self.outside, "web", *web)
        self._serve(self.outside, "names", sys.executable, "-c", NAME_SERVER, NAMES, OUTSIDE)
        self._server = None
        self.replace_server(folder / "server")
        self.address = self._relay()

    def replace_server(self, data_dir, env=None):
        if self._server:
            self._server.stop()
            self._server.log_path.unlink()
        command = BIN / "rewarm-server", "--no-auth", "--data-dir", data_dir
        self._server = self._serve(self.host, "server", *command, env=env)
        self._server.wait_for_log('"serving"')

    def get(self, where, address, seconds=20):
        return where.run(f"timeout {seconds} {self._busybox} wget -qO- http://{address}/").stdout

    def routes(self):
        """Say whether the host forwards between its own two networks."""
        return bool(self.get(self.behind, f"{OUTSIDE}:8000", seconds=2))

    def on_host(self, script):
        done = self.host.run(script)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def ruleset(self):
        """Give the words of the host's ruleset, whose chains can be in any order."""
        return sorted(self.host.run("nft list ruleset").stdout.replace(",", " ").split())

    def left(self):
        """What sandboxes have on the host."""
        shown = "ip netns list; ip -o link; nft list tables; grep . /proc/sys/net/ipv4/conf/*/forw*"
        said = self.on_host(shown)
        return [each for each in TRACES if each in said]

    def _start(self, process):
        self._stack.callback(lambda: process.popen and process.stop())
        return process.start()

    def _serve(self, where, name, *command, env=None):
        return self._start(Process([*where.prefix, *command], self._folder, name, env))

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
    require_program("nft")
    with contextlib.ExitStack() as stack:
        yield Site(tmp_path_factory.mktemp("site"), rootfs / "bin/busybox", stack)


@pytest.fixture
def client(site, namespace):
    with rewarm.Client(site.address, namespace=namespace) as connected:
        yield connected


@pytest.fixture
def hosting(site, client, namespace, start_process, rootfs):
    """Starts a worker on the host. Once its sandboxes are stopped, nothing of them may be left."""

    def start(worker_id, *flags, runsc=NEW_RUNSC, env=None):
        folder = site.host.folder.with_name(namespace)
        flags += (
            "--allow-path",
            rootfs,
            "--dns",
            NAMES,
            "--snapshot-store",
            f"file://{folder}/store",
        )
        server = SimpleNamespace(address="127.0.0.1:7411")
        env = {"REWARM_RUNSC": require_program(runsc), "REWARM_NAMESPACE": namespace} | (env or {})
        worker = Worker(
            folder / worker_id, server, worker_id, *flags, env=env, prefix=site.host.prefix
        )
        start_process(worker).wait_for_log('"registered"')
        return worker

    yield start
    for sandbox in list(client.iter_sandboxes()):
        client.stop_sandbox(sandbox_id=sandbox.sandbox_id, grace_period={})
    site.on_host(f"echo 0 >{IP_FORWARD}")
    assert site.left() == []


def published(sandbox):
    (endpoint,) = sandbox.endpoints
    return endpoint.address


def reached(client, sandbox_id, hosts=FAR):
    """Give those of the hosts whose web server answers the sandbox."""
    tries = (f"timeout 2 wget -qO /dev/null http://{each}:8000/ && echo {each}" for each in hosts)
    return set(
        execute(client, sandbox_id, f"exec 2>/dev/null; {' & '.join(tries)} & wait")[0].split()
    )


def resolves(client, sandbox_id):
    return OUTSIDE in execute(client, sandbox_id, "nslookup -type=a outside.test")[0]


def test_an_http_server_answers_before_and_after_a_move(site, client, hosting, rootfs):
    first = hosting("w1", "--listen", f"{HOST}:0")
    flags = "--json", "--rootfs", rootfs, "--port", 80, "--network"
    said = first.run(BIN / "rewarm", "sandbox", "run", "web", *flags, "--", "sh", "-c", HTTPD)
    before = json.loads(said)["sandbox"]["endpoints"][0]["address"]
    page = eventually(lambda: site.get(site.outside, before))
    client.checkpoint_sandbox(sandbox_id="web", snapshot_id="copy", leave_running=True)
    first.kill()
    assert site.get(site.outside, before) == page
    assert site.get(site.host, before) == page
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
    assert site.left() == TRACES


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
        *(f"{each}:8000" for each in FAR[1:]),
        f"{addresses['web']}:80",
        web,
    ]
    # Each of them does answer the host, so a refusal is the firewall's.
    assert all(site.get(site.host, each) for each in closed)
    assert execute(client, "box", "wget -qO- http://outside.test:8000/") == ("a page", 0)
    tries = (f"timeout 2 wget -qO /dev/null http://{each}/ && echo {each}" for each in closed)
    assert execute(client, "box", f"exec 2>/dev/null; {' & '.join(tries)} & wait")[0] == ""

    assert site.get(site.outside, addresses["web"], seconds=1) == ""


def test_the_old_build_serves_but_refuses_the_checkpoint_that_would_kill_it(
    site, client, hosting, create
):
    hosting("w1", runsc=OLD_RUNSC)
    address = published(create("web", HTTPD, ports=[80]))
    page = eventually(lambda: site.get(site.host, address))
    with refused("FAILED_PRECONDITION", "RUNSC_TOO_OLD"):
        client.checkpoint_sandbox(sandbox_id="web", snapshot_id="s")
    assert site.get(site.host, address) == page


def test_the_network_of_a_sandbox_whose_record_is_lost_goes_with_it(site, client, hosting, create):
    worker = hosting("w1")
    sandbox = create("web", "sleep 600", ports=[80])
    worker.kill()
    (worker.worker_dir / "sandboxes" / sandbox.launch_id / "record.json").write_text("{")
    worker.restart()
    client.stop_sandbox(sandbox_id="web", grace_period={})
    assert site.left() == []


def test_the_spec_and_the_worker_open_ranges(site, client, hosting, create):
    hosting("w1", "--allow-egress", "10.0.0.0/8")
    cases = {
        "default": ({"network": True}, {OUTSIDE, PRIVATE, NEARBY}),
        "wider": (
            {"network": True, "egress": {"allow": [SHARED], "deny": ["10.2.0.0/16"]}},
            {OUTSIDE, PRIVATE, SHARED},
        ),
        "listed": ({"egress": {"allow": ["10.1.0.0/16"]}}, {PRIVATE}),
        "closed": ({"network": True, "egress": {"deny": ["0.0.0.0/0"]}}, set()),
        "served": ({"ports": [80]}, set()),
    }
    for name, (spec, expected) in cases.items():
        create(name, "sleep 600", **spec)
        assert reached(client, name) == expected, name
        assert resolves(client, name), name
        client.stop_sandbox(sandbox_id=name, grace_period={})


def test_no_range_opens_the_host_or_another_sandbox(site, client, hosting, create):
    worker = hosting("w1")
    create("web", HTTPD.replace("80", "8000"), network=True)
    (other,) = (each["address"] for each in worker.records().values())
    eventually(lambda: site.get(site.host, f"{other}:8000"))
    create("box", "sleep 600", egress={"allow": [HOST, other, OUTSIDE]})
    assert reached(client, "box", [HOST, other, OUTSIDE]) == {OUTSIDE}


def test_a_restore_inherits_or_replaces_egress(site, client, hosting, rootfs):
    worker = hosting("w1")

    def sandbox(*words):
        worker.run(BIN / "rewarm", "sandbox", *words)

    sandbox("run", "box", "--rootfs", rootfs, "--allow-egress", PRIVATE, "--", "sleep", "600")
    checkpoint(client)
    client.create_sandbox(sandbox_id="same", snapshot_id="s")
    assert reached(client, "same") == {PRIVATE}
    sandbox("restore", "s", "closed", "--deny-egress", "0.0.0.0/0")
    assert reached(client, "closed") == set()
    # It has kept its interface, although nothing in its spec asks for one now.
    checkpoint(client, "later", "closed")
    sandbox("restore", "later", "opened", "--allow-egress", "10.2.0.0/16")
    assert reached(client, "opened") == {NEARBY}


def test_a_restore_cannot_add_a_network(client, hosting, create):
    hosting("w1")
    create()
    checkpoint(client)
    with refused("INVALID_ARGUMENT") as caught:
        client.create_sandbox(
            sandbox_id="b", snapshot_id="s", spec={"egress": {"allow": [PRIVATE]}}
        )
    assert "spec.egress.allow" in str(caught.value)


@pytest.mark.parametrize(
    ("flags", "answering"),
    [
        (("--listen", f"{HOST}:0"), [HOST]),
        (("--listen", "127.0.0.1:0"), ["127.0.0.1"]),
        (("--listen", "0.0.0.0:0", "--advertise", HOST_BEHIND), [HOST_BEHIND]),
    ],
    ids=["listened", "loopback", "advertised"],
)
def test_a_port_answers_on_the_workers_address_alone(site, hosting, create, flags, answering):
    hosting("w1", *flags)
    address = published(create("web", HTTPD, ports=[80]))
    eventually(lambda: site.get(site.host, address))
    port, hosts = address.rpartition(":")[2], [HOST, HOST_BEHIND]
    from_host = [each for each in [*hosts, "127.0.0.1"] if site.get(site.host, f"{each}:{port}")]
    assert from_host == answering
    from_outside = [each for each in hosts if site.get(site.outside, f"{each}:{port}")]
    assert from_outside == [each for each in answering if each in hosts]


def test_behind_nat_a_port_answers_wherever_the_worker_listens(site, hosting, create):
    nat = "203.0.113.9"
    site.on_host(
        "nft 'add table ip cloud; add chain ip cloud out { type nat hook output priority -110; };"
        f"add rule ip cloud out ip daddr {nat} dnat to {HOST}'"
    )
    hosting("w1", "--listen", "0.0.0.0:0", "--advertise", nat)
    address = published(create("web", HTTPD, ports=[80]))
    eventually(lambda: site.get(site.outside, address.replace(nat, HOST)))


def test_a_name_that_cannot_be_looked_up_publishes_no_port(monkeypatch):
    def no_answer(*_):
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    settings = Settings(sandbox_class="gvisor", advertise="worker.example")
    network = Network(settings, Address("0.0.0.0", 7412))
    monkeypatch.setattr(socket, "getaddrinfo", no_answer)
    with refused("FAILED_PRECONDITION", "NETWORK_UNAVAILABLE"):
        network._publishing("worker.example")


def test_the_host_forwards_for_sandboxes_alone(site, client, hosting, create):
    first = hosting("w1")
    create("one", "sleep 600", network=True)
    assert not site.routes()
    # Neither a restart nor another worker takes that forwarding for the host's own.
    first.kill()
    site.on_host("nft flush ruleset")
    assert site.routes()
    first.restart()
    hosting("w2")
    create("two", "sleep 600", network=True, worker_id="w2")
    assert not site.routes()
    assert reached(client, "one") == {OUTSIDE}


@pytest.mark.parametrize(
    "switches", [IP_FORWARD, "/proc/sys/net/ipv4/conf/[ul][pa]*/forwarding"], ids=["all", "each"]
)
def test_a_router_stays_one(site, client, hosting, create, switches):
    site.on_host(f"echo 1 | tee {switches}")
    hosting("w1")
    create("box", "sleep 600", network=True)
    assert site.routes()
    client.stop_sandbox(sandbox_id="box", grace_period={})
    assert site.routes()
    site.on_host(f"echo 0 | tee {switches}")


def test_a_bridge_of_the_host_still_carries_its_own_traffic(site, hosting, create):
    site.on_host("ip link add br0 up type bridge nf_call_iptables 1")
    for number, where in enumerate((site.outside, site.behind), 1):
        peer = f"peer name wire netns {where.popen.pid}"
        site.on_host(f"ip link add port{number} up master br0 type veth {peer}")
        inside = f"ip address add 172.21.0.{number}/24 dev wire; ip link set wire up"
        assert where.run(inside).returncode == 0
    hosting("w1")
    create("box", "sleep 600", network=True)
    assert site.get(site.behind, "172.21.0.1:8000") == "a page"


def test_the_host_can_become_a_router_and_cease_to_be_one(site, client, hosting, create):
    hosting("w1")
    create("box", "sleep 600", network=True)
    site.on_host(f"echo 1 >{IP_FORWARD}")
    eventually(site.routes)
    site.on_host(f"echo 0 >{IP_FORWARD}")
    eventually(lambda: reached(client, "box") == {OUTSIDE})
    assert not site.routes()


def test_any_worker_repairs_the_table_for_all(site, client, hosting, create):
    away = hosting("away", "--listen", f"{HOST}:0")
    hosting("w1")
    address = published(create("web", HTTPD, ports=[80], worker_id="away"))
    create("box", "sleep 600", egress={"allow": [PRIVATE]}, worker_id="w1")
    page, whole = eventually(lambda: site.get(site.outside, address)), site.ruleset()
    away.kill()
    for damage in (
        "flush ruleset",
        "flush chain inet rewarm from_sandboxes",
        "flush map inet rewarm ports",
        "insert rule inet rewarm from_sandboxes accept",
        "add table inet rewarm { flags dormant; }",
    ):
        site.on_host(f"nft '{damage}'")
        eventually(lambda: site.ruleset() == whole)
    assert site.get(site.outside, address) == page
    assert reached(client, "box", [HOST, *FAR]) == {PRIVATE}
    away.restart()


def test_a_start_and_a_stop_change_only_their_own_rules(site, client, hosting, create):
    worker = hosting("w1")
    create("first", "sleep 600", ports=[80])
    before = site.ruleset()
    create("second", "sleep 600", ports=[80, 81], network=True)
    client.stop_sandbox(sandbox_id="second", grace_period={})
    assert site.ruleset() == before
    assert worker.log.count("table anew") == 1


def test_a_connection_made_while_the_table_was_gone_is_cut(site, client, hosting, create):
    (gate := site.host.folder.with_name("gate")).mkdir()
    worker = hosting("w1", "--allow-path", gate)
    # Once told to, it connects, and then answers each line.
    wait = f"until [ -e /gate/open ]; do sleep 0.1; done; exec nc {HOST} 9000 -e cat"
    create("box", wait, network=True, mounts=[{"source": str(gate), "target": "/gate"}])
    worker.kill()
    site.on_host("nft flush ruleset")
    command = [*site.host.prefix, sys.executable, "-uc", CALLED]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as host:
        assert host.stdout.readline() == "listening\n"
        (gate / "open").touch()
        assert host.stdout.readline() == "answered\n"
        worker.restart()
        eventually(site.ruleset)
        assert host.communicate("\n")[0] == "cut\n"


def test_what_0_1_started_and_saved_comes_under_the_new_default(
    site, client, hosting, create, released
):
    site.replace_server(site.host.folder.with_name("server-0.1"), env=released)
    worker = hosting("w1", "--listen", f"{HOST}:0", env=released)
    address = published(create("web", HTTPD, ports=[80], network=True))
    page = eventually(lambda: site.get(site.outside, address))
    assert reached(client, "web", [OUTSIDE, PRIVATE]) == {OUTSIDE, PRIVATE}
    checkpoint(client, "s", "web", leave_running=True)

    site.replace_server(site.host.folder.with_name("server-0.1"))
    eventually(lambda: client.get_worker(worker_id="w1").worker.state == pb.WORKER_STATE_READY)
    for asked in (
        lambda: create("new", network=True),
        lambda: create("new", ports=[80]),
        lambda: restore(client, spec={"egress": {"deny": [OUTSIDE]}}),
    ):
        with refused("FAILED_PRECONDITION") as caught:
            asked()
        assert count_rejections(caught.value.rejections) == {"CAPABILITY": 1}

    del worker.env["PYTHONPATH"]
    worker.restart()
    eventually(lambda: reached(client, "web") == {OUTSIDE})
    assert site.get(site.outside, address) == page
    assert site.get(site.outside, address.replace(HOST, HOST_BEHIND)) == ""
    twin = published(restore(client, "s", "twin"))
    assert reached(client, "twin") == {OUTSIDE}
    assert site.get(site.outside, twin) == page
