"""A host, the world outside it and a machine behind it, in network namespaces of their own."""

import socketserver
import subprocess
import sys
import threading

from tests.support.processes import BIN, Process
from tests.support.sandboxes import LinuxNamespaces, execute

# OUTSIDE stands for the internet. Its namespace also has the non-public addresses.
HOST, OUTSIDE = "192.0.2.1", "192.0.2.2"
PRIVATE, NEARBY, SHARED, LINK_LOCAL = "10.1.0.7", "10.2.0.7", "100.64.0.7", "169.254.77.7"
DNS = "192.168.0.53"
OUTSIDE_ADDRESSES = OUTSIDE, PRIVATE, NEARBY, SHARED, LINK_LOCAL, DNS
# The host's second network, and a machine on it.
HOST_BEHIND, BEHIND = "172.20.0.1", "172.20.0.2"
IP_FORWARD = "/proc/sys/net/ipv4/ip_forward"
NETWORK_STATE = ["rewarm-", "rewarm0", "inet rewarm", "forwarding:2"]
# A web server whose page exists only in the sandbox's memory.
HTTPD = "mkdir /tmp/www; echo $RANDOM$RANDOM >/tmp/www/index.html; exec httpd -f -p 80 -h /tmp/www"
# A DNS server that resolves every name to its second argument.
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


class Site:
    """Three network namespaces: a host, the outside world, and a machine behind the host."""

    def __init__(self, folder, busybox, stack, server_env=None):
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
            *(
                (self.outside, f"ip address add {target}/32 dev up0")
                for target in OUTSIDE_ADDRESSES[1:]
            ),
            (self.outside, f"ip route add default via {HOST}"),
            (self.host, f"{back}; ip address add {HOST_BEHIND}/24 dev lan0; ip link set lan0 up"),
            (self.behind, f"ip address add {BEHIND}/24 dev lan0; ip link set lan0 up"),
            (self.behind, f"ip route add default via {HOST_BEHIND}"),
            # A new namespace inherits the machine's setting.
            (self.host, f"echo 0 >{IP_FORWARD}"),
        ):
            assert where.run(script).returncode == 0
        (folder / "index.html").write_text("a page")
        web = [busybox, "httpd", "-f", "-p", "8000", "-h", folder]
        self.serve(self.host, "host-web", *web)
        self.serve(self.outside, "web", *web)
        self.serve(self.outside, "names", sys.executable, "-c", NAME_SERVER, DNS, OUTSIDE)
        self.server = None
        self.replace_server(folder / "server", server_env)
        self.address = self.relay(7411)

    def replace_server(self, data_dir, env=None):
        if self.server:
            self.server.stop()
            self.server.log_path.unlink()
        command = BIN / "rewarm-server", "--no-auth", "--data-dir", data_dir
        self.server = self.serve(self.host, "server", *command, env=env)
        self.server.wait_for_log('"serving"')

    def get(self, where, address, seconds=20):
        return where.run(f"timeout {seconds} {self._busybox} wget -qO- http://{address}/").stdout

    def is_routing(self):
        """Return whether the host forwards between its own two networks."""
        return bool(self.get(self.behind, f"{OUTSIDE}:8000", seconds=2))

    def on_host(self, script):
        result = self.host.run(script)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def ruleset(self):
        """Return the sorted words of the host's ruleset, whose chains can be in any order."""
        return sorted(self.host.run("nft list ruleset").stdout.replace(",", " ").split())

    def leftovers(self):
        """Return the kinds of sandbox network state that exist on the host."""
        # grep's status is 2 if a link is deleted while it reads, and it still prints the others.
        forwarding = "grep -s . /proc/sys/net/ipv4/conf/*/forwarding || [ $? = 2 ]"
        output = self.on_host(f"ip netns list; ip -o link; nft list tables; {forwarding}")
        return [kind for kind in NETWORK_STATE if kind in output]

    def _start(self, process):
        self._stack.callback(lambda: process.popen and process.stop())
        return process.start()

    def serve(self, where, name, *command, env=None):
        return self._start(Process([*where.prefix, *command], self._folder, name, env))

    def relay(self, port):
        """Return an address on the test's own loopback that is relayed to a port on the host's."""
        command = [*self.host.prefix, self._busybox, "nc", "127.0.0.1", str(port)]

        def forward(connection, *_):
            subprocess.run(command, stdin=connection, stdout=connection, check=False)

        relay = self._stack.enter_context(
            socketserver.ThreadingTCPServer(("127.0.0.1", 0), forward)
        )
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        self._stack.callback(relay.shutdown)
        return f"127.0.0.1:{relay.server_address[1]}"


def published_address(sandbox):
    (endpoint,) = sandbox.endpoints
    return endpoint.address


def reachable_hosts(client, sandbox_id, hosts=OUTSIDE_ADDRESSES, seconds=2):
    """Return the hosts whose web server the sandbox can reach."""
    get = f"timeout {seconds} wget -qO /dev/null"
    tries = (f"{get} http://{host}:8000/ && echo {host}" for host in hosts)
    return set(
        execute(client, sandbox_id, f"exec 2>/dev/null; {' & '.join(tries)} & wait")[0].split()
    )


def resolves(client, sandbox_id):
    return OUTSIDE in execute(client, sandbox_id, "nslookup -type=a outside.test")[0]
