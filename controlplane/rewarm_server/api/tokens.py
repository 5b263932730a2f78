"""The handlers of TokenService."""

import rewarm
from rewarm import v1 as pb
from rewarm._values.times import timestamp
from rewarm._values.tokens import digest, new_secret
from rewarm_server.access import tokens
from rewarm_server.api.paging import Pager
from rewarm_server.rpc.call import Call


async def issue_token(request: pb.IssueTokenRequest, call: Call) -> pb.IssueTokenResponse:
    mirror, namespace, secret = call.namespaces.directory, call.namespace.name, new_secret()
    token = await mirror.transact(
        lambda directory: tokens.issue(directory, namespace, request, digest(secret), mirror.now())
    )
    return pb.IssueTokenResponse(token=token, secret=secret)


async def list_tokens(request: pb.ListTokensRequest, call: Call) -> pb.ListTokensResponse:
    pager = Pager(request, call.namespace.name)
    directory = await call.namespaces.directory.latest()
    page, token = pager.take_sorted(directory.tokens_in(call.namespace.name))
    return pb.ListTokensResponse(tokens=page, next_page_token=token)


async def revoke_token(request: pb.RevokeTokenRequest, call: Call) -> pb.RevokeTokenResponse:
    mirror, namespace = call.namespaces.directory, call.namespace.name
    revoked = await mirror.transact(
        lambda directory: tokens.revoke(directory, namespace, request.token_id, mirror.now())
    )
    return pb.RevokeTokenResponse(revoked=revoked)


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
    await call.namespaces.directory.latest()
    now = timestamp(call.namespaces.directory.now())
    return pb.GetCallerResponse(token=token, server_time=now, server_version=rewarm.__version__)
