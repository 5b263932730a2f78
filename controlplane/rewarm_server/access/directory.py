"""The in-memory view of the system partition, which is read before a call's namespace is known.

namespaces/NAME      empty; tells every replica to run the namespace's controllers
tokens/NAMESPACE/ID  TokenRecord; lease: until a day after the token expires
revoked/NAMESPACE/ID RevocationRecord; lease: until the token would have expired
exports/ID           empty; lease: a year. The store has received every record of this export.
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
# This limit is per namespace.
MAX_REVOCATIONS = 250_000


def token_key(namespace: str, token_id: str) -> str:
    return f"{TOKENS}{namespace}/{token_id}"


def revocation_key(namespace: str, token_id: str) -> str:
    return f"{REVOKED}{namespace}/{token_id}"


class Directory:
    def __init__(self) -> None:
        self.namespaces: set[str] = set()
        self.callers: dict[bytes, Caller] = {}
        """The caller of each issued token, by the digest of its secret."""
        self.revocations: dict[str, dict[str, RevocationRecord]] = {}
        """The revocations, by namespace and then by token id."""
        self._tokens: dict[str, SortedDict[str, pb.Token]] = {}
        self._digests: dict[str, bytes] = {}

    def tokens_in(self, namespace: str) -> "SortedDict[str, pb.Token]":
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
                self.callers[record.secret_digest] = Caller.from_token(record.token)
        elif key.startswith(REVOKED):
            _, namespace, token_id = key.split("/")
            self.revocations.setdefault(namespace, {}).pop(token_id, None)
            if value:
                self.revocations[namespace][token_id] = RevocationRecord.FromString(value)

    def excess(self) -> list[str]:
        """Return the keys of the oldest revocations in each namespace that is over the limit."""
        return [
            revocation_key(namespace, token_id)
            for namespace, records in self.revocations.items()
            if (surplus := len(records) - MAX_REVOCATIONS) > 0
            for _, token_id in heapq.nsmallest(
                surplus, ((record.revoke_time, name) for name, record in records.items())
            )
        ]

    def end_commit(self) -> None:
        """Do nothing, since no state here is derived from several records."""

    def retire(self) -> None:
        """Do nothing, since the directory has no watchers to disconnect."""


def put_revocation(namespace: str, token_id: str, record: RevocationRecord, now: float) -> Edit:
    key = revocation_key(namespace, token_id)
    edit = Edit().delete(token_key(namespace, token_id)).put(key, record)
    return edit.lease(key, max(0, record.expire_time - now) if record.expire_time else None)
