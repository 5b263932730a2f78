"""Image names, read as Docker reads them."""

import re
from typing import NamedTuple, Self

from rewarm._values.addresses import Address

DOCKER_HUB = "docker.io"


class Reference(NamedTuple):
    registry: str
    repository: str
    tag: str
    digest: str
    """If set, this names the image, and the tag is ignored."""

    @classmethod
    def parse(cls, image: str) -> Self:
        """Split a name, and fill in Docker's defaults. skopeo and the engines validate it."""
        name, _, digest = image.partition("@")
        tag = name[len(name := strip_version(name)) + 1 :]
        registry, slash, repository = name.partition("/")
        if not (slash and re.search(r"[.:A-Z]|^localhost$", registry)):
            registry, repository = DOCKER_HUB, name
        if registry in (DOCKER_HUB, "index.docker.io"):
            registry = DOCKER_HUB
            repository = repository if "/" in repository else f"library/{repository}"
        return cls(registry, repository, tag or "latest", digest)

    def __str__(self) -> str:
        version = f"@{self.digest}" if self.digest else f":{self.tag}"
        return f"{self.registry}/{self.repository}{version}"

    def pin(self, digest: str) -> Self:
        return self._replace(digest=digest)

    @property
    def is_on_loopback(self) -> bool:
        """Whether the registry is on loopback, where TLS is optional as in Docker."""
        return Address(self.registry.partition(":")[0], 0).is_loopback


def strip_version(image: str) -> str:
    """Return the image's name without its tag and digest."""
    return re.sub(r":[^:/]+$", "", image.partition("@")[0])
