import itertools
import subprocess
from pathlib import Path

import pytest

from tests.conftest import require_program, skip_or_fail
from tests.support.processes import Registry
from tests.support.sandboxes import COUNTER, NEW_RUNSC, OLD_RUNSC, SMALL_RESOURCES, Worker
from tests.support.shared_workers import SharedWorkers

RELEASE_0_1 = "241927d"


def _opt_in(runsc):
    return ("--allow-lossy-checkpoints",) if runsc.endswith(OLD_RUNSC) else ()


@pytest.fixture(params=[OLD_RUNSC, NEW_RUNSC])
def build(request):
    return require_program(request.param)


@pytest.fixture(scope="session")
def session_workers(tmp_path_factory, rootfs):
    require_program("redis-server")
    with SharedWorkers(
        tmp_path_factory.mktemp("reused"), tmp_path_factory.getbasetemp()
    ) as shared_workers:
        yield shared_workers


@pytest.fixture(autouse=True)
def shared_workers(request):
    """None unless the test borrows. Being automatic, it outlasts the test's own workers."""
    shared_workers = "borrow" in request.fixturenames and request.getfixturevalue("session_workers")
    yield shared_workers or None
    if shared_workers:
        shared_workers.release_all()


@pytest.fixture
def borrow(shared_workers):
    """Gives an idle worker, which may have served other tests. It is cheaper than `hosting`.

    In a test that uses it, `server`, `namespace` and `store` are those of the shared workers.
    Earlier tests' events, and the records of their ended sandboxes, are still there.
    """

    def lend(runsc=NEW_RUNSC, sandbox_class="gvisor"):
        if sandbox_class == "container":
            return shared_workers.acquire(
                "--sandbox-class", sandbox_class, "--engine", require_program("podman")
            )
        return shared_workers.acquire("--runsc", require_program(runsc), *_opt_in(runsc))

    return lend


@pytest.fixture
def server(shared_workers, shared_server):
    return shared_workers.server if shared_workers else shared_server()


@pytest.fixture
def namespace(shared_workers, namespace):
    return shared_workers.namespace if shared_workers else namespace


@pytest.fixture
def hosting(start_process, tmp_path, server, namespace, rootfs):
    """Starts a worker in the test's namespace, by default on a host of its own."""
    numbers = itertools.count()

    def start(worker_id="w1", *flags, runsc=NEW_RUNSC, env=None, on=server, **more):
        settings = {"REWARM_TOKEN": on.admin_token or "", "REWARM_NAMESPACE": namespace}
        if "container" in flags:
            require_program("podman")
        else:
            settings["REWARM_RUNSC"] = require_program(runsc)
            flags += _opt_in(runsc)
        folder = tmp_path / f"{worker_id}-{next(numbers)}"
        allowed = "--allow-path", rootfs.parent, "--allow-path", tmp_path
        worker = start_process(
            Worker(folder, on, worker_id, *allowed, *flags, env=settings | (env or {}), **more)
        )
        worker.wait_for_log('"registered"')
        return worker

    return start


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The env in which a worker or a server runs the code of 0.1."""
    folder = tmp_path_factory.mktemp("released")
    export = ["git", "archive", RELEASE_0_1, "rewarm", "worker", "controlplane"]
    archive = subprocess.run(export, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        skip_or_fail(f"the checkout lacks commit {RELEASE_0_1}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return {"PYTHONPATH": f"{folder}:{folder}/worker:{folder}/controlplane"}


@pytest.fixture
def create(client, rootfs):
    """Starts a shell script in a small sandbox."""

    def start(sandbox_id="box", script=COUNTER, via=client, worker_id="", **spec):
        source = {} if "image" in spec else {"rootfs": str(rootfs)}
        spec = source | {"command": ["sh", "-c", script], "resources": SMALL_RESOURCES} | spec
        return via.create_sandbox(sandbox_id=sandbox_id, spec=spec, worker_id=worker_id).sandbox

    return start


@pytest.fixture
def store(shared_workers, tmp_path):
    return (
        "--snapshot-store",
        shared_workers.store if shared_workers else f"file://{tmp_path}/store",
    )


@pytest.fixture(scope="session")
def image_layout(tmp_path_factory, rootfs):
    """An OCI image of busybox, with all that an image can say."""
    tagged = f"{tmp_path_factory.mktemp('image')}/layout:v1"
    config = ["--config.entrypoint=echo", "--config.cmd=from the image", "--config.workingdir=/bin"]
    config += [
        f"--config.env={each}"
        for each in ("PATH=/bin", "MOTTO=warm", "NVIDIA_VISIBLE_DEVICES=all", "LD_PRELOAD=/own.so")
    ]
    for step in (
        ["init", "--layout", tagged.removesuffix(":v1")],
        ["new", "--image", tagged],
        ["insert", "--image", tagged, rootfs / "bin", "/bin"],
        ["config", "--image", tagged, "--config.user=1000:1000", *config],
    ):
        subprocess.run([require_program("umoci"), *step], check=True, capture_output=True)
    return tagged


@pytest.fixture
def start_registry(start_process, tmp_path, image_layout):
    """A registry on loopback, with that image as `image`."""

    for name in ("docker-registry", "skopeo"):
        require_program(name)

    def start(more_settings="", credentials=()):
        registry = start_process(Registry(tmp_path / "registry", more_settings))
        registry.push(image_layout, *credentials)
        return registry

    return start
