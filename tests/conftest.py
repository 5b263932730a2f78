"""Fixtures that start real processes."""

import contextlib
import itertools
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import hypothesis
import pytest

from tests.support import forks
from tests.support.cluster import Cluster, add_python
from tests.support.disk_use import BulkyFileRemover
from tests.support.fake_worker import FakeWorker
from tests.support.leftovers import Leftovers
from tests.support.processes import BIN, Process, Redis, Server, environment
from tests.support.sandboxes import NEW_RUNSC, RECENT_RUNSC, make_rootfs
from tests.support.thunder import Thunder

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
_numbers = itertools.count()
_SLOW_PATHS = (
    "tests/chaos/",
    "tests/promises/",
    "tests/project/test_wheel.py",
    "tests/worker/images/",
    "tests/worker/snapshots/test_buckets.py",
)
# A shell's background job ignores SIGINT, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    is_under_xdist = hasattr(config, "workerinput")
    if sys.platform == "linux" and not is_under_xdist:
        config.pluginmanager.register(Leftovers())
    if sys.platform == "linux":
        config.pluginmanager.register(BulkyFileRemover())
    if RECENT_RUNSC and not is_under_xdist:
        _put_runsc_on_path(config, RECENT_RUNSC)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as slow each test that starts a daemon or a sandbox, or is of a slow kind."""
    for item in items:
        starts_processes = not {"start_process", "root", "runsc"}.isdisjoint(item.fixturenames)
        if starts_processes or item.nodeid.startswith(_SLOW_PATHS):
            item.add_marker("slow")


def _put_runsc_on_path(config, runsc):
    """Make this build the `runsc` of the programs that are not given one."""
    if not (Path(runsc).is_absolute() and shutil.which(runsc)):
        raise pytest.UsageError(f"TEST_RUNSC must be the absolute path of a runsc, not {runsc!r}")
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    Path(folder.name, "runsc").symlink_to(runsc)
    os.environ["PATH"] = f"{folder.name}{os.pathsep}{os.environ['PATH']}"


def skip_or_fail(reason):
    """Skip the test for a missing requirement, or fail it in CI."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def require_program(name):
    """Return a program's path. If it is missing, skip the test, or fail it in CI."""
    return shutil.which(name) or skip_or_fail(
        f"{name} is missing: `make tools` fetches it where it can"
    )


@pytest.fixture(scope="session", autouse=True)
def _forks():
    with forks.enabled():
        yield


@pytest.fixture(scope="session")
def runsc():
    if sys.platform != "linux":
        skip_or_fail("runsc needs Linux")
    return require_program("runsc")


@pytest.fixture(scope="session")
def root():
    if os.geteuid() or sys.platform != "linux":
        skip_or_fail("restores, limits and namespaces need root on Linux")


@pytest.fixture(scope="session")
def rootfs(tmp_path_factory, root):
    return make_rootfs(
        tmp_path_factory.mktemp("allowed") / "rootfs", require_program("busybox-static")
    )


@pytest.fixture(scope="session")
def python_rootfs(tmp_path_factory, root):
    """A root file system with busybox, this Python and numpy."""
    folder = tmp_path_factory.mktemp("allowed") / "python"
    return add_python(make_rootfs(folder, require_program("busybox-static")))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, root):
    """A server and two workers, which the tests of one module share."""
    folder = tmp_path_factory.mktemp("cluster")
    flags = require_program(NEW_RUNSC), "--gateway-listen", "127.0.0.1:0"
    with Cluster(folder, tmp_path_factory.getbasetemp(), *flags) as started:
        yield started


@pytest.fixture(scope="session")
def grpcurl():
    return require_program("grpcurl")


@pytest.fixture
def start_process():
    """Return a function that starts a process, which is stopped when the test ends."""
    with contextlib.ExitStack() as stack:

        def start(process):
            stack.callback(lambda: process.popen and process.stop())
            return process.start()

        yield start


@pytest.fixture
def start_redis(start_process, tmp_path):
    require_program("redis-server")
    return lambda *options, **settings: start_process(
        Redis(tmp_path / f"r{next(_numbers)}", *options, **settings)
    )


@pytest.fixture
def redis(start_redis):
    return start_redis()


@pytest.fixture
def start_server(start_process, tmp_path):
    return lambda *flags, **settings: start_process(
        Server(tmp_path / f"s{next(_numbers)}", *flags, **settings)
    )


@pytest.fixture
def start_worker(start_process, tmp_path, runsc):
    def start(server, *flags, worker_id="w1", env=None):
        folder = tmp_path / f"w{next(_numbers)}"
        command = [BIN / "rewarm-worker", "--server", server.address, "--worker-id", worker_id]
        command += ["--sandbox-class", "gvisor", "--data-dir", folder / "data", *flags]
        return start_process(Process(command, folder, "worker", env))

    return start


class _SharedServer:
    """A server that is replaced often, because each namespace that it serves costs 1% of a core."""

    # After this many namespace-seconds, idle namespaces have cost as much as a restart.
    _NAMESPACE_SECONDS = 80

    def __init__(self):
        self.redis, self._server, self._uses = None, None, []

    def __call__(self):
        now = time.monotonic()
        # A server allows 100 namespaces, and each test uses one or two.
        age = sum(now - used_at for used_at in self._uses)
        if age > self._NAMESPACE_SECONDS or len(self._uses) > 30:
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
    """Yield a function that returns a server on Redis, with authentication. Do not stop it.

    The server lasts until the function's next call, or the end of the module.
    """
    require_program("redis-server")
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
    """A client with the root admin's token, in the test's own namespace."""
    with server.client(namespace=namespace) as connected:
        yield connected


@pytest.fixture
def run(tmp_path):
    """Return a function that runs one of our programs, and asserts that it prints no traceback."""

    def run_program(name, *args, stdin=b"", env=None):
        command = list(map(str, (BIN / name, *args)))
        result = forks.run(command, tmp_path, environment(tmp_path, **(env or {})), stdin)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run_program


@pytest.fixture
def start_thunder(start_process, tmp_path):
    return lambda *flags, **switches: start_process(
        Thunder(tmp_path / f"t{next(_numbers)}", *flags, **switches)
    )


@pytest.fixture
def thunder(start_thunder):
    return start_thunder()


@pytest.fixture
def start_fake_worker():
    with contextlib.ExitStack() as stack:

        def start(client, *args, **options):
            fake = FakeWorker(client, *args, **options)
            stack.callback(fake.stop)
            return fake

        yield start


@pytest.fixture
def fake(client, start_fake_worker):
    """A fake worker with init, which runs the sandbox "box"."""
    worker = start_fake_worker(client)
    client.create_sandbox(sandbox_id="box", spec={"image": "a"})
    return worker
