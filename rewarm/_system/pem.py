"""PEM files for TLS, checked here because gRPC would not say what is wrong with one."""

import ssl
from pathlib import Path

from rewarm._system.files import expand_home, read_text
from rewarm.errors import SetupError


def read_ca_certs(path: Path) -> bytes:
    text = read_text(path, "the CA file")
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=text.encode("ascii", "ignore").decode())
    except (ssl.SSLError, ValueError):
        raise SetupError(f"the CA file {path} holds no PEM certificate") from None
    return text.encode()


def read_key_pair(key_path: Path, cert_path: Path) -> tuple[bytes, bytes]:
    key = read_text(key_path, "the TLS key").encode()
    cert = read_text(cert_path, "the TLS certificate").encode()
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(expand_home(cert_path), expand_home(key_path), password=b"")
    except ssl.SSLError:
        raise SetupError(
            f"{cert_path} and {key_path} are not a PEM certificate and its unencrypted key"
        ) from None
    return key, cert
