"""The released programs, installed as a user would have them."""

import fcntl
import shutil
import subprocess
import sys

from scripts import release


def install_release():
    """Return the `bin` folder of a virtual environment with the release, built on first use.

    It has the libraries of the release's own lock file, so today's are free to change.
    """
    source, venv = release.source(), release.CACHE / "venv"
    with (release.CACHE / "install.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (venv / "ready").exists():
            shutil.rmtree(venv, ignore_errors=True)
            _run_module("venv", "--without-pip", venv)
            _run_module("hatchling", "build", "-t", "wheel", "-d", venv, cwd=source)
            pins = "--constraint", source / "requirements.lock"
            _run_module("pip", "--python", venv, "install", *pins, *venv.glob("*.whl"))
            (venv / "ready").touch()
    return venv / "bin"


def _run_module(*words, cwd=None):
    command = [sys.executable, "-m", *words]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
