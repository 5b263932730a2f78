"""Compile init. This is the hatch build hook, and `make` runs it as a script.

A build from source compiles for this machine, with `cc` if that can link statically, and otherwise
with PyPI's ziglang. With REWARM_RELEASE=1, ziglang compiles for every architecture.
"""

import functools
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE_DIR = Path(__file__).resolve().parent
OUTPUT_DIR = SOURCE_DIR.parent / "rewarm_worker/guest/bin"
ARCHITECTURES = ("x86_64", "aarch64")
FLAGS = ("-std=gnu11", "-Wall", "-Wextra", "-Werror")
ZIG_REQUIREMENT = "ziglang>=0.17,<0.18"


def is_release() -> bool:
    return os.environ.get("REWARM_RELEASE") == "1"


def target_architectures() -> tuple[str, ...]:
    """Return the architectures to compile for. Only Linux runs workers, so others need none."""
    if is_release():
        return ARCHITECTURES
    return (platform.machine(),) if sys.platform == "linux" else ()


@functools.cache
def can_link_statically() -> bool:
    program = b'#include <stdio.h>\nint main(void) { return puts(""); }'
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-static", "-x", "c", "-", "-o", f"{folder}/probe"]
        try:
            return subprocess.run(command, input=program, capture_output=True).returncode == 0
        except OSError:
            return False


def needs_zig() -> bool:
    return bool(target_architectures()) and (is_release() or not can_link_statically())


def binary_path(architecture: str) -> Path:
    return OUTPUT_DIR / f"rewarm-init-{architecture}"


def compile_init(architecture: str) -> Path:
    """Compile init, and replace the binary atomically, since a worker may be using it."""
    compiler = ["cc"]
    if needs_zig():
        compiler = [sys.executable, "-m", "ziglang", "cc", f"--target={architecture}-linux-musl"]
    OUTPUT_DIR.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=OUTPUT_DIR) as folder:
        draft = Path(folder, "init")
        sources = sorted(SOURCE_DIR.glob("*.c"))
        command = [*compiler, *FLAGS, "-O2", "-static", "-s", "-o", draft, *sources]
        subprocess.run(command, check=True)
        draft.chmod(0o755)
        return draft.replace(binary_path(architecture))


def is_stale(architecture: str) -> bool:
    binary = binary_path(architecture)
    newest = max(path.stat().st_mtime for path in SOURCE_DIR.glob("*.[ch]"))
    return not binary.exists() or binary.stat().st_mtime < newest


def get_build_hook() -> type:
    """Return the hook's class. hatchling is imported here because the script runs without it."""
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class InitBuildHook(BuildHookInterface):
        def dependencies(self) -> list[str]:
            return [ZIG_REQUIREMENT] if needs_zig() else []

        def initialize(self, version: str, build_data: dict) -> None:
            binaries = [compile_init(architecture) for architecture in target_architectures()]
            if version == "editable":
                return
            for binary in binaries:
                build_data["force_include"][str(binary)] = f"rewarm_worker/guest/bin/{binary.name}"
            if binaries and not is_release():
                build_data["tag"] = f"py3-none-linux_{platform.machine()}"

    return InitBuildHook


if __name__ == "__main__":
    for stale in filter(is_stale, target_architectures()):
        if needs_zig() and not importlib.util.find_spec("ziglang"):
            subprocess.run([sys.executable, "-m", "pip", "install", ZIG_REQUIREMENT], check=True)
        compile_init(stale)
