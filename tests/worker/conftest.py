import itertools
import subprocess
from pathlib import Path

import pytest

from tests.conftest import program, unmet
from tests.support.lender import Lender
from tests.support.processes import Registry
from tests.support.sandboxes import COUNTER, NEW, OLD, SMALL, Worker

RELEASE_0_1 = "241927d"


def _opt_in(runsc):
    return ("--allow-lossy-checkpoints",) if runsc.endswith(OLD) else ()


@pytest.fixture(params=[OLD, NEW])
def build(request):
    return program(request.param)


@pytest.fixture(scope="session")
def session_lender(tmp_path_factory, rootfs):
    program("redis-server")
    with Lender(tmp_path_factory.mktemp("lender"), tmp_path_factory.getbasetemp()) as lender:
        yield lender


@pytest.fixture(autouse=True)
def lender(request):
    """None unless the test borrows. Being automatic, it outlasts the test's own workers."""
    lender = "borrow" in request.fixturenames and request.getfixturevalue("session_lender")
    yield lender or None
    if lender:
        lender.take_back()


@pytest.fixture
def borrow(lender):
    """Gives an idle worker, which may have served other tests. It is cheaper than `hosting`.

    In a test that uses it, `server`, `namespace` and `store` are those of the lent workers.
    Earlier tests' events, and the records of their ended sandboxes, are still there.
    """

    def lend(runsc=NEW, sandbox_class="gvisor"):
        if sandbox_class == "container":
            return lender.lend("--sandbox-class", sandbox_class, "--engine", program("podman"))
        return lender.lend("--runsc", program(runsc), *_opt_in(runsc))

    return lend


@pytest.fixture
def server(lender, shared_server):
    return lender.server if lender else shared_server()


@pytest.fixture
def namespace(lender, namespace):
    return lender.namespace if lender else namespace


@pytest.fixture
def hosting(running, tmp_path, server, namespace, rootfs):
    """Starts a worker in the test's namespace, by default on a host of its own."""
    numbers = itertools.count()

    def start(worker_id="w1", *flags, runsc=NEW, env=None, on=server, **more):
        settings = {"REWARM_TOKEN": on.admin_token or "", "REWARM_NAMESPACE": namespace}
        if "container" in flags:
            program("podman")
        else:
            settings["REWARM_RUNSC"] = program(runsc)
            flags += _opt_in(runsc)
        folder = tmp_path / f"{worker_id}-{next(numbers)}"
        allowed = "--allow-path", rootfs.parent, "--allow-path", tmp_path
        worker = running(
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
        unmet(f"the checkout lacks commit {RELEASE_0_1}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return {"PYTHONPATH": f"{folder}:{folder}/worker:{folder}/controlplane"}


@pytest.fixture
def create(client, rootfs):
    """Starts a shell script in a small sandbox."""

    def start(sandbox_id="box", script=COUNTER, via=client, worker_id="", **spec):
        source = {} if "image" in spec else {"rootfs": str(rootfs)}
        spec = source | {"command": ["sh", "-c", script], "resources": SMALL} | spec
        return via.create_sandbox(sandbox_id=sandbox_id, spec=spec, worker_id=worker_id).sandbox

    return start


@pytest.fixture
def store(lender, tmp_path):
    return "--snapshot-store", lender.store if lender else f"file://{tmp_path}/store"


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
        subprocess.run([program("umoci"), *step], check=True, capture_output=True)
    return tagged


@pytest.fixture
def start_registry(running, tmp_path, image_layout):
    """A registry on loopback, with that image as `image`."""

    for name in ("docker-registry", "skopeo"):
        program(name)

    def start(more_settings="", credentials=()):
        registry = running(Registry(tmp_path / "registry", more_settings))
        registry.push(image_layout, *credentials)
        return registry

    return start
