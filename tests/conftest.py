"""Fixtures that start real parts."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys

import hypothesis
import pytest

from tests.support.processes import BIN, Process, Redis, Server, environment
from tests.support.sandboxes import make_rootfs
from tests.support.thunder import Thunder

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
_numbers = itertools.count()
# A shell's background jobs ignore SIGINT, and so would the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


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


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """One server on Redis, with authentication on, for the tests that leave it running."""
    program("redis-server")
    folder = tmp_path_factory.mktemp("shared")
    with contextlib.ExitStack() as stack:
        store = Redis(folder).start()
        stack.callback(store.kill)
        servers = []

        def with_room():
            # A server takes 100 namespaces, and each test uses one or two.
            if not servers or next(servers[-1].uses) > 30:
                if servers:
                    servers.pop().stop()
                store.client.flushall()
                servers.append(
                    Server(folder, "--lease-ttl", "3600", redis_url=store.url, auth=True)
                )
                servers[-1].uses, servers[-1].redis = itertools.count(), store
                servers[-1].start()
            return servers[-1]

        stack.callback(lambda: servers and servers[-1].stop())
        yield with_room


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
