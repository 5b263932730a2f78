"""The names that others' programs rely on, as found in the code, and as recorded in names.txt.

A promise is an owner, one of its items, and that item's traits:

    $ rewarm worker drain
      --reason $REWARM_REASON value
"""

import ast
import inspect
import os
import re
import tempfile
import typing
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from unittest import mock

import httpx
from prometheus_client.parser import text_string_to_metric_families

from rewarm import errors
from rewarm.client.methods import Method
from tests.support import builders
from tests.support.processes import Server, eventually, free_port

ROOT = Path(__file__).parents[2]
RECORDED = Path(__file__).with_name("names.txt")
MODULES = "rewarm", "rewarm.compat", "rewarm.errors"
PROGRAMS = "rewarm.cli.main", "rewarm_server.main", "rewarm_worker.main", "rewarm_agent.main"
# The one trait that asks something of the user. It may go, and must not come.
REQUIRED = "required"
_HEADER = "# Recorded by `make promises`. See docs/compatibility.md.\n"


def current():
    found = defaultdict(dict)
    for name in MODULES:
        _add_module(found, import_module(name))
    for name in PROGRAMS:
        app = import_module(name).app
        _add_commands(found, app, app, ())
    _add_literals(found)
    _add_metrics(found)
    return dict(found)


def breaches(promised, found):
    """What would stop a program that was written against `promised`."""
    for owner, items in promised.items():
        if owner not in found:
            yield f"{owner} is gone"
            continue
        for item, traits in items.items():
            if item not in found[owner]:
                yield f"{owner}: {item} is gone"
            elif lost := traits - found[owner][item] - {REQUIRED}:
                yield f"{owner}: {item} has lost {' '.join(sorted(lost))}"
        for item, traits in found[owner].items():
            if REQUIRED in traits - items.get(item, set()):
                yield f"{owner}: {item} is newly required"


def render(promises):
    lines = []
    for owner, items in sorted(promises.items()):
        lines += [owner, *(" ".join([f"  {item}", *sorted(items[item])]) for item in sorted(items))]
    return _HEADER + "\n".join(lines) + "\n"


def parse(text):
    promises = {}
    for line in text.removeprefix(_HEADER).splitlines():
        if not line.startswith(" "):
            items = promises[line] = {}
        else:
            item, *traits = line.split()
            items[item] = set(traits)
    return promises


def _add_module(found, module):
    """Of a module without `__all__`, only the errors are public."""
    classes = inspect.getmembers(module, inspect.isclass)
    raised = [name for name, kind in classes if issubclass(kind, Exception)]
    for name in getattr(module, "__all__", raised):
        _add_value(found, module.__name__, name, getattr(module, name))


def _add_value(found, owner, name, value):
    traits = found[owner][name] = set()
    if isinstance(value, Method):
        traits |= {type(value).__name__.lower(), value.path}
    elif inspect.isclass(value):
        bases = (each for each in value.__mro__[1:] if issubclass(each, Exception))
        traits |= {"class", *(f"is:{each.__name__}" for each in bases)}
        _add_class(found, f"{owner}.{name}", value)
    elif inspect.isroutine(value):
        traits.add("async" if inspect.iscoroutinefunction(value) else "function")
        found[f"{owner}.{name}()"] = dict(_parameters(value))
    elif isinstance(value, str | errors.StatusCode):
        traits.add(f"={getattr(value, 'name', value)}")


def _add_class(found, owner, kind):
    """An error's members are listed once, under RewarmError."""
    ours = [each for each in kind.__mro__ if each.__module__.startswith("rewarm")]
    if issubclass(kind, Exception):
        ours = [kind]
    members = {name for each in ours for name in vars(each)}
    for name in members:
        if not name.startswith("_") or re.fullmatch("__a?(enter|exit)__", name):
            _add_value(found, owner, name, getattr(kind, name))
    if "__init__" in members:
        found[f"{owner}()"] = dict(_parameters(kind.__init__))
    for name in re.findall(r"self\.([a-z]\w*)(?:: .*?)? = ", inspect.getsource(kind)):
        found[owner][name] = set()


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    for position, each in enumerate((each for each in parameters if each.name != "self"), 1):
        if typing.get_origin(each.annotation) is typing.Unpack:
            (options,) = typing.get_args(each.annotation)
            yield from ((name, {"keyword"}) for name in options.__annotations__)
        elif each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            traits = {REQUIRED} if each.default is each.empty else set()
            traits |= {"keyword"} if each.kind is not each.POSITIONAL_ONLY else set()
            traits |= {f"#{position}"} if each.kind is not each.KEYWORD_ONLY else set()
            yield each.name, traits


