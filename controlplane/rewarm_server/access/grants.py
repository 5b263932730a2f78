"""The access tokens of sandboxes' URLs.

A token is its grant and a MAC of that, so nothing is stored. Any replica checks it without looking
for the sandbox, and a refusal therefore cannot show whether the sandbox exists.
"""

import base64
import hashlib
import hmac
from typing import NamedTuple

_PREFIX = "rwg_"
_MAC_BYTES = 16


class Grant(NamedTuple):
    """The right to reach one port of one sandbox. The uid tells apart sandboxes with one id."""

    namespace: str
    sandbox_id: str
    uid: str
    port: int

    @property
    def label(self) -> str:
        """The DNS label of the port's URL. It is hashed, since an id may be too long for DNS."""
        sandbox = f"{self.namespace}/{self.sandbox_id}/{self.uid}"
        return f"r{self.port}-{hashlib.sha256(sandbox.encode()).hexdigest()[:32]}"


class Signer:
    def __init__(self, key: bytes) -> None:
        """`key` is the digest of the admin token, which all replicas share."""
        self._key = hmac.digest(key, b"gateway", "sha256")

    def sign(self, grant: Grant) -> str:
        # No id holds a slash.
        return self._encode("/".join(map(str, grant)).encode())

    def verify(self, token: str) -> Grant | None:
        try:
            claim = base64.urlsafe_b64decode(token.removeprefix(_PREFIX) + "==")[_MAC_BYTES:]
        except ValueError:
            return None
        if not hmac.compare_digest(token, self._encode(claim)):
            return None
        namespace, sandbox_id, uid, port = claim.decode().split("/")
        return Grant(namespace, sandbox_id, uid, int(port))

    def _encode(self, claim: bytes) -> str:
        mac = hmac.digest(self._key, claim, "sha256")[:_MAC_BYTES]
        return _PREFIX + base64.urlsafe_b64encode(mac + claim).decode().rstrip("=")
