"""The view of the system partition, which holds what must be known before a call's namespace is.

namespaces/NAME      empty; tells replicas that there is housekeeping to do
tokens/NAMESPACE/ID  TokenRecord; lease: until a while after it has expired
revoked/NAMESPACE/ID RevocationRecord; lease: until the token would have expired
exports/ID           empty; lease: a year. The store has had all that is in this export.
"""

import heapq

from sortedcontainers import SortedDict

from rewarm import v1 as pb
from rewarm_server.access.caller import Caller
from rewarm_server.store.base import Partition
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import RevocationRecord, TokenRecord

SYSTEM = Partition("system")
DEFAULT_NAMESPACE = "default"
NAMESPACES = "namespaces/"
TOKENS = "tokens/"
REVOKED = "revoked/"
EXPORTS = "exports/"
# In each namespace.
MAX_REVOCATIONS = 250_000


def token_key(namespace: str, token_id: str) -> str:
    return f"{TOKENS}{namespace}/{token_id}"


def revocation_key(namespace: str, token_id: str) -> str:
    return f"{REVOKED}{namespace}/{token_id}"


class Directory:
    def __init__(self) -> None:
        self.namespaces: set[str] = set()
        self.callers: dict[bytes, Caller] = {}
        """By the digest of their secrets."""
        self.revocations: dict[str, dict[str, RevocationRecord]] = {}
        """By namespace and token id."""
        self._tokens: dict[str, SortedDict[str, pb.Token]] = {}
        self._digests: dict[str, bytes] = {}

    def tokens_of(self, namespace: str) -> "SortedDict[str, pb.Token]":
        return self._tokens.get(namespace) or SortedDict()

    def apply(self, key: str, revision: int, value: bytes | None) -> None:
        if key.startswith(NAMESPACES):
            self.namespaces.add(key.removeprefix(NAMESPACES))
        elif key.startswith(TOKENS):
            _, namespace, token_id = key.split("/")
            tokens = self._tokens.setdefault(namespace, SortedDict())
            if key in self._digests:
                del tokens[token_id], self.callers[self._digests.pop(key)]
            if value:
                record = TokenRecord.FromString(value)
                tokens[token_id], self._digests[key] = record.token, record.secret_digest
                self.callers[record.secret_digest] = Caller.holding(record.token)
        elif key.startswith(REVOKED):
            _, namespace, token_id = key.split("/")
            self.revocations.setdefault(namespace, {}).pop(token_id, None)
            if value:
                self.revocations[namespace][token_id] = RevocationRecord.FromString(value)

    def excess(self) -> list[str]:
        """Give the keys of the oldest revocations, for which there is no room."""
        return [
            revocation_key(namespace, token_id)
            for namespace, known in self.revocations.items()
            if (surplus := len(known) - MAX_REVOCATIONS) > 0
            for _, token_id in heapq.nsmallest(
                surplus, ((record.revoke_time, name) for name, record in known.items())
            )
        ]

    def retire(self) -> None:
        """Nobody watches the directory."""


def put_revocation(namespace: str, token_id: str, record: RevocationRecord, now: float) -> Edit:
    key = revocation_key(namespace, token_id)
    edit = Edit().delete(token_key(namespace, token_id)).put(key, record)
    return edit.lease(key, max(0, record.expire_time - now) if record.expire_time else None)
