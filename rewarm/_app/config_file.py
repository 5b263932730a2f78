"""The TOML file of settings, which the programs and the SDK read alike."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from rewarm._setup_errors import SetupError
from rewarm._system import files
from rewarm._values.text import quote

# These settings are comma-separated strings, which the file may also give as lists.
_COMMA_SEPARATED = ("server", "cpu_mask")


class ConfigFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.values: dict[str, object] = {}
        """The values, under keys in lower case and with underscores."""
        for key, value in files.read_toml(path, "the config file").items():
            name = key.strip().lower().replace("-", "_")
            self._check(name, value)
            if isinstance(value, list) and name in _COMMA_SEPARATED:
                value = ",".join(map(str, value))
            self.values[name] = value.strip() if isinstance(value, str) else value

    def resolve(self, key: str, text: str) -> Path:
        """Return a path in the file. A relative one starts at the file's own folder."""
        if not text.strip():
            self._reject(f"has an empty path for {quote(key)}; give one, or remove the key")
        file = files.expand_home(self._path).absolute()
        # A pipe, as in --config <(...), has no folder.
        folder = file.parent if file.is_file() else Path.cwd()
        return folder / files.expand_home(Path(text.strip()))

    def reject_key(self, key: str, known: Iterable[str]) -> NoReturn:
        close = difflib.get_close_matches(key, list(known), n=1)
        advice = f"did you mean {close[0]}?" if close else "--help lists the flags"
        self._reject(f"has an unknown key {quote(key)}; {advice}")

    def _check(self, key: str, value: object) -> None:
        if key == "token":
            self._reject("has a token; put it in a file that token_file names, or in REWARM_TOKEN")
        if isinstance(value, dict):
            self._reject(
                f"has a table for {quote(key)}; keys belong at the top of the file, "
                'under no [section], and pairs in a list such as ["KEY=VALUE"]'
            )
        if any("\0" in str(item) for item in (value if isinstance(value, list) else [value])):
            self._reject(f"has a NUL character in {quote(key)}")
        if key in self.values:
            self._reject(f"has the key {quote(key)} twice, spelled in two ways")

    def _reject(self, problem: str) -> NoReturn:
        raise SetupError(f"the config file {self._path} {problem}")
