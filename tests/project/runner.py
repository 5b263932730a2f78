"""Runs the `bash` and `python` blocks of a page against `rewarm up --demo`."""

import contextlib
import itertools
import os
import re
import signal
import subprocess
from collections import defaultdict

import rewarm
from tests.conftest import require_program
from tests.support.processes import BIN, Process, environment, free_port
from tests.support.sandboxes import make_rootfs

RUNNABLE = {"bash", "python"}
# The first line of every script. Its `sleep` fails once the latest background job has exited, so
# that a loop which waits for a dead daemon ends at once.
_PREAMBLE = (
    "set -Eeuo pipefail; trap 'echo \"line $LINENO failed\" >&2' ERR; "
    # A page may put a link to the venv's bin on its PATH, and Python would miss the venv there.
    "python=$(command -v python); "
    'sleep() { kill -0 "${!:-$$}" && command sleep "$@"; }'
)


class Demo(Process):
    """What `make run ARGS=--demo` starts, on free ports. Use it as a context manager."""

    def __init__(self, folder):
        self.rootfs = make_rootfs(folder / "rootfs", require_program("busybox-static"))
        self.address, self.http_address = (f"127.0.0.1:{free_port()}" for _ in range(2))
        command = [BIN / "rewarm", "up", "--demo", "--allow-path", self.rootfs]
        command += ["--lease-ttl", 300, "--listen", self.address]
        super().__init__([*command, "--http-listen", self.http_address], folder, "up")

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.start().stop)
            self.wait_for_log("Ctrl-C stops it")
            on_failure.pop_all()
        return self

    @property
    def token(self):
        return (self.folder / "state/rewarm/admin.token").read_text().strip()

    @property
    def page_link(self):
        return re.search(r"status page is at (\S+)", self.log)[1]

    def __exit__(self, *_):
        try:
            # Sandboxes would outlive their worker.
            with rewarm.Client(self.address, token=self.token) as client:
                for sandbox in client.iter_sandboxes():
                    client.stop_sandbox(sandbox_id=sandbox.sandbox_id, grace_period={"seconds": 0})
        finally:
            self.stop()


def runnable_blocks(page):
    return [block for block in page.blocks if block.language in RUNNABLE]


def needs_root(page):
    return any(
        ".tools/rootfs" in block.text or "--rootfs" in block.text for block in runnable_blocks(page)
    )


def _to_script(page, demo):
    """Return a script that has each block on the same lines as the page, so errors name those."""
    lines = [_PREAMBLE]
    for block in runnable_blocks(page):
        lines += [""] * (block.line - 1 - len(lines))
        marker, body = f"echo '::block {block.line}'", block.text.splitlines()
        if block.language == "python":
            assert not re.search(r"Client\((\)|\w+=)", block.text), "give the client an address"
            lines += [f"{marker}; $python - <<'PYTHON'", *body, "PYTHON"]
        else:
            lines += [marker, *body]
    addresses = defaultdict(lambda: f"127.0.0.1:{free_port()}")
    addresses |= {"7411": demo.address, "7414": demo.http_address}
    return re.sub(r"(?:127\.0\.0\.1|localhost):(\d+)", lambda m: addresses[m[1]], "\n".join(lines))


def run_page(page, demo, folder, bin_dir=BIN):
    """Run the page in one shell, and return its exit status and all its output as `stdout`.

    The programs in `bin_dir` come before today's on the PATH.
    """
    links = {".tools/rootfs": demo.rootfs, ".venv/bin": bin_dir}
    links |= {name: page.root / name for name in ("examples", "deploy")}
    if any("vmlinuz" in block.text for block in runnable_blocks(page)):
        links[".tools/bin/vmlinuz"] = require_program("vmlinuz")
    for name, target in links.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(target)
    (folder / "page").write_text(_to_script(page, demo))
    path = f"{bin_dir}:{BIN}:{os.environ['PATH']}"
    env = environment(demo.folder, PATH=path, TMPDIR=folder, no_proxy="*")
    # A program that is given no address must not use the default one.
    env |= {"REWARM_SERVER": demo.address, "REWARM_LISTEN": "127.0.0.1:0"}
    with (folder / "output").open("a") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        shell = subprocess.Popen(["bash", "page"], cwd=folder, env=env, process_group=0, **streams)
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            shell.wait(120)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(shell.args, shell.wait(), (folder / "output").read_text())


def has_lines(output, expected):
    """Return whether the output has the expected lines, in order.

    Spacing is ignored, and `…` matches anything.
    """
    remaining = (" ".join(line.split()) for line in output.splitlines())
    lines = (" ".join(line.split()) for line in expected.splitlines() if line.strip(" …"))
    patterns = (".*".join(map(re.escape, line.split("…"))) for line in lines)
    return all(any(re.fullmatch(pattern, line) for line in remaining) for pattern in patterns)


def check_page(page, result, overrides=None):
    """Fail unless the page ran to its end and printed what its `output` blocks show.

    `overrides` maps the line of an `output` block to the text to expect instead.
    """
    assert result.returncode == 0, f"{page.name} failed:\n{result.stdout}"
    assert "Traceback" not in result.stdout, f"{page.name} printed a traceback:\n{result.stdout}"
    _, *parts = re.split(r"::block (\d+)\n", result.stdout)
    outputs = dict(zip(map(int, parts[::2]), parts[1::2], strict=True))
    for previous, block in itertools.pairwise(page.blocks):
        if block.language == "output":
            output, expected = outputs[previous.line], (overrides or {}).get(block.line, block.text)
            assert has_lines(output, expected), (
                f"{page.name}:{block.line} expects:\n{expected}\nbut the output is:\n{output}"
            )


def check_counter_resumed(output):
    """Fail unless the first count in a restored counter's log is past 1, where it starts cold."""
    first = re.search(r"^\d+$", output, re.M)
    assert first, f"the restored counter printed nothing:\n{output}"
    assert int(first[0]) > 1, f"the restored counter started again:\n{output}"
