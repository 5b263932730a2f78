"""Fixtures that run the server and the workers on a `Site`."""

import contextlib
from types import SimpleNamespace

import pytest

import rewarm
from tests.conftest import require_program
from tests.support.network_site import DNS, IP_FORWARD, Site
from tests.support.sandboxes import NEW_RUNSC, Worker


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
def new_worker(site, client, namespace, start_process, rootfs):
    """Start a worker on the host. At teardown, check that no network state is left."""

    def start(worker_id, *flags, runsc=NEW_RUNSC, env=None):
        folder = site.host.folder.with_name(namespace)
        flags += (
            "--allow-path",
            rootfs,
            "--dns",
            DNS,
            "--snapshot-store",
            f"file://{folder}/store",
        )
        server = SimpleNamespace(address="127.0.0.1:7411")
        env = {"REWARM_RUNSC": require_program(runsc), "REWARM_NAMESPACE": namespace} | (env or {})
        worker = Worker(
            folder / worker_id, server, worker_id, *flags, env=env, prefix=site.host.prefix
        )
        start_process(worker.share_runsc()).wait_for_log('"registered"')
        return worker

    yield start
    for sandbox in list(client.iter_sandboxes()):
        client.stop_sandbox(sandbox_id=sandbox.sandbox_id, grace_period={})
    site.on_host(f"echo 0 >{IP_FORWARD}")
    assert site.leftovers() == []
