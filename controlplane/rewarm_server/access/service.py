"""The handlers of TokenService."""

import rewarm
from rewarm import v1 as pb
from rewarm._values import tokens
from rewarm._values.times import seconds, timestamp
from rewarm.errors import ResourceExhausted
from rewarm_server.namespaces.directory import Directory, revoke, token_key
from rewarm_server.rpc.call import Call
from rewarm_server.rpc.paging import Pager
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import RevocationRecord, TokenRecord

MAX_TOKENS = 250_000
# For a day, its holder hears "expired" rather than "unknown".
KEPT_AFTER_EXPIRY = 86_400


async def issue_token(request: pb.IssueTokenRequest, call: Call) -> pb.IssueTokenResponse:
    namespace, secret = call.namespace.name, tokens.new_secret()
    digest = tokens.digest(secret)

    def decide(directory: Directory) -> tuple[Edit, pb.Token]:
        if len(directory.tokens_of(namespace)) >= MAX_TOKENS:
            raise ResourceExhausted(
                "TOO_MANY_TOKENS", f"there are {MAX_TOKENS:,} tokens; revoke some"
            )
        now, ttl = call.directory.now(), seconds(request.ttl)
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
        return edit.lease(key, ttl + KEPT_AFTER_EXPIRY if ttl else None), token

    return pb.IssueTokenResponse(token=await call.directory.transact(decide), secret=secret)


async def list_tokens(request: pb.ListTokensRequest, call: Call) -> pb.ListTokensResponse:
    pager = Pager(request, call.namespace.name)
    page, token = pager.take_sorted((await call.directory.latest()).tokens_of(call.namespace.name))
    return pb.ListTokensResponse(tokens=page, next_page_token=token)


async def revoke_token(request: pb.RevokeTokenRequest, call: Call) -> pb.RevokeTokenResponse:
    namespace, token_id = call.namespace.name, request.token_id

    def decide(directory: Directory) -> tuple[Edit, bool]:
        if (token := directory.tokens_of(namespace).get(token_id)) is None:
            return Edit(token_key(namespace, token_id)), False
        now = call.directory.now()
        record = RevocationRecord(revoke_time=now, expire_time=seconds(token.expire_time))
        return revoke(namespace, token_id, record, now), True

    return pb.RevokeTokenResponse(revoked=await call.directory.transact(decide))


async def get_caller(request: pb.GetCallerRequest, call: Call) -> pb.GetCallerResponse:
    caller = call.caller
    token = pb.Token(
        token_id=caller.token_id,
        role=caller.role,
        namespace=call.namespace.name,
        pool=caller.pool,
        subject_id=caller.subject_id,
        expire_time=timestamp(caller.expire_time) if caller.expire_time else None,
    )
    await call.directory.latest()
    now = timestamp(call.directory.now())
    return pb.GetCallerResponse(token=token, server_time=now, server_version=rewarm.__version__)
