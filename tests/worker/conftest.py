import itertools
import os
import subprocess

import pytest

from rewarm_worker.system import host
from scripts import release
from tests.conftest import require_program
from tests.support.processes import Registry
from tests.support.sandboxes import COUNTER, NEW_RUNSC, OLD_RUNSC, SMALL_RESOURCES, Worker
from tests.support.shared_workers import SharedWorkers


def _lossy_flags(runsc):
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
    """The shared workers, if the test borrows one. Autouse, so that it is torn down last."""
    is_needed = "borrow_worker" in request.fixturenames
    shared_workers = request.getfixturevalue("session_workers") if is_needed else None
    yield shared_workers
    if shared_workers:
        shared_workers.release_all()


@pytest.fixture
def borrow_worker(shared_workers):
    """Return an idle worker that other tests may have used. It is cheaper than `new_worker`.

    In a test that uses it, `server`, `namespace` and `store_flags` are the shared workers'.
    Earlier tests' events, and the records of their ended sandboxes, are still there.
    """

    def acquire(runsc=NEW_RUNSC, sandbox_class="gvisor"):
        if sandbox_class == "container":
            return shared_workers.acquire(
                "--sandbox-class", sandbox_class, "--engine", require_program("podman")
            )
        return shared_workers.acquire("--runsc", require_program(runsc), *_lossy_flags(runsc))

    return acquire


@pytest.fixture
def server(shared_workers, shared_server):
    return shared_workers.server if shared_workers else shared_server()


@pytest.fixture
def namespace(shared_workers, namespace):
    return shared_workers.namespace if shared_workers else namespace


@pytest.fixture
def new_worker(start_process, tmp_path, server, namespace, rootfs):
    """Start a worker in the test's namespace, by default with its own --host-dir.

    Its copy of runsc is a hard link that other tests share. To change that file, pass `own_runsc`.
    """
    numbers = itertools.count()

    def start(
        worker_id="w1", *flags, runsc=NEW_RUNSC, env=None, on=server, own_runsc=False, **more
    ):
        settings = {"REWARM_TOKEN": on.admin_token or "", "REWARM_NAMESPACE": namespace}
        if "container" in flags:
            require_program("podman")
        else:
            settings["REWARM_RUNSC"] = require_program(runsc)
            flags += _lossy_flags(runsc)
        folder = tmp_path / f"{worker_id}-{next(numbers)}"
        allowed = "--allow-path", rootfs.parent, "--allow-path", tmp_path
        worker = Worker(folder, on, worker_id, *allowed, *flags, env=settings | (env or {}), **more)
        start_process(worker if own_runsc else worker.share_runsc()).wait_for_log('"registered"')
        return worker

    return start


@pytest.fixture(scope="session")
def released_env():
    """The environment in which a worker or a server runs the code of release 0.1."""
    folder = release.source()
    return {"PYTHONPATH": f"{folder}:{folder}/worker:{folder}/controlplane"}


@pytest.fixture
def create(client, rootfs):
    """Start a shell script in a small sandbox."""

    def start(sandbox_id="box", script=COUNTER, via=client, worker_id="", **spec):
        source = {} if "image" in spec else {"rootfs": str(rootfs)}
        spec = source | {"command": ["sh", "-c", script], "resources": SMALL_RESOURCES} | spec
        return via.create_sandbox(sandbox_id=sandbox_id, spec=spec, worker_id=worker_id).sandbox

    return start


@pytest.fixture
def limits_of(tmp_path_factory):
    """Return the CPU millis and the bytes of memory that a host process's cgroups allow."""

    def read(pid):
        proc = tmp_path_factory.mktemp("proc")
        (proc / "self").mkdir()
        (proc / "self/cgroup").symlink_to(f"/proc/{pid}/cgroup")
        (proc / "self/mountinfo").symlink_to("/proc/self/mountinfo")
        return host.cpu_millis_limit(proc), host.memory_limit(proc)

    return read


@pytest.fixture
def store_flags(shared_workers, tmp_path):
    return (
        "--snapshot-store",
        shared_workers.store if shared_workers else f"file://{tmp_path}/store",
    )


@pytest.fixture(scope="session")
def image_layout(tmp_path_factory, rootfs):
    """An OCI image of busybox that sets an entrypoint, a command, a user, an env and a cwd."""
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
    """Start a registry on loopback that serves `image_layout` as its `image`."""
    for name in ("docker-registry", "skopeo"):
        require_program(name)

    def start(more_settings="", credentials=()):
        registry = start_process(Registry(tmp_path / "registry", more_settings))
        registry.push(image_layout, *credentials)
        return registry

    return start


@pytest.fixture
def sample_tree(tmp_path):
    """A tree with one of each kind of file that a root file system can hold."""
    (folder := tmp_path / "tree" / "a folder").mkdir(parents=True)
    (folder / "file").write_text("content")
    (folder / "empty").touch()
    (folder / os.fsdecode(b"-not \xff utf-8\n")).hardlink_to(folder / "file")
    (folder / "link").symlink_to("/nowhere")
    (folder.parent / "private").mkdir(mode=0o700)
    os.mkfifo(folder / "pipe")
    return folder.parent
