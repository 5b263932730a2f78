"""Parses a snapshot store's URL, and opens its backend."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote, urlsplit

from obstore.store import AzureStore, GCSStore, LocalStore

from rewarm._host.locations import BUCKET_SCHEMES
from rewarm._objects.backend import Backend, BackendError
from rewarm._objects.obstore_backend import ObstoreBackend, translating_errors
from rewarm.errors import SetupError

if TYPE_CHECKING:
    from obstore.store import ClientConfig

_USAGE = (
    "--snapshot-store takes file:///FOLDER or s3://BUCKET/PREFIX (also gs:// or az://), "
    'with no credentials, "?" or "#" in it'
)
# The timeout is long because it limits a whole download, of any size. HTTP is used only for an
# endpoint that the operator gives as http://.
_OPTIONS: "ClientConfig" = {"timeout": "7d", "allow_http": True}


class StoreUrl(NamedTuple):
    scheme: str
    bucket: str
    path: str

    @classmethod
    def parse(cls, text: str) -> "StoreUrl":
        try:
            parts = urlsplit(text.strip())
        except ValueError:
            raise SetupError(_USAGE) from None
        url = cls(parts.scheme, parts.netloc, parts.path.rstrip("/"))
        if url.scheme == "file":
            is_valid = not url.bucket and bool(url.path)
        else:
            has_odd_folder = {"", ".", ".."} & set(url.path.lstrip("/").split("/"))
            is_valid = url.scheme in BUCKET_SCHEMES and not (url.path and has_odd_folder)
            is_valid &= bool(url.bucket) and "@" not in url.bucket
        if not is_valid or parts.query or parts.fragment or len(str(url)) > 1024:
            raise SetupError(_USAGE)
        return url

    @property
    def folder(self) -> Path | None:
        return Path(unquote(self.path)) if self.scheme == "file" else None

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}{self.path}"


def open_backend(url: StoreUrl, *, attempts: int | None = None) -> Backend:
    """Open a backend, and create its folder if it has one. `attempts` is for S3."""
    prefix = url.path.strip("/")
    if url.scheme == "s3":
        # botocore is slow to import.
        from rewarm._objects.s3 import S3Backend

        return S3Backend(url.bucket, prefix, attempts)
    try:
        with translating_errors():
            if url.folder:
                return ObstoreBackend(LocalStore(url.folder, mkdir=True, automatic_cleanup=True))
            kind = GCSStore if url.scheme == "gs" else AzureStore
            return ObstoreBackend(kind(url.bucket, prefix=prefix or None, client_options=_OPTIONS))
    except BackendError as error:
        raise SetupError(f"cannot use --snapshot-store {url}: {error}") from None
