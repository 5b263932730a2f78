"""Where the files of a snapshot are that rewarm-worker has taken."""

import re
from typing import NamedTuple

from rewarm._values.ids import ID_PATTERN

_LOCATION = re.compile(
    rf"(local:|(?:file|s3)://.*)/({ID_PATTERN})/({ID_PATTERN})/(b3-[0-9a-f]{{32}})"
)
_LOCAL = "local:"


class Location(NamedTuple):
    store: str
    """A URL, or empty for a snapshot that only its holders have."""
    namespace: str
    snapshot_id: str
    digest: str
    """Of its manifest. So an id that is used again gets other files, which no late delete hits."""

    @classmethod
    def parse(cls, text: str) -> "Location | None":
        """None for any other location: those are opaque."""
        if found := _LOCATION.fullmatch(text):
            return cls("" if found[1] == _LOCAL else found[1], found[2], found[3], found[4])
        return None

    @classmethod
    def of(cls, text: str, namespace: str, snapshot_id: str) -> "Location | None":
        """Anyone may write any location on a snapshot, but gets no hold on another's files."""
        found = cls.parse(text)
        return found if found and found[1:3] == (namespace, snapshot_id) else None

    @property
    def prefix(self) -> str:
        """Within its store."""
        return f"{self.namespace}/{self.snapshot_id}/{self.digest}"

    def __str__(self) -> str:
        return f"{self.store or _LOCAL}/{self.prefix}"
