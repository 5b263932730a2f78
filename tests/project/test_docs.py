"""The README and the docs: their blocks run, and what they name exists. See CONTRIBUTING.md."""

import contextlib
import functools
import os
import pkgutil
import re
import signal
import subprocess
from collections import defaultdict
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import rewarm
from rewarm._app.program import walk
from rewarm.cli.main import app as cli
from rewarm_agent.main import app as agent
from rewarm_server.main import app as server
from rewarm_worker.main import app as worker
from tests.conftest import program
from tests.support.pages import ROOT, Page, commands, every_page
from tests.support.processes import BIN, Process, environment, free_port
from tests.support.sandboxes import make_rootfs

APPS = {"rewarm": cli, "rewarm-server": server, "rewarm-worker": worker, "rewarm-agent": agent}
RUN = {"bash", "python"}
NOT_RUN = {"sh", "output", "text", "toml", "json", "yaml", "proto", "promql", "mermaid"}
# Named in the prose, and rightly not found: other programs' flags, and names that the code builds.
EXEMPT = {"--act", "--plant", "vmm_digest", "kernel_digest", "rootfs_digest"}
SOURCE = ("rewarm", "controlplane", "worker", "agent", "proto", "deploy", "scripts")
PAGES = every_page()


def over(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def up(tmp_path_factory, runsc, grpcurl):
    """What `make run ARGS=--demo` starts, on ports of the test's own."""
    folder = tmp_path_factory.mktemp("docs")
    rootfs = make_rootfs(folder / "rootfs", program("busybox-static"))
    addresses = {port: f"127.0.0.1:{free_port()}" for port in ("7411", "7414")}
    command = [BIN / "rewarm", "up", "--demo", "--allow-path", rootfs, "--lease-ttl", "300"]
    listen = {"REWARM_LISTEN": addresses["7411"], "REWARM_HTTP_LISTEN": addresses["7414"]}
    process = Process(command, folder, "up", listen).start()
    process.rootfs, process.addresses = rootfs, addresses
    try:
        process.wait_for_log("Ctrl-C stops it")
        yield process
        token = (folder / "state/rewarm/admin.token").read_text
        with rewarm.Client(addresses["7411"], token=token) as client:
            for each in client.iter_sandboxes():
                client.stop_sandbox(sandbox_id=each.sandbox_id, grace_period={"seconds": 0})
    finally:
        process.stop()


def session(page, addresses):
    """A script with each block on the lines that it has in the page, so errors name those."""
    lines = ["set -Eeuo pipefail; trap 'echo \"line $LINENO failed\" >&2' ERR"]
    for block in page.blocks:
        if block.language in RUN:
            lines += [""] * (block.line - 1 - len(lines))
            opening, body = f"echo '::block {block.line}'", block.text.splitlines()
            if block.language == "python":
                assert not re.search(r"Client\((\)|\w+=)", block.text), "give the client an address"
                lines += [f"{opening}; python - <<'PYTHON'", *body, "PYTHON"]
            else:
                lines += [opening, *body]
    own = defaultdict(lambda: f"127.0.0.1:{free_port()}", addresses)
    return re.sub(r"(?:127\.0\.0\.1|localhost):(\d+)", lambda m: own[m[1]], "\n".join(lines))


def run(page, up, folder):
    """What each block printed, by its line."""
    links = {".tools/rootfs": up.rootfs, ".venv": BIN.parent}
    for name, target in (links | {name: ROOT / name for name in ("examples", "deploy")}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(target)
    (folder / "page").write_text(session(page, up.addresses))
    env = environment(up.folder, PATH=f"{BIN}:{os.environ['PATH']}", TMPDIR=folder, no_proxy="*")
    # A program that is given no address must not fall back on the default one.
    env |= {"REWARM_SERVER": up.addresses["7411"], "REWARM_LISTEN": "127.0.0.1:0"}
    with (folder / "printed").open("a") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        shell = subprocess.Popen(["bash", "page"], cwd=folder, env=env, process_group=0, **streams)
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            shell.wait(120)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    printed = (folder / "printed").read_text()
    assert shell.wait() == 0, f"{page.name}:\n{printed}"
    assert "Traceback" not in printed, f"{page.name}:\n{printed}"
    _, *parts = re.split(r"::block (\d+)\n", printed)
    return dict(zip(map(int, parts[::2]), parts[1::2], strict=True))


def shows(printed, wanted):
    """Whether the wanted lines are among the printed ones, in order. Spacing does not count."""
    rest = (" ".join(line.split()) for line in printed.splitlines())
    lines = (" ".join(line.split()) for line in wanted.splitlines() if line.strip(" …"))
    patterns = (".*".join(map(re.escape, line.split("…"))) for line in lines)
    return all(any(re.fullmatch(pattern, line) for line in rest) for pattern in patterns)


@over([page for page in PAGES if any(block.language in RUN for block in page.blocks)])
def test_the_blocks_run_and_print_what_is_shown(page, up, tmp_path, request):
    if any("--rootfs" in block.text for block in page.blocks if block.language in RUN):
        request.getfixturevalue("root")
    printed = run(page, up, tmp_path)
    for before, block in zip(page.blocks, page.blocks[1:], strict=False):
        if block.language == "output":
            assert shows(printed[before.line], block.text), f"{block}:\n{printed[before.line]}"
    if page.name == "README.md":
        counted = re.search(r"warm\.\n(\d+)\n", "".join(printed.values()))
        assert int(counted[1]) > 1, "the restored counter must go on from where it was"


def flags_of(app):
    if not app.default_command:
        return set()
    return {name for each in app.assemble_argument_collection() for name in each.names}


def flags_under(app):
    return {flag for _, each in walk(app) for flag in flags_of(each)}


@functools.cache
def every_flag():
    return {"--help", "--version"}.union(*map(flags_under, APPS.values()))


@functools.cache
def files(*folders):
    paths = (path for name in folders for path in (ROOT / name).rglob("*"))
    return [path for path in paths if path.is_file() and path.suffix != ".pyc"]


@functools.cache
def source_words():
    texts = (path.read_text(errors="ignore") for path in files(*SOURCE))
    return {word for text in texts for word in re.findall(r"\w+", text)}


def check_command(words, *, whole):
    """A whole command must parse. One in prose may lack arguments, or have placeholders."""
    name, *rest = words
    if name == "make":
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
        assert {word for word in rest if "=" not in word} <= set(targets), words
    if (app := APPS.get(Path(name).name)) is None:
        return
    if whole and "--config" not in rest:
        app.parse_args(rest, exit_on_error=False, print_error=False)
    while rest and not app.default_command and re.fullmatch(r"[a-z][a-z-]*", rest[0]):
        assert rest[0] in app, f"{words}: there is no command {rest[0]}"
        app = app[rest.pop(0)]
    ours = rest[: rest.index("--")] if "--" in rest else rest
    named = {word.partition("=")[0] for word in ours if re.match(r"--?[a-z]", word)}
    assert named <= flags_under(app) | {"--help", "--version"}, words


def check_name(code):
    """A flag, a file, a name in the client, or an identifier: an RPC, a field, a reason."""
    if flag := re.match(r"--[a-z][a-z0-9-]*", code):
        assert flag[0] in every_flag() | EXEMPT, f"no program takes {flag[0]}"
    elif re.fullmatch(r"[\w/]+\.py", code):
        found = files(*SOURCE, "tests", "examples", "benchmarks")
        assert any(path.match(code) for path in found), f"there is no file {code}"
    elif re.fullmatch(r"rewarm(\.\w+)+", code) and not code.startswith("rewarm.v1."):
        pkgutil.resolve_name(code)
    elif re.fullmatch(r"[A-Za-z]+(_[A-Za-z0-9]+)+|([A-Z][a-z]+){2,}", code):
        as_flag = "--" + code.removeprefix("REWARM_").lower().replace("_", "-")
        # An enum's value may go without its prefix, and a metric without its own.
        known = code in source_words() or any(each.endswith(f"_{code}") for each in source_words())
        known = known or code.removeprefix("rewarm_") in source_words()
        assert known or as_flag in every_flag() or code in EXEMPT, (
            f"{code} is nowhere in the source"
        )


def test_every_block_is_run_or_marked():
    for page in PAGES:
        for before, block in zip([None, *page.blocks], page.blocks, strict=False):
            where = f"{page.name}:{block.line}"
            if block.language:
                assert block.language in RUN | NOT_RUN, f"{where}: see CONTRIBUTING.md#docs"
            else:
                command = re.search(
                    r"^\s*(\$|rewarm\S*|make|grpcurl|import|from) ", block.text, re.M
                )
                assert not command, f"{where}: commands need a language; see CONTRIBUTING.md#docs"
            if block.language == "output":
                assert getattr(before, "language", "") in RUN, f"{where}: nothing ran to print it"


@over([page for page in PAGES if any(block.language == "sh" for block in page.blocks)])
def test_the_commands_that_are_not_run_parse(page, monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"]})
    for block in page.blocks:
        if block.language == "sh":
            subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
            for words in commands(block.text):
                check_command(words, whole=True)


@over(PAGES)
def test_what_the_prose_names_exists(page):
    for code in page.code:
        check_name(code)
        if re.search(r"(^|\| )(make|rewarm\S*) ", code):
            for words in commands(code):
                check_command(words, whole=False)


@over(PAGES)
def test_the_links_lead_somewhere(page):
    for link in map(urlsplit, page.links):
        if not link.scheme:
            target = (page.path.parent / unquote(link.path)).resolve() if link.path else page.path
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in anchors(target), link.geturl()


@functools.cache
def anchors(path):
    return Page(path).anchors