def _add_commands(found, root, app, path):
    items = found[" ".join(["$", root.name[0], *path])]
    if app.default_command:
        items.update(_arguments(root, app, path))
    for name in app:
        if not name.startswith("-"):
            _add_commands(found, root, app[name], (*path, name))
        elif not path:
            items[name] = {"switch"}


def _arguments(root, app, path):
    every = app.assemble_argument_collection(default_parameter=root.default_parameter)
    leaves = [each for each in every if each.parse and not each.children]
    # Offer each its variable, and see which take it. As a config file, that value is empty.
    offered = {"REWARM_" + each.name.lstrip("-").upper().replace("-", "_") for each in leaves}
    with mock.patch.dict(os.environ, dict.fromkeys(offered, os.devnull), clear=True):
        for source in root.config:
            source(app, path, every)
    for each in leaves:
        traits = {"switch" if each.is_flag() else "value"}
        traits |= {f"={choice}" for choice in each.get_choices(force=True) or ()}
        traits |= {"repeatable"} if each.token_count()[1] or each.is_var_positional() else set()
        traits |= {REQUIRED} if each.required else set()
        if each.index is not None:
            yield f"#{each.index + 1}", traits
        variables = {f"${token.keyword}" for token in each.tokens}
        yield from ((name, traits | variables) for name in each.names if name.startswith("-"))


def _add_literals(found):
    """Names that no object lists are read off the source."""
    folders = "rewarm", "controlplane", "worker", "agent"
    of_flags = {trait for items in found.values() for each in items.values() for trait in each}
    for path in (path for each in folders for path in (ROOT / each).rglob("*.py")):
        if not {"v1", "simulate"} & set(path.relative_to(ROOT).parts):
            for owner, name in _literals(ast.parse(path.read_text())):
                if f"${name}" not in of_flags:
                    found[owner][name] = set()


def _literals(tree):
    kinds = {each.__name__ for each in errors.RewarmError.__subclasses__()} | {"cls"}
    for node in ast.walk(tree):
        match node:
            case ast.Constant(str(text)) if re.fullmatch("(REWARM|THUNDER_API)_[A-Z_]+", text):
                yield "variables without a flag", text
            case ast.Call(
                ast.Attribute(ast.Attribute(_, "router"), adder), [ast.Constant(route), *_]
            ):
                yield "HTTP routes", f"{adder.removeprefix('add_').upper()}:{route}"
            case ast.Call(
                ast.Name(callee) | ast.Attribute(_, callee), [ast.Constant(str(text)), _, *_]
            ) if callee in kinds | {"__init__"} and re.fullmatch("[A-Z_]+", text):
                yield "error reasons", text


def _add_metrics(found):
    """Only a sample shows a metric's labels, so the calls below must give each one a sample."""

    def scrape():
        page = httpx.get(f"http://{http}/metrics", trust_env=False, timeout=30).text
        every = text_string_to_metric_families(page)
        ours = [each for each in every if each.name.startswith("rewarm_")]
        return all(each.samples for each in ours) and ours

    http = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder), "--http-listen", http).start()
        try:
            (client := server.client()).register_worker(builders.worker())
            client.reserve(sandbox_id="box")
            families = eventually(scrape)
        finally:
            server.stop()
    for family in families:
        labels = {f"by:{label}" for each in family.samples for label in each.labels}
        found["metrics"][family.name] = {family.type, *labels - {"by:le"}}
