"""The blocking classes mirror the asyncio ones, for a type checker too."""

import re

import mypy.api
import pytest

import rewarm

SCRIPT = """
import rewarm

with rewarm.Sandbox.create("sleep", "1", image="x", memory="1Gi") as box:
    reveal_type(box.run("ls", timeout=1).stdout)
    reveal_type(box.fork(2)[0].start("ls").wait())
    reveal_type(next(box.files.stream("/a")))
    box.run("ls", cwd="/")
    rewarm.Sandbox.create(image=1)
"""


@pytest.mark.parametrize("name", ["Sandbox", "Files", "Process"])
def test_a_blocking_class_has_every_method_of_its_twin(name):
    methods = {key for key in dir(getattr(rewarm, f"Async{name}")) if not key.startswith("_")}
    assert methods <= set(dir(getattr(rewarm, name)))


def test_a_type_checker_knows_the_blocking_signatures(tmp_path):
    report = mypy.api.run(
        ["--config-file=", "--follow-imports=silent", f"--cache-dir={tmp_path}", "-c", SCRIPT]
    )[0]
    assert re.findall(r'Revealed type is "(?:builtins\.)?(.*)"', report) == ["str", "int", "bytes"]
    assert re.findall(r"(\d+): error", report) == ["8", "9"]
