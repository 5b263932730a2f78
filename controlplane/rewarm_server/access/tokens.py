"""The edits that issue and revoke tokens."""

from rewarm import v1 as pb
from rewarm._values.times import seconds, timestamp
from rewarm.errors import ResourceExhausted
from rewarm_server.access.directory import Directory, put_revocation, token_key
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import RevocationRecord, TokenRecord

MAX_TOKENS = 250_000
# An expired token is kept for a day, so that its user gets "expired" rather than "unknown".
_EXPIRED_RETENTION = 86_400


def issue(
    directory: Directory, namespace: str, request: pb.IssueTokenRequest, digest: bytes, now: float
) -> tuple[Edit, pb.Token]:
    if len(directory.tokens_in(namespace)) >= MAX_TOKENS:
        raise ResourceExhausted("TOO_MANY_TOKENS", f"there are {MAX_TOKENS:,} tokens; revoke some")
    ttl = seconds(request.ttl)
    token = pb.Token(
        token_id=digest.hex()[:16],
        role=request.role,
        namespace=namespace,
        pool=request.pool,
        subject_id=request.subject_id,
        description=request.description,
        create_time=timestamp(now),
        expire_time=timestamp(now + ttl) if ttl else None,
    )
    key = token_key(namespace, token.token_id)
    edit = Edit().put(key, TokenRecord(token=token, secret_digest=digest))
    return edit.lease(key, ttl + _EXPIRED_RETENTION if ttl else None), token


def revoke(directory: Directory, namespace: str, token_id: str, now: float) -> tuple[Edit, bool]:
    if (token := directory.tokens_in(namespace).get(token_id)) is None:
        return Edit(token_key(namespace, token_id)), False
    record = RevocationRecord(revoke_time=now, expire_time=seconds(token.expire_time))
    return put_revocation(namespace, token_id, record, now), True
