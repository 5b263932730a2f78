"""rewarm token"""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from rewarm._app.flags import Seconds
from rewarm._setup_errors import SetupError
from rewarm._values.text import format_enum, parse_enum
from rewarm.cli import inputs, output
from rewarm.cli.common import Common, noun
from rewarm.cli.lazy import files, pb
from rewarm.cli.listing import PAGE_SIZE, ListFlags, Listing

app = noun("token")


@app.command
def issue(
    role: Literal["admin", "viewer", "scheduler", "worker", "agent"],
    /,
    *,
    pool: str = "",
    subject_id: str = "",
    description: str = "",
    ttl: Seconds | None = None,
    out: Path | None = None,
    common: Common = Common(),
) -> None:
    """Issue a token, and print its secret. The secret cannot be shown again.

    $ rewarm token issue viewer --ttl 30d
    $ rewarm token issue worker --pool gpu --out worker.token

    Args:
        role: The token's role.
        pool: The pool that a worker or agent token is confined to.
        subject_id: The one worker or machine id that the token is confined to.
        description: A note on what the token is for.
        ttl: How long the token is valid, such as 30d. Default: for ever.
        out: Write the secret to this file, with mode 0600, instead of printing it.
    """
    client = common.connect()
    response = client.issue_token(
        role=parse_enum(pb.Role, role),
        pool=pool,
        subject_id=subject_id,
        description=description,
        ttl=inputs.duration(ttl),
    )
    if out:
        try:
            files.write_text(out, response.secret + "\n", files.SECRET_MODE)
        except SetupError:
            client.revoke_token(token_id=response.token.token_id)
            raise
        response.secret = ""
    if common.json:
        output.print_json(response)
        return
    output.warn(f"Issued {role} token {response.token.token_id}.")
    if not out:
        output.echo(response.secret)


@app.command(name="list")
def list_tokens(*, flags: ListFlags = ListFlags()) -> None:
    """List issued tokens, without their secrets.

    $ rewarm token list
    """
    headers = ("TOKEN", "ROLE", "POOL", "SUBJECT", "EXPIRES", "DESCRIPTION")
    listing = Listing("tokens", headers, _row, lambda token: token.token_id)
    listing.show(flags, lambda client: client.iter_tokens(page_size=PAGE_SIZE))


@app.command
def revoke(token_id: str, /, *, common: Common = Common()) -> None:
    """Revoke a token, and end its open streams.

    $ rewarm token revoke 5d41402abc4b2a76

    Args:
        token_id: The token's id, as `rewarm token list` shows it. This is not its secret.
    """
    response = common.connect().revoke_token(token_id=token_id)
    line = f"Revoked token {token_id}." if response.revoked else f"No token {token_id}."
    output.result(response, line, json=common.json)


def _row(token: pb.Token) -> tuple[str, ...]:
    role, expiry = format_enum(pb.Role, token.role), output.format_time(token.expire_time)
    return token.token_id, role, token.pool, token.subject_id, expiry, token.description
