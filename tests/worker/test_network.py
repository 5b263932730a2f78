"""Sandbox networks, between namespaces of the test's own: a host, and the world outside it."""

import json
import sys
from types import SimpleNamespace

import pytest

from tests.conftest import program
from tests.support.processes import BIN, Process, eventually
from tests.support.sandboxes import NEW, OLD, Namespaces, Worker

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


@pytest.fixture
def site(running, tmp_path, rootfs):
    program("nft")
    host, outside = (running(Namespaces(tmp_path / name)) for name in ("host", "outside"))
    wire = f"ip link add up0 type veth peer name up0 netns {outside.popen.pid}"
    for where, script in (
        (host, f"{wire}; ip address add {HOST}/24 dev up0; ip link set up0 up"),
        (host, f"ip route add default via {OUTSIDE}"),
        (outside, f"ip address add {OUTSIDE}/24 dev up0; ip address add {LINK_LOCAL}/32 dev up0"),
        (outside, "ip link set up0 up"),
    ):
        assert where.run(script).returncode == 0
    (tmp_path / "index.html").write_text("a page")
    busybox = rootfs / "bin/busybox"
    web = [busybox, "httpd", "-f", "-p", "8000", "-h", tmp_path]
    names = [sys.executable, "-c", NAME_SERVER, OUTSIDE]
    for number, (where, command) in enumerate(((host, web), (outside, web), (outside, names))):
        running(Process([*where.prefix, *command], tmp_path, f"service{number}"))
    command = [*host.prefix, BIN / "rewarm-server", "--no-auth", "--data-dir", tmp_path / "server"]
    running(Process(command, tmp_path, "server")).wait_for_log('"serving"')

    def start_worker(worker_id, *flags, runsc=NEW):
        flags += (
            "--allow-path",
            rootfs,
            "--dns",
            OUTSIDE,
            "--snapshot-store",
            f"file://{tmp_path}/store",
        )
        server = SimpleNamespace(address="127.0.0.1:7411")
        env = {"REWARM_RUNSC": program(runsc)}
        worker = running(
            Worker(tmp_path / worker_id, server, worker_id, *flags, env=env, prefix=host.prefix)
        )
        worker.wait_for_log('"registered"')
        site.worker = worker
        return worker

    def sandbox(verb, *words):
        return site.worker.run(BIN / "rewarm", "sandbox", verb, *words)

    def serve(*words):
        """Gives the address of its published port."""
        (endpoint,) = json.loads(sandbox(words[0], "--json", *words[1:]))["sandbox"]["endpoints"]
        return endpoint["address"]

    def get(where, address):
        return where.run(f"timeout 5 {busybox} wget -qO- http://{address}/").stdout

    site = SimpleNamespace(
        host=host, outside=outside, start_worker=start_worker, sandbox=sandbox, serve=serve, get=get
    )
    return site


def test_an_http_server_answers_before_and_after_a_move(site, rootfs):
    first = site.start_worker("w1", "--listen", f"{HOST}:0")
    before = site.serve("run", "web", "--rootfs", rootfs, "--port", 80, "--", "sh", "-c", HTTPD)
    page = eventually(lambda: site.get(site.outside, before))
    site.sandbox("checkpoint", "web", "copy", "--leave-running")
    first.kill()
    assert (site.get(site.outside, before), site.get(site.host, before)) == (page, page)
    first.restart()
    site.sandbox("checkpoint", "web", "s")
    assert site.get(site.outside, before) == ""

    site.start_worker("w2")
    after = site.serve("restore", "s", "web", "--worker", "w2")
    assert [site.get(site.host, after) for _ in range(3)] == [page] * 3
    # That worker is on loopback, and so are its ports.
    assert site.get(site.outside, after.replace("127.0.0.1", HOST)) == ""
    assert (
        site.sandbox("exec", "web", "--", "wget", "-qO-", "http://outside.test:8000/") == "a page"
    )
    site.sandbox("stop", "web")
    left = site.host.run(
        "ip netns list; ip -o link; nft list map inet rewarm loopback_ports"
    ).stdout
    assert ("rewarm0" in left, "rewarm-" in left, "elements" in left) == (False, False, False)


@pytest.mark.parametrize("sandbox_class", ["gvisor", "container"])
def test_only_the_way_out_is_open(site, rootfs, sandbox_class):
    worker = site.start_worker("w1", "--listen", f"{HOST}:0", "--sandbox-class", sandbox_class)
    flags = "--rootfs", rootfs, "--sandbox-class", sandbox_class
    published = site.serve(
        "run", "web", *flags, "--port", 80, "--", "sh", "-c", f"mkdir -p /tmp; {HTTPD}"
    )
    eventually(lambda: site.get(site.outside, published))
    site.sandbox("run", "box", *flags, "--network", "--", "sleep", "600")
    addresses = {
        each["sandbox"]["sandbox_id"]: each["address"] for each in worker.records().values()
    }
    prefix, _, last = addresses["box"].rpartition(".")

    closed = [
        f"{HOST}:8000",
        f"{prefix}.{int(last) - 1}:8000",
        f"{LINK_LOCAL}:8000",
        f"{addresses['web']}:80",
        published,
    ]
    # Each of them does answer the host, so a refusal is the firewall's.
    assert all(site.get(site.host, each) for each in closed)
    tries = (
        f"timeout 2 wget -qO /dev/null http://{each}/ && echo {each}"
        for each in [*closed, "outside.test:8000"]
    )
    assert (
        site.sandbox("exec", "box", "--", "sh", "-c", " & ".join(tries) + " & wait")
        == "outside.test:8000\n"
    )

    site.outside.run(f"ip route add 10.211.0.0/16 via {HOST}")
    assert (
        site.outside.run(
            f"{rootfs}/bin/busybox timeout 1 {rootfs}/bin/wget -qO- http://{addresses['web']}/"
        ).stdout
        == ""
    )


def test_the_old_build_serves_but_refuses_the_checkpoint_that_would_kill_it(site, rootfs):
    site.start_worker("w1", runsc=OLD)
    address = site.serve("run", "web", "--rootfs", rootfs, "--port", 80, "--", "sh", "-c", HTTPD)
    page = eventually(lambda: site.get(site.host, address))
    with pytest.raises(AssertionError, match="a sandbox with a network"):
        site.sandbox("checkpoint", "web", "s")
    assert site.get(site.host, address) == page
