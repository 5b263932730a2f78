"""PEM files for TLS, checked here because gRPC would not say what is wrong with one."""

import os
import re
import ssl
import sys
import tempfile
from pathlib import Path
from typing import BinaryIO

from rewarm._system.files import NotTextError, read_text
from rewarm.errors import SetupError

_BLOCK = re.compile(r"(-----BEGIN [A-Z0-9 ]+-----)([A-Za-z0-9+/=\s]*)(-----END [A-Z0-9 ]+-----)")


def read_ca_certs(path: Path) -> bytes:
    certs = _read_blocks(path, "the CA file")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certs.decode())
    except (ssl.SSLError, ValueError):
        raise SetupError(f"the CA file {path} holds no PEM certificate") from None
    return certs


def read_key_pair(key_path: Path, cert_path: Path) -> tuple[bytes, bytes]:
    """Return a key and its certificate chain, after checking that they belong together."""
    return load_key_pair(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), key_path, cert_path)


def server_context(key: Path, cert: Path) -> ssl.SSLContext:
    """Return the TLS context of an HTTPS server with this key pair."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    load_key_pair(context, key, cert)
    return context


def load_key_pair(context: ssl.SSLContext, key_path: Path, cert_path: Path) -> tuple[bytes, bytes]:
    """Load a key and its certificate chain into the context, and return both."""
    key = _read_blocks(key_path, "the TLS key")
    cert = _read_blocks(cert_path, "the TLS certificate")
    try:
        # OpenSSL takes these only as files, and would not decode the originals.
        with _unnamed_file(cert) as cert_file, _unnamed_file(key) as key_file:
            paths = f"/dev/fd/{cert_file.fileno()}", f"/dev/fd/{key_file.fileno()}"
            context.load_cert_chain(*paths, password=b"")
    except ssl.SSLError:
        raise SetupError(
            f"{cert_path} and {key_path} are not a PEM certificate and its unencrypted key"
        ) from None
    return key, cert


def _read_blocks(path: Path, what: str) -> bytes:
    """Return a file's PEM blocks, without indentation or the text around them."""
    try:
        blocks = _BLOCK.findall(read_text(path, what))
    except NotTextError as error:
        raise SetupError(f"{error}, or convert DER or PKCS #12 to PEM with openssl") from None
    lines = (line for begin, body, end in blocks for line in (begin, *body.split(), end))
    return "".join(f"{line}\n" for line in lines).encode()


def _unnamed_file(content: bytes) -> BinaryIO:
    # A file in memory keeps the key off the disk, and works where no folder is writable.
    if sys.platform == "linux":
        file: BinaryIO = os.fdopen(os.memfd_create("pem"), "w+b")
    else:
        file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file
