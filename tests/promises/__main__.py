"""`make promises`: record what has been added to the API, the names and the stored formats."""

import sys
import tempfile
from pathlib import Path

import cyclopts

import rewarm
from scripts import generate
from tests.promises import names, recording, states


def main() -> None:
    """It writes nothing if a promise is broken, and never touches a stored state that exists."""
    found, broken = names.current(), []
    if names.RECORDED.exists():
        broken += names.breaches(names.parse(names.RECORDED.read_text()), found)
    with tempfile.TemporaryDirectory() as folder:
        generate.compile_protos(work := Path(folder))
        if generate.PROMISED.exists():
            broken += generate.breaches(work, generate.PROMISED.read_bytes()).splitlines()
        if broken:
            sys.exit("\n".join(["Nothing is recorded, since promises are broken:", *broken]))
        generate.PROMISED.write_bytes(generate.api_image(work))
    names.RECORDED.write_text(names.render(found))
    if not (state := states.FOLDER / rewarm.__version__.partition(".dev")[0]).exists():
        recording.record(state)


cyclopts.run(main)
