"""rewarm token"""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App

from rewarm import files
from rewarm import v1 as pb
from rewarm.cli import inputs, output
from rewarm.cli.common import Common
from rewarm.errors import SetupError
from rewarm.flags import EXPLICIT
from rewarm.text import enum_word

app = App("token", help="Issue, list and revoke access tokens.")


@app.command
def issue(
    role: Literal["admin", "viewer", "scheduler", "worker", "agent"],
    *,
    pool: Annotated[str, EXPLICIT] = "",
    subject_id: str = "",
    description: str = "",
    ttl: str | None = None,
    out: Path | None = None,
    common: Common = Common(),
) -> None:
    """Make a token, and print its secret. It cannot be had again.

    Args:
        role: What it may do.
        pool: The pool that a worker or agent token is confined to.
        subject_id: The one worker or machine id that it is confined to.
        description: What it is for.
        ttl: How long it works, such as 30d. Default: for ever.
        out: Write the secret to this file, with mode 0600, instead.
    """
    with common.connect() as client:
        response = client.issue_token(
            role=pb.Role.Value(f"ROLE_{role.upper()}"),
            pool=pool,
            subject_id=subject_id,
            description=description,
            ttl=inputs.duration(ttl),
        )
        if out:
            try:
                files.write_text(out, response.secret + "\n", files.SECRET)
            except SetupError:
                client.revoke_token(token_id=response.token.token_id)
                raise
            response.secret = ""
    if common.json:
        output.as_json(response)
        return
    output.warn(f"Issued {role} token {response.token.token_id}.")
    if not out:
        output.say(response.secret)


@app.command(name="list")
def list_tokens(*, common: Common = Common()) -> None:
    """List issued tokens, without their secrets."""
    with common.connect() as client:
        found = list(client.iter_tokens(page_size=1000))
    if common.json:
        output.as_json(pb.ListTokensResponse(tokens=found))
        return
    rows = (
        (
            each.token_id,
            enum_word(pb.Role.Name(each.role), "ROLE_"),
            each.pool,
            each.subject_id,
            output.time(each.expire_time),
            each.description,
        )
        for each in found
    )
    output.table(("TOKEN", "ROLE", "POOL", "SUBJECT", "EXPIRES", "DESCRIPTION"), rows, "No tokens.")


@app.command
def revoke(token_id: str, /, *, common: Common = Common()) -> None:
    """End a token, and its open streams."""
    with common.connect() as client:
        response = client.revoke_token(token_id=token_id)
    line = f"Revoked token {token_id}." if response.revoked else f"No token {token_id}."
    output.result(response, line, json=common.json)
