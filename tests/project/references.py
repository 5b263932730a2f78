"""Checks that the commands, flags and names that a page mentions exist in today's programs."""

import functools
import os
import pkgutil
import re
import subprocess
from pathlib import Path
from unittest import mock

from cyclopts import Parameter

from rewarm._app.settings import walk
from rewarm.cli.main import app as cli
from rewarm_agent.main import app as agent
from rewarm_server.main import app as server
from rewarm_worker.main import app as worker
from tests.support.pages import ROOT, split_commands

APPS = {"rewarm": cli, "rewarm-server": server, "rewarm-worker": worker, "rewarm-agent": agent}
_SOURCE = ("rewarm", "controlplane", "worker", "agent", "proto", "deploy", "scripts")
# The flags of the chaos run, and names that the source builds from parts.
_EXEMPT = {"--act", "--plant", "vmm_digest", "kernel_digest", "rootfs_digest"}
# The variables that botocore and obstore read.
_EXEMPT |= {"AWS_MAX_ATTEMPTS", "AWS_SECRET_ACCESS_KEY", "AWS_VIRTUAL_HOSTED_STYLE_REQUEST"}
_EXEMPT |= {"AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCOUNT_NAME"}
_EXEMPT |= {"GOOGLE_APPLICATION_CREDENTIALS"}
# The keys of an image's config, which the source compares in lower case.
_EXEMPT |= {"StopSignal", "WorkingDir"}
# The docs give this as an example of a variable that no program has.
_EXEMPT |= {"REWARM_REDIS_HOST"}
# Only the tests read this variable.
_EXEMPT |= {"TEST_RUNSC"}
_BUILT_IN_FLAGS = {"--help", "--version"}


def check_script(script):
    """Fail unless bash parses the script, and Rewarm's programs parse their commands in it."""
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    with mock.patch.dict(os.environ, {"PATH": os.environ["PATH"]}, clear=True):
        for words in split_commands(script):
            name, *arguments = words
            if Path(name).name in APPS and "--config" not in arguments:
                APPS[Path(name).name].parse_args(arguments, exit_on_error=False, print_error=False)
            _check_command(words)


def check_prose(page):
    """Fail unless everything that the page names in inline code exists."""
    for code in page.code:
        _check_name(code)
        if re.search(r"(^|\| )(make|rewarm\S*) ", code):
            for words in split_commands(code):
                _check_command(words)


def _check_command(words):
    """Check the subcommand and flags only, since prose omits arguments or has placeholders."""
    name, *rest = words
    if name == "make":
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
        assert {word for word in rest if "=" not in word} <= set(targets), words
    if (app := APPS.get(Path(name).name)) is None:
        return
    while rest and not app.default_command and re.fullmatch(r"[a-z][a-z-]*", rest[0]):
        assert rest[0] in app, f"{words}: there is no command {rest[0]}"
        app = app[rest.pop(0)]
    arguments = rest[: rest.index("--")] if "--" in rest else rest
    flags = {word.partition("=")[0] for word in arguments if re.match(r"--?[a-z]", word)}
    # Short flags can be joined, as in -it.
    flags = {f for flag in flags for f in ([flag] if "--" in flag else (f"-{c}" for c in flag[1:]))}
    unknown = flags - _flags_of(app) - _BUILT_IN_FLAGS
    assert not unknown, f"{words}: there is no flag {unknown}"


def _check_name(code):
    """Check a flag, a file, a Python name, or an identifier such as an RPC, field or reason."""
    if flag := re.match(r"--[a-z][a-z0-9-]*", code):
        assert flag[0] in _all_flags() | _EXEMPT, f"no program takes {flag[0]}"
    elif re.fullmatch(r"[\w/]+\.py", code):
        files = _files_in(*_SOURCE, "tests", "examples", "benchmarks")
        assert any(path.match(code) for path in files), f"there is no file {code}"
    elif re.fullmatch(r"rewarm(\.\w+)+", code) and not code.startswith("rewarm.v1."):
        pkgutil.resolve_name(code)
    elif re.fullmatch(r"[A-Za-z]+(_[A-Za-z0-9]+)+|([A-Z][a-z]+){2,}", code):
        assert _is_identifier(code), f"{code} is nowhere in the source"


def _is_identifier(name):
    """Return whether the source has the name, allowing for the prefixes of enums and metrics."""
    words = _source_words()
    as_flag = "--" + name.removeprefix("REWARM_").lower().replace("_", "-")
    return (
        name in _EXEMPT
        or not words.isdisjoint({name, name.removeprefix("rewarm_")})
        or any(word.endswith(f"_{name}") for word in words)
        or not _all_flags().isdisjoint({name, as_flag})
    )


def _flags_of(app):
    """Return the flags and the arguments' names of the app and of all its subcommands."""
    # Without its program's defaults, a command would also claim a --no-X for each --X.
    defaults = Parameter(negative=())
    leaves = (command for _, command in walk(app) if command.default_command)
    collections = (leaf.assemble_argument_collection(default_parameter=defaults) for leaf in leaves)
    return {name for arguments in collections for argument in arguments for name in argument.names}


@functools.cache
def _all_flags():
    return _BUILT_IN_FLAGS.union(*map(_flags_of, APPS.values()))


@functools.cache
def _files_in(*folders):
    paths = (path for name in folders for path in (ROOT / name).rglob("*"))
    return [path for path in paths if path.is_file() and path.suffix != ".pyc"]


@functools.cache
def _source_words():
    texts = (path.read_text(errors="ignore") for path in _files_in(*_SOURCE))
    return {word for text in texts for word in re.findall(r"\w+", text)}
