"""Which of the host's paths a sandbox may be given."""

from collections.abc import Iterable
from pathlib import Path

from rewarm.errors import FailedPrecondition, SetupError
from rewarm.files import expanded
from rewarm.text import quote


class AllowedPaths:
    def __init__(self, allowed: Iterable[Path], private: Iterable[Path]) -> None:
        """`private` folders hold other sandboxes' secrets, and stay closed whatever is allowed."""
        self._allowed = [expanded(path).resolve() for path in allowed]
        self._private = [path.resolve() for path in private]
        for path in self._allowed:
            if not path.is_dir():
                raise SetupError(f"--allow-path {path} is not a folder")

    def resolve(self, field: str, given: str) -> Path:
        """The real path, so that no link leads out."""
        try:
            real = Path(given).resolve()
            exists = real.exists()
        except (OSError, RuntimeError):
            real, exists = Path(given), False
        if not any(real.is_relative_to(each) for each in self._allowed):
            message = f"{field}: {quote(given)} is not under the worker's --allow-path"
            raise FailedPrecondition("PATH_NOT_ALLOWED", message)
        if any(real.is_relative_to(each) or each.is_relative_to(real) for each in self._private):
            message = f"{field}: {quote(given)} would open the worker's own files to the sandbox"
            raise FailedPrecondition("PATH_NOT_ALLOWED", message)
        if not exists:
            raise FailedPrecondition("PATH_NOT_FOUND", f"{field}: {quote(given)} does not exist")
        return real
