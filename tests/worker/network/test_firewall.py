"""The host's forwarding, and the repair of its nftables table."""

import subprocess
import sys

import pytest

from tests.support.network_site import (
    HOST,
    HTTPD,
    IP_FORWARD,
    OUTSIDE,
    OUTSIDE_ADDRESSES,
    PRIVATE,
    published_address,
    reachable_hosts,
)
from tests.support.processes import eventually

# Accepts one connection, and prints whether a line is echoed: at once, and again after input.
ECHO_CHECK = r"""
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


def test_the_host_forwards_for_sandboxes_alone(site, client, new_worker, create):
    first = new_worker("w1")
    create("one", "sleep 600", network=True)
    assert not site.is_routing()
    # Neither a restarted worker nor a new one may mistake that forwarding for the host's.
    first.kill()
    site.on_host("nft flush ruleset")
    assert site.is_routing()
    first.restart()
    new_worker("w2")
    create("two", "sleep 600", network=True, worker_id="w2")
    assert not site.is_routing()
    assert reachable_hosts(client, "one") == {OUTSIDE}


@pytest.mark.parametrize(
    "switches", [IP_FORWARD, "/proc/sys/net/ipv4/conf/[ul][pa]*/forwarding"], ids=["all", "each"]
)
def test_a_host_that_is_a_router_keeps_routing(site, client, new_worker, create, switches):
    site.on_host(f"echo 1 | tee {switches}")
    new_worker("w1")
    create("box", "sleep 600", network=True)
    assert site.is_routing()
    client.stop_sandbox(sandbox_id="box", grace_period={})
    assert site.is_routing()
    site.on_host(f"echo 0 | tee {switches}")


def test_a_bridge_of_the_host_still_carries_its_own_traffic(site, new_worker, create):
    site.on_host("ip link add br0 up type bridge nf_call_iptables 1")
    for number, where in enumerate((site.outside, site.behind), 1):
        peer = f"peer name wire netns {where.popen.pid}"
        site.on_host(f"ip link add port{number} up master br0 type veth {peer}")
        inside = f"ip address add 172.21.0.{number}/24 dev wire; ip link set wire up"
        assert where.run(inside).returncode == 0
    new_worker("w1")
    create("box", "sleep 600", network=True)
    assert site.get(site.behind, "172.21.0.1:8000") == "a page"


def test_the_host_can_become_a_router_and_cease_to_be_one(site, client, new_worker, create):
    new_worker("w1")
    create("box", "sleep 600", network=True)
    site.on_host(f"echo 1 >{IP_FORWARD}")
    eventually(site.is_routing)
    site.on_host(f"echo 0 >{IP_FORWARD}")
    eventually(lambda: reachable_hosts(client, "box") == {OUTSIDE})
    assert not site.is_routing()


def test_any_worker_repairs_the_table_for_all(site, client, new_worker, create):
    away = new_worker("away", "--listen", f"{HOST}:0")
    new_worker("w1")
    address = published_address(create("web", HTTPD, ports=[80], worker_id="away"))
    create("box", "sleep 600", egress={"allow": [PRIVATE]}, worker_id="w1")
    page, intact = eventually(lambda: site.get(site.outside, address)), site.ruleset()
    away.kill()
    for damage in (
        "flush ruleset",
        "flush chain inet rewarm from_sandboxes",
        "flush map inet rewarm ports",
        "insert rule inet rewarm from_sandboxes accept",
        "add table inet rewarm { flags dormant; }",
    ):
        site.on_host(f"nft '{damage}'")
        eventually(lambda: site.ruleset() == intact)
    assert site.get(site.outside, address) == page
    assert reachable_hosts(client, "box", [HOST, *OUTSIDE_ADDRESSES]) == {PRIVATE}
    away.restart()


def test_a_start_and_a_stop_change_only_their_own_rules(site, client, new_worker, create):
    worker = new_worker("w1")
    create("first", "sleep 600", ports=[80])
    before = site.ruleset()
    create("second", "sleep 600", ports=[80, 81], network=True)
    client.stop_sandbox(sandbox_id="second", grace_period={})
    assert site.ruleset() == before
    assert worker.log.count("rewriting the firewall table") == 1


def test_a_connection_made_while_the_table_was_gone_is_cut(site, client, new_worker, create):
    (gate := site.host.folder.with_name("gate")).mkdir()
    worker = new_worker("w1", "--allow-path", gate)
    # When the gate opens, the sandbox connects to the host and echoes each line.
    wait = f"until [ -e /gate/open ]; do sleep 0.1; done; exec nc {HOST} 9000 -e cat"
    create("box", wait, network=True, mounts=[{"source": str(gate), "target": "/gate"}])
    worker.kill()
    site.on_host("nft flush ruleset")
    command = [*site.host.prefix, sys.executable, "-uc", ECHO_CHECK]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as host:
        assert host.stdout.readline() == "listening\n"
        (gate / "open").touch()
        assert host.stdout.readline() == "answered\n"
        worker.restart()
        eventually(site.ruleset)
        assert host.communicate("\n")[0] == "cut\n"
