"""Fixtures that start real parts."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time

import hypothesis
import pytest

from tests.support.leftovers import Leftovers
from tests.support.processes import BIN, Process, Redis, Server, environment
from tests.support.sandboxes import make_rootfs
from tests.support.thunder import Thunder

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
_numbers = itertools.count()
# A shell's background jobs ignore SIGINT, and so would the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    is_under_xdist = hasattr(config, "workerinput")
    if sys.platform == "linux" and not is_under_xdist:
        config.pluginmanager.register(Leftovers())


def unmet(need):
    """Skips the test, except in CI."""
    if os.environ.get("CI"):
        pytest.fail(need)
    pytest.skip(need)


def program(name):
    """Its path."""
    return shutil.which(name) or unmet(f"{name} is missing: `make tools` fetches it where it can")


@pytest.fixture(scope="session")
def runsc():
    if sys.platform != "linux":
        unmet("runsc needs Linux")
    return program("runsc")


@pytest.fixture(scope="session")
def root():
    if os.geteuid() or sys.platform != "linux":
        unmet("restores, limits and namespaces need root on Linux")


@pytest.fixture(scope="session")
def rootfs(tmp_path_factory, root):
    return make_rootfs(tmp_path_factory.mktemp("allowed") / "rootfs", program("busybox-static"))


@pytest.fixture(scope="session")
def grpcurl():
    return program("grpcurl")


@pytest.fixture
def running():
    """Starts a process, and ends it with the test."""
    with contextlib.ExitStack() as stack:

        def start(process):
            stack.callback(lambda: process.popen and process.stop())
            return process.start()

        yield start


@pytest.fixture
def start_redis(running, tmp_path):
    program("redis-server")
    return lambda *options, **more: running(
        Redis(tmp_path / f"r{next(_numbers)}", *options, **more)
    )


@pytest.fixture
def redis(start_redis):
    return start_redis()


@pytest.fixture
def start_server(running, tmp_path):
    return lambda *flags, **more: running(Server(tmp_path / f"s{next(_numbers)}", *flags, **more))


@pytest.fixture
def start_worker(running, tmp_path, runsc):
    def start(server, *flags, worker_id="w1", env=None):
        folder = tmp_path / f"w{next(_numbers)}"
        command = [BIN / "rewarm-worker", "--server", server.address, "--worker-id", worker_id]
        command += ["--sandbox-class", "gvisor", "--data-dir", folder / "data", *flags]
        return running(Process(command, folder, "worker", env))

    return start


class _SharedServer:
    """A server follows each namespace for good, at over 1% of a core. So it is often replaced."""

    # The idle namespaces have by then cost as much as a new server does.
    _NAMESPACE_SECONDS = 80

    def __init__(self):
        self.redis, self._server, self._uses = None, None, []

    def __call__(self):
        now = time.monotonic()
        # A server takes 100 namespaces, and each test uses one or two.
        if sum(now - each for each in self._uses) > self._NAMESPACE_SECONDS or len(self._uses) > 30:
            self.stop()
        if self._server is None:
            self.redis.client.flushall()
            flags = "--lease-ttl", "3600"
            self._server = Server(self.redis.folder, *flags, redis_url=self.redis.url, auth=True)
            self._server.redis = self.redis
            self._server.start()
        self._uses.append(time.monotonic())
        return self._server

    def stop(self):
        if self._server:
            self._server.stop()
        self._server, self._uses = None, []


_shared_server = _SharedServer()


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """Gives a server on Redis, with authentication on, for the tests that leave it running.

    It lasts until the next call, or the end of the module.
    """
    program("redis-server")
    _shared_server.redis = Redis(tmp_path_factory.mktemp("shared")).start()
    yield _shared_server
    _shared_server.redis.kill()


@pytest.fixture(scope="module", autouse=True)
def _no_idle_server():
    yield
    _shared_server.stop()


@pytest.fixture
def server(shared_server):
    return shared_server()


@pytest.fixture
def namespace():
    return f"test-{next(_numbers)}"


@pytest.fixture
def client(server, namespace):
    """The root admin, in a namespace of the test's own."""
    with server.client(namespace=namespace) as connected:
        yield connected


@pytest.fixture
def run(tmp_path):
    """Runs one of our programs to its end. No mistake may give a traceback."""

    def run_program(name, *words, stdin=b"", env=None):
        done = subprocess.run(
            [BIN / name, *map(str, words)],
            input=stdin,
            capture_output=True,
            cwd=tmp_path,
            env=environment(tmp_path, **(env or {})),
            timeout=90,
            check=False,
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run_program


@pytest.fixture
def start_thunder(running, tmp_path):
    return lambda *flags, **switches: running(
        Thunder(tmp_path / f"t{next(_numbers)}", *flags, **switches)
    )


@pytest.fixture
def thunder(start_thunder):
    return start_thunder()
