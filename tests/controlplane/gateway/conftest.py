import contextlib
import itertools

import pytest

from tests.conftest import require_program
from tests.support.cluster import Cluster
from tests.support.gateway import Visitor, web_spec
from tests.support.processes import Redis, eventually
from tests.support.sandboxes import NEW_RUNSC, logs

_numbers = itertools.count()


@pytest.fixture(scope="module")
def site(tmp_path_factory, python_rootfs):
    """Two workers, and a server on Redis that has a gateway. The snapshot "app" serves the web."""
    require_program("redis-server")
    folder, allowed = tmp_path_factory.mktemp("site"), tmp_path_factory.getbasetemp()
    redis = Redis(folder / "redis").start()
    flags = "--gateway-listen", "127.0.0.1:0", "--redis-url", redis.url
    try:
        with Cluster(folder, allowed, require_program(NEW_RUNSC), *flags) as cluster:
            cluster.redis = redis
            cluster.client.create_sandbox(sandbox_id="app", spec=web_spec(python_rootfs))
            eventually(lambda: "ready" in logs(cluster.client, "app"))
            cluster.client.checkpoint_sandbox(sandbox_id="app", snapshot_id="app")
            yield cluster
    finally:
        redis.kill()
    assert "Traceback" not in cluster.server.log
    assert "rwg_" not in cluster.server.log


@pytest.fixture
def client(site):
    return site.client


@pytest.fixture
def start_app(client):
    """Return a function that starts a sandbox with the web server, and returns its id."""
    started = set()

    def start(sandbox_id=None, **fields):
        started.add(sandbox_id := sandbox_id or f"web-{next(_numbers)}")
        client.create_sandbox(sandbox_id=sandbox_id, snapshot_id="app", **fields)
        return sandbox_id

    yield start
    for sandbox_id in started:
        client.stop_sandbox(sandbox_id=sandbox_id, grace_period={})


@pytest.fixture
def box(start_app):
    return start_app()


@pytest.fixture
def visit(client):
    """Return a function that makes a client for a sandbox's port."""
    with contextlib.ExitStack() as stack:

        def connect(sandbox_id, sandbox_port=8000, **options):
            answer = client.get_sandbox_url(sandbox_id=sandbox_id, port=sandbox_port)
            return stack.enter_context(Visitor(answer, **options))

        yield connect


@pytest.fixture
def web(visit, box):
    return visit(box)


@pytest.fixture
def start_replica(site, start_server):
    """Return a function that starts another replica of the site, and returns a client of it."""
    shared = "--admin-token-file", site.server.data_dir / "admin.token", "--lease-ttl", 3600

    def start(*flags):
        replica = start_server(*shared, *flags, redis_url=site.redis.url, auth=True)
        replica.data_dir = site.server.data_dir
        return replica.client()

    return start
