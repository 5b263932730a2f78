"""Real processes on loopback, for the tests and the benchmarks."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
from collections import deque
from pathlib import Path

import grpc
import psutil
import redis
from grpc_health.v1 import health_pb2, health_pb2_grpc

import rewarm
from tests.support import forks

BIN = forks.BIN
# Options for httpx on loopback: skip proxies, and the 50 ms that loading CA certificates takes.
PLAIN_HTTP = {"trust_env": False, "verify": False, "timeout": 60}
_ports, _port_locks = iter(range(10_000 + os.getpid() % 50 * 300, 32_000)), deque()


def eventually(condition, timeout=30):
    """Poll until the condition returns a true value, and return that value."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < timeout, f"the condition was still false after {timeout} s"
        # Back off, because a poll is often a call that slows down the process being waited for.
        time.sleep(min(max(0.02, waited / 10), 0.2))
    return result


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    """Return a port below the ephemeral range, so no outgoing connection takes it in a restart.

    Binding the UDP port of the same number locks it against parallel test processes.
    """
    for port in _ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            _port_locks.append(socket.socket(type=socket.SOCK_DGRAM))
            for sock in (_port_locks[-1], probe):
                sock.bind(("127.0.0.1", port))
            if len(_port_locks) > 200:
                _port_locks.popleft().close()
            return port
        _port_locks.pop().close()
    raise AssertionError("no free port")


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def environment(folder, **extra):
    """Return an environment without the user's own Rewarm settings and state folder."""
    inherited = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("REWARM_", "THUNDER", "AWS_"))
    }
    isolated = {
        "XDG_STATE_HOME": folder / "state",
        "HOME": folder,
        "REWARM_HOST_DIR": folder / "host",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    return inherited | {key: str(value) for key, value in (isolated | extra).items()}


class Process:
    def __init__(self, command, folder, name, env=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.command = [str(word) for word in command]
        self.folder = folder
        self.log_path = folder / f"{name}.out"
        self.env = environment(folder, **(env or {}))
        self.popen = None

    def start(self):
        with self.log_path.open("ab") as log, Path(os.devnull).open() as nothing:
            self.popen = forks.start(self.command, self.folder, self.env, nothing, log, log)
        return self

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def resident_bytes(self):
        return psutil.Process(self.popen.pid).memory_info().rss

    def wait_until(self, condition):
        def check():
            assert self.popen.poll() is None, f"{self.command[0]} ended:\n{self.log}"
            return condition()

        return eventually(check, timeout=60)

    def wait_for_log(self, text, times=1):
        self.wait_until(lambda: self.log.count(text) >= times)

    def send(self, signum):
        self.popen.send_signal(signum)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def stop(self, signum=signal.SIGTERM):
        self.send(signum)
        self.send(signal.SIGCONT)
        try:
            return self.popen.wait(30)
        finally:
            self.kill()


class Redis(Process):
    """A redis-server whose data survives `kill` and `start`."""

    def __init__(self, folder, *options, password=None, tls=False, program="redis-server"):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        ports = ["--port", 0, "--tls-port", self.port] if tls else ["--port", self.port]
        command = [program, "--bind", "127.0.0.1", *ports, "--dir", folder, "--save", ""]
        command += ["--appendonly", "yes", *(["--requirepass", password] if password else [])]
        super().__init__([*command, *options], folder, "redis")
        self.client = redis.Redis("127.0.0.1", self.port, password=password, protocol=2)

    def start(self):
        starts = self.log.count("Ready to accept") if self.popen else 0
        super().start().wait_for_log("Ready to accept", starts + 1)
        return self

    def contents(self, *skipped_suffixes):
        """Return all keys and values as bytes, for searching."""
        readers = {
            b"hash": self.client.hgetall,
            b"zset": lambda key: self.client.zrange(key, 0, -1),
            b"stream": self.client.xrange,
        }
        keys = [
            key for key in self.client.scan_iter() if not key.decode().endswith(skipped_suffixes)
        ]
        return repr([(key, readers[self.client.type(key)](key)) for key in keys]).encode()


class Server(Process):
    def __init__(self, folder, *flags, redis_url=None, auth=False, env=None):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.data_dir = folder / "data"
        command = [BIN / "rewarm-server", "--listen", self.address, "--data-dir", self.data_dir]
        command += [*flags, *([] if auth else ["--no-auth"])]
        env = (env or {}) | ({"REWARM_REDIS_URL": redis_url} if redis_url else {})
        super().__init__(command, folder, "server", env)
        self.auth = auth
        self._clients = []

    def start(self):
        super().start()
        # The server opens its ports one after another, so wait for all of them.
        other_ports = re.findall(
            r"--(?:http|health)-listen[ =]127\.0\.0\.1:(\d+)", " ".join(self.command)
        )
        self.wait_until(lambda: all(map(_is_listening, (self.port, *map(int, other_ports)))))
        return self

    @property
    def admin_token(self):
        return (self.data_dir / "admin.token").read_text().strip() if self.auth else None

    def client(self, **options):
        self._clients.append(rewarm.Client(self.address, **{"token": self.admin_token} | options))
        return self._clients[-1]

    def async_client(self, **options):
        return rewarm.AsyncClient(self.address, **{"token": self.admin_token} | options)

    def health(self):
        with grpc.insecure_channel(self.address) as channel:
            response = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(), timeout=10
            )
        return health_pb2.HealthCheckResponse.ServingStatus.Name(response.status)

    def stop(self, signum=signal.SIGTERM):
        while self._clients:
            self._clients.pop().close()
        return super().stop(signum)


class Registry(Process):
    """Debian's docker-registry."""

    def __init__(self, folder, more_settings=""):
        super().__init__(["docker-registry", "serve", "config.yml"], folder, "registry")
        self.address = f"127.0.0.1:{free_port()}"
        storage = f"storage: {{filesystem: {{rootdirectory: {folder}}}}}"
        settings = "version: 0.1", storage, f"http: {{addr: '{self.address}'}}", more_settings
        (folder / "config.yml").write_text("\n".join(settings))

    def start(self):
        super().start().wait_until(lambda: _is_listening(int(self.address.rpartition(":")[2])))
        return self

    def push(self, layout, *flags):
        """Push an OCI layout, and return the image's name."""
        self.image = f"{self.address}/tools/busybox:v1"
        command = ["skopeo", "copy", "--dest-tls-verify=false", *flags, f"oci:{layout}"]
        subprocess.run([*command, f"docker://{self.image}"], check=True, capture_output=True)
        return self.image
