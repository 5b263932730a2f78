"""Decides whether a request may reach a sandbox, from its target and its headers. No I/O."""

from typing import NamedTuple

from multidict import MultiMapping

from rewarm._values.urls import TOKEN_HEADER, TOKEN_PARAMETER, Origin
from rewarm.errors import NotFound, PermissionDenied, Unauthenticated
from rewarm_server.access.grants import Grant, Signer
from rewarm_server.web.auth import read_cookies

# A browser lets no other host set a cookie with the prefix __Host-, which needs TLS.
COOKIE_NAMES = {"https": "__Host-rewarm-access-token", "http": "rewarm-access-token"}
# SameSite=None with Partitioned lets another site show the sandbox in a frame.
_COOKIE_FLAGS = {"https": "Secure; SameSite=None; Partitioned", "http": "SameSite=Lax"}


class Admission(NamedTuple):
    grant: Grant
    cookie: str = ""
    """If set, the browser gets this cookie, and is sent to the same URL without its token."""


def admit(
    method: str, target: str, headers: MultiMapping[str], origin: Origin, signer: Signer
) -> Admission:
    """Return what the request's token grants. Raise unless it is for the request's host."""
    if not (label := origin.label_of(headers.get("Host", ""))):
        message = (
            "this host name belongs to no sandbox; get a URL with `rewarm sandbox url ID PORT`"
        )
        raise NotFound("UNKNOWN_HOST", message)
    in_query = split_target(target)[1]
    in_cookies = list(read_cookies(headers, COOKIE_NAMES[origin.scheme]))
    # A token in the header or the query overrides cookies. Otherwise try every cookie, since a
    # page of another sandbox may have planted one with the same name.
    given = headers.get(TOKEN_HEADER, "").strip() or in_query
    grants = map(signer.verify, [given] if given else in_cookies)
    if not (grant := next((each for each in grants if each and each.label == label), None)):
        raise _refusal(has_token=bool(given or in_cookies))
    if "Service-Worker" in headers:
        message = "a sandbox cannot have a service worker, which could read its access token"
        raise PermissionDenied("SERVICE_WORKER_REFUSED", message)
    if not given and not _may_use_cookie(method, headers, origin, label):
        message = "a page of another origin sent this request, so it needs the access token itself"
        raise PermissionDenied("CROSS_ORIGIN_REQUEST", message)
    if in_query and _is_navigation(headers):
        name, flags = COOKIE_NAMES[origin.scheme], _COOKIE_FLAGS[origin.scheme]
        return Admission(grant, f"{name}={given}; Path=/; HttpOnly; {flags}")
    return Admission(grant)


def split_target(target: str) -> tuple[str, str]:
    """Return a request's path and query without the access token, and that token or ""."""
    path, _, query = target.partition("?")
    prefix, fields = f"{TOKEN_PARAMETER}=", query.split("&")
    if not (tokens := [field.removeprefix(prefix) for field in fields if field.startswith(prefix)]):
        return target, ""
    rest = "&".join(field for field in fields if not field.startswith(prefix))
    return f"{path}?{rest}" if rest else path, tokens[-1]


def _refusal(*, has_token: bool) -> Unauthenticated:
    if has_token:
        return Unauthenticated("TOKEN_WRONG", "the access token is not for this URL")
    message = (
        f"this URL needs its access token, in the header {TOKEN_HEADER} "
        f"or in the query parameter {TOKEN_PARAMETER}"
    )
    return Unauthenticated("TOKEN_MISSING", message)


def _is_navigation(headers: MultiMapping[str]) -> bool:
    """Return whether a browser will show the response as a page, whose scripts see its URL."""
    # Browsers send Sec-Fetch-Mode only over TLS and to localhost.
    if mode := headers.get("Sec-Fetch-Mode"):
        return mode == "navigate"
    return "text/html" in headers.get("Accept", "")


def _may_use_cookie(method: str, headers: MultiMapping[str], origin: Origin, label: str) -> bool:
    """Return whether the cookie counts: on a request from its own origin, or a followed link.

    SameSite cannot enforce that, since all sandboxes under one domain are one site.
    """
    if site := headers.get("Sec-Fetch-Site"):
        return site in ("same-origin", "none") or (method == "GET" and _is_navigation(headers))
    sender = headers.get("Origin")
    return sender is None or origin.label_of(sender.partition("://")[2]) == label
