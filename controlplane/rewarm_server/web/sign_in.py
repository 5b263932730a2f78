"""Signs a browser in by a link, which has a viewer's token. The token is traded for a cookie.

Browsers send a cookie to every port of its host, and a sandbox can publish a port on loopback. So
the cookie is confined to a path that only the token's holder can compute.
"""

import hashlib
from urllib.parse import quote, unquote

from multidict import MultiMapping

from rewarm import v1 as pb
from rewarm.errors import PermissionDenied
from rewarm_server.access.caller import Caller
from rewarm_server.web import auth

PREFIX = "/view/"
_COOKIE = "rewarm-page"


def check_link(caller: Caller, host_header: str) -> None:
    """Refuse a link that risks too much, since URLs stay in a browser's history and in logs."""
    if caller.role != pb.ROLE_VIEWER:
        message = f"a link must have a viewer's token, and not one of the role {caller.role_name}"
        raise PermissionDenied("ROLE_NOT_ALLOWED", message)
    if not auth.is_loopback_host(host_header):
        message = "a link with a token works only on loopback; elsewhere, give it as the password"
        raise PermissionDenied("LOOPBACK_ONLY", message)


def path_for(token: str) -> str:
    """Return the path under which the token's cookie is sent."""
    return f"{PREFIX}{hashlib.sha256(f'{_COOKIE} {quote(token)}'.encode()).hexdigest()[:32]}/"


def build_cookie(token: str) -> str:
    return f"{_COOKIE}={quote(token)}; Path={path_for(token)}; HttpOnly; SameSite=Lax"


def read_token(headers: MultiMapping[str], path: str) -> str:
    """Return the token in this path's cookie, or "". Other ports can plant other cookies."""
    tokens = map(unquote, filter(str.isascii, auth.read_cookies(headers, _COOKIE)))
    return next((token for token in tokens if path.startswith(path_for(token))), "")
