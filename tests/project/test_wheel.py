"""The wheel works on each supported Python, with nothing but its locked dependencies."""

import hashlib
import os
import platform
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest

from rewarm import Client
from rewarm import v1 as pb
from tests.conftest import require_program
from tests.support.processes import BIN, Process, eventually, free_port
from tests.support.sandboxes import COUNTER, wait_for_count

ROOT = Path(__file__).parents[2]
LOCK, CACHE = ROOT / "requirements.lock", ROOT / ".tools/wheels"


def run_checked(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run_checked(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    (built,) = folder.glob("*.whl")
    return built


def download_dependencies(python, wheel):
    """Return a cached folder of the dependencies' wheels.

    pip downloads them, since uv would not use the index that pip is configured for.
    """
    inputs = LOCK.read_bytes() + (ROOT / "pyproject.toml").read_bytes()
    folder = CACHE / f"{Path(python).name}-{hashlib.sha256(inputs).hexdigest()[:12]}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as work:
            pip = sys.executable, "-m", "pip", "--python", python, "download", "--only-binary=:all:"
            run_checked(*pip, "--constraint", LOCK, "--dest", (draft := Path(work, "draft")), wheel)
            (draft / wheel.name).unlink(missing_ok=True)
            draft.rename(folder)
    return folder


def install(python, wheel, venv):
    uv = BIN / "uv", "--no-config", "--offline", "--cache-dir", CACHE / "unpacked"
    run_checked(*uv, "venv", "--python", python, venv)
    source = "--no-index", "--find-links", download_dependencies(python, wheel)
    run_checked(*uv, "pip", "install", "--python", venv, *source, wheel)
    return venv / "bin"


def test_the_wheel_installs_no_module_with_a_generic_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name.split("/")[0] for name in archive.namelist() if ".dist-info/" not in name}
    assert names == {"rewarm", "rewarm_server", "rewarm_worker", "rewarm_agent"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux runs init")
def test_the_wheel_has_an_executable_init_for_this_machine(wheel):
    with zipfile.ZipFile(wheel) as archive:
        entry = archive.getinfo(f"rewarm_worker/guest/bin/rewarm-init-{platform.machine()}")
    assert entry.external_attr >> 16 & 0o111 == 0o111


def test_the_sdist_has_the_sources_of_init_and_no_binary(tmp_path):
    run_checked(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path, cwd=ROOT)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"worker/init/main.c", "worker/init/build.py"} <= names
    assert not [name for name in names if "guest/bin/" in name]


@pytest.mark.timeout(600)
@pytest.mark.usefixtures("runsc")
@pytest.mark.parametrize("version", ["3.11", "3.13"])
def test_all_four_programs_run_on_python(version, wheel, rootfs, start_process, tmp_path):
    installed = install(require_program(f"python-{version}"), wheel, tmp_path / "venv")
    assert run_checked(installed / "python", "--version").startswith(f"Python {version}.")
    others = (folder for folder in os.get_exec_path() if Path(folder) != BIN)
    address = f"127.0.0.1:{free_port()}"
    env = {"PATH": os.pathsep.join([str(installed), *others]), "REWARM_SERVER": address}
    # Each process would otherwise compile every library again.
    env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONWARNINGS": "error::DeprecationWarning"}
    command = installed / "rewarm", "up", "--demo", "--listen", address, "--allow-path", rootfs
    up = start_process(Process(command, tmp_path, "up", env))
    up.wait_for_log("Ctrl-C stops it")

    def rewarm(*words):
        return run_checked(installed / "rewarm", *words, env=up.env, cwd=tmp_path)

    rewarm("token", "issue", "agent", "--pool", "default", "--out", "token")
    command = installed / "rewarm-agent", "--machine-id", "m1", "--token-file", "token"
    command += "--init-script", "/bin/true"
    start_process(Process(command, tmp_path, "agent", env))

    rewarm("sandbox", "run", "counter", "--rootfs", rootfs, "--", "sh", "-c", COUNTER)
    with Client(address, token=(tmp_path / "state/rewarm/admin.token").read_text()) as client:
        try:
            number, _ = wait_for_count(client, "counter")
            rewarm("sandbox", "checkpoint", "counter", "first")
            rewarm("sandbox", "restore", "first", "counter")
            assert client.get_sandbox(sandbox_id="counter").sandbox.start == pb.START_KIND_WARM
            assert wait_for_count(client, "counter")[0] == number
        finally:
            client.stop_sandbox(sandbox_id="counter", grace_period={})
        eventually(lambda: [each for each in client.iter_machines() if not each.unhealthy_reason])
    assert up.stop() == 0
