"""Secrets of access tokens."""

import hashlib
import secrets

ADMIN_TOKEN_FILE = "admin.token"
# The prefix lets secret scanners and people recognise a token.
_PREFIX = "rewarm_"


def new_secret() -> str:
    return _PREFIX + secrets.token_hex(32)


def has_token_prefix(secret: str) -> bool:
    return secret.startswith(_PREFIX)


def digest(secret: str) -> bytes:
    """Hash a secret. A fast hash is enough, since 256 random bits cannot be guessed."""
    return hashlib.sha256(secret.encode()).digest()
