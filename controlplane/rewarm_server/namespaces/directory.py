"""The view of the system partition, which holds what must be known before a call's namespace is.

namespaces/NAME      empty; tells replicas that there is housekeeping to do
tokens/NAMESPACE/ID  TokenRecord; lease: until a while after it has expired
"""

from sortedcontainers import SortedDict

from rewarm import v1 as pb
from rewarm_server.access.caller import Caller
from rewarm_server.store.base import Partition
from rewarm_server.v1.records_pb2 import TokenRecord

SYSTEM = Partition("system")
DEFAULT_NAMESPACE = "default"
NAMESPACES = "namespaces/"
_TOKENS = "tokens/"


def token_key(namespace: str, token_id: str) -> str:
    return f"{_TOKENS}{namespace}/{token_id}"


class Directory:
    def __init__(self) -> None:
        self.namespaces: set[str] = set()
        self.callers: dict[bytes, Caller] = {}
        """By the digest of their secrets."""
        self._tokens: dict[str, SortedDict[str, pb.Token]] = {}
        self._digests: dict[str, bytes] = {}

    def tokens_of(self, namespace: str) -> "SortedDict[str, pb.Token]":
        return self._tokens.get(namespace) or SortedDict()

    def apply(self, key: str, revision: int, value: bytes | None) -> None:
        if key.startswith(NAMESPACES):
            self.namespaces.add(key.removeprefix(NAMESPACES))
        elif key.startswith(_TOKENS):
            _, namespace, token_id = key.split("/")
            tokens = self._tokens.setdefault(namespace, SortedDict())
            if key in self._digests:
                del tokens[token_id], self.callers[self._digests.pop(key)]
            if value:
                record = TokenRecord.FromString(value)
                tokens[token_id], self._digests[key] = record.token, record.secret_digest
                self.callers[record.secret_digest] = Caller.holding(record.token)

    def retire(self) -> None:
        """Nobody watches the directory."""
