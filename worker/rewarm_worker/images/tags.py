"""Remembers the digest of each cached tag, and checks it with HEAD, which rate limits exempt.

The HEAD request is only a shortcut. Unless its response has a digest or shows that the registry is
down, the caller asks skopeo instead.
"""

import asyncio
import contextlib
import json
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple
from urllib.request import parse_http_list, parse_keqv_list

import httpx
import structlog

from rewarm_worker.images import registries
from rewarm_worker.images.references import DOCKER_HUB, Reference
from rewarm_worker.system import file_ops

log = structlog.get_logger()

_CHECK_SECONDS = 5
_BAD_DATA = OSError, ValueError, LookupError, TypeError, AttributeError
_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


class Answer(NamedTuple):
    digest: str = ""
    outage: str = ""
    """How the registry has failed, if it is down."""


class KnownTags:
    """The digest that each tag last had, in a file that holds only the tags of cached images."""

    def __init__(self, path: Path, is_cached: Callable[[str], bool]) -> None:
        self._path, self._is_cached = path, is_cached
        self._digests: dict[str, str] = {}
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            self._digests = dict(json.loads(path.read_bytes()))

    def find(self, tag: Reference) -> str:
        digest = self._digests.get(str(tag), "")
        return digest if digest and self._is_cached(digest) else ""

    def record(self, tag: Reference, digest: str) -> None:
        """Record the tag's digest, or forget the tag if that is empty."""
        if self._digests.get(str(tag), "") != digest:
            digests = self._digests | {str(tag): digest}
            self._digests = {name: each for name, each in digests.items() if self._is_cached(each)}
            file_ops.replace(self._path, json.dumps(self._digests).encode())


async def check(tag: Reference) -> Answer:
    """Ask the tag's mirrors and then its registry, until one of them has it."""
    answer = Answer()
    try:
        for endpoint in registries.list_endpoints(tag, registries.read_tables()):
            if (answer := await _ask(endpoint)).digest:
                break
    except (*_BAD_DATA, httpx.InvalidURL, ImportError) as error:
        # httpx raises ImportError for a SOCKS proxy in the environment.
        # The error's text could quote an auth file.
        log.warning("cannot check a tag with HEAD", image=str(tag), error=type(error).__name__)
        return Answer()
    return answer


async def _ask(endpoint: registries.Endpoint) -> Answer:
    tag, is_insecure = endpoint
    host = "registry-1.docker.io" if tag.registry == DOCKER_HUB else tag.registry
    login = await registries.find_login(tag)
    certificates = partial(registries.load_certificates, tag.registry)
    verify = False if is_insecure else await asyncio.to_thread(certificates)
    # Like skopeo, use no proxy for loopback.
    client = httpx.AsyncClient(
        verify=verify, trust_env=not tag.is_on_loopback, follow_redirects=True, timeout=None
    )
    try:
        async with asyncio.timeout(_CHECK_SECONDS), client:
            for scheme in ("https", "http") if is_insecure else ("https",):
                with contextlib.suppress(httpx.RequestError):
                    url = f"{scheme}://{host}/v2/{tag.repository}/manifests/{tag.tag}"
                    return _to_answer(await _send_head(client, url, tag.repository, login))
    except TimeoutError:
        return Answer(outage=f"it did not respond within {_CHECK_SECONDS} s")
    return Answer()


async def _send_head(
    client: httpx.AsyncClient, url: str, repository: str, login: tuple[str, str] | None
) -> httpx.Response:
    """Send HEAD, and meet a challenge for a password or a token. Return the last response."""
    headers = {"accept": ", ".join(_MANIFEST_TYPES)}
    response = await client.head(url, headers=headers)
    if response.status_code != HTTPStatus.UNAUTHORIZED or response.history:
        return response
    scheme, _, parameters = response.headers.get("www-authenticate", "").partition(" ")
    auth = httpx.BasicAuth(*login) if login else httpx.Auth()
    if scheme.lower() != "bearer":
        return await client.head(url, headers=headers, auth=auth)
    challenge = parse_keqv_list(parse_http_list(parameters))
    query = {"service": challenge.get("service", ""), "scope": f"repository:{repository}:pull"}
    grant = await client.get(httpx.URL(challenge["realm"]).copy_merge_params(query), auth=auth)
    if not grant.is_success:
        return grant
    token = grant.json().get("token") or grant.json()["access_token"]
    return await client.head(url, headers=headers | {"authorization": f"Bearer {token}"})


def _to_answer(response: httpx.Response) -> Answer:
    status = response.status_code
    if response.is_success:
        return Answer(response.headers.get("docker-content-digest", ""))
    has_failed = response.is_server_error and status != HTTPStatus.NOT_IMPLEMENTED
    if has_failed or status == HTTPStatus.TOO_MANY_REQUESTS:
        return Answer(outage=f"it responded with HTTP {status}")
    return Answer()
