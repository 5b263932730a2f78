"""The addresses on which a published port answers."""

import socket

import pytest

from rewarm._values.addresses import Address
from rewarm_worker.network import Network
from rewarm_worker.settings import Settings
from tests.support.builders import refused
from tests.support.network_site import HOST, HOST_BEHIND, HTTPD, published_address
from tests.support.processes import eventually


@pytest.mark.parametrize(
    ("flags", "answering"),
    [
        (("--listen", f"{HOST}:0"), [HOST]),
        (("--listen", "127.0.0.1:0"), ["127.0.0.1"]),
        (("--listen", "0.0.0.0:0", "--advertise", HOST_BEHIND), [HOST_BEHIND]),
    ],
    ids=["listened", "loopback", "advertised"],
)
def test_a_port_answers_on_the_workers_address_alone(site, new_worker, create, flags, answering):
    new_worker("w1", *flags)
    address = published_address(create("web", HTTPD, ports=[80]))
    eventually(lambda: site.get(site.host, address))
    port, hosts = address.rpartition(":")[2], [HOST, HOST_BEHIND]
    from_host = [host for host in [*hosts, "127.0.0.1"] if site.get(site.host, f"{host}:{port}")]
    assert from_host == answering
    from_outside = [host for host in hosts if site.get(site.outside, f"{host}:{port}")]
    assert from_outside == [host for host in answering if host in hosts]


def test_behind_nat_a_port_answers_wherever_the_worker_listens(site, new_worker, create):
    nat = "203.0.113.9"
    site.on_host(
        "nft 'add table ip cloud; add chain ip cloud out { type nat hook output priority -110; };"
        f"add rule ip cloud out ip daddr {nat} dnat to {HOST}'"
    )
    new_worker("w1", "--listen", "0.0.0.0:0", "--advertise", nat)
    address = published_address(create("web", HTTPD, ports=[80]))
    eventually(lambda: site.get(site.outside, address.replace(nat, HOST)))


def test_a_name_that_cannot_be_looked_up_publishes_no_port(monkeypatch):
    def no_answer(*_):
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    settings = Settings(sandbox_class="gvisor", advertise="worker.example")
    network = Network(settings, Address("0.0.0.0", 7412))
    monkeypatch.setattr(socket, "getaddrinfo", no_answer)
    with refused("FAILED_PRECONDITION", "NETWORK_UNAVAILABLE"):
        network._publish_addresses("worker.example")
