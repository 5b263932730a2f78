"""Decides which of the host's paths a sandbox may be given."""

import os
from collections.abc import Iterable
from pathlib import Path

from rewarm._system.files import expand_home
from rewarm._values.text import quote
from rewarm.errors import FailedPrecondition, SetupError


class AllowedPaths:
    def __init__(self, allowed: Iterable[Path], private: Iterable[Path]) -> None:
        """`private` folders hold other sandboxes' secrets, and stay closed whatever is allowed."""
        given = [expand_home(path).absolute() for path in allowed]
        self._allowed = [path.resolve() for path in given]
        self.names = sorted({os.path.normpath(path) for path in (*given, *self._allowed)})
        """The allowed folders, as given and with their links resolved."""
        self._private = [path.resolve() for path in private]
        for path in self._allowed:
            if not path.is_dir():
                raise SetupError(f"--allow-path {path} is not a folder")

    def find_roots(self, sources: Iterable[str]) -> list[str]:
        """Return the allowed folders that contain these paths, without resolving links."""
        roots = {next(filter(Path(path).is_relative_to, self.names), "") for path in sources}
        return sorted(roots - {""})

    def resolve(self, field: str, given: str) -> Path:
        """Return the real path, without links. Raise unless it exists and is allowed."""
        try:
            real = Path(given).resolve()
            exists = real.exists()
        except (OSError, RuntimeError):
            real, exists = Path(given), False
        if not any(real.is_relative_to(root) for root in self._allowed):
            message = f"{field}: {quote(given)} is not under the worker's --allow-path"
            raise FailedPrecondition("PATH_NOT_ALLOWED", message)
        if any(real.is_relative_to(root) or root.is_relative_to(real) for root in self._private):
            message = f"{field}: {quote(given)} would open the worker's own files to the sandbox"
            raise FailedPrecondition("PATH_NOT_ALLOWED", message)
        if not exists:
            raise FailedPrecondition("PATH_NOT_FOUND", f"{field}: {quote(given)} does not exist")
        return real
