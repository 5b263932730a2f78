"""Whether this host can reach the control plane, authenticate, and agree on the time."""

import time
from collections.abc import Iterator

import rewarm
from rewarm import errors
from rewarm import v1 as pb
from rewarm._values import times, units
from rewarm._values.text import format_enum
from rewarm.cli import output
from rewarm.cli.checks import Finding
from rewarm.cli.common import Common

_TIMEOUT = 5
_EXPIRY_WARNING_SECONDS = 7 * 86_400
# `pool reconcile --list-time` and `events --since` use this clock; the server uses its store's.
_SKEW_WARNING, _SKEW_FAILURE = 2, 60
_NEW_TOKEN = (
    "give --token-file or REWARM_TOKEN: the server's admin.token, or one that an admin has made "
    "with `rewarm token issue`"
)


def run(common: Common) -> Iterator[Finding]:
    try:
        common.token()
    except errors.SetupError as error:
        yield Finding("token", "failed", str(error), _NEW_TOKEN)
        yield from _skipped("token", "server", "clock")
        return
    try:
        client = common.connect()
        get_caller = client.with_options(timeout=_TIMEOUT).get_caller
        # Only the second call is timed, since the first includes the handshake.
        get_caller()
        sent, response, received = time.time(), get_caller(), time.time()
    except (errors.Unauthenticated, errors.PermissionDenied) as error:
        yield Finding("server", "ok", f"{common.server} answers")
        remedy = "leave out --namespace, or " * isinstance(error, errors.PermissionDenied)
        yield Finding("token", "failed", str(error), remedy + _NEW_TOKEN)
        yield from _skipped("token", "clock")
    except (errors.RewarmError, errors.SetupError) as error:
        yield Finding("server", "failed", str(error), _suggest_remedy(error, common))
        yield from _skipped("server", "token", "clock")
    else:
        now = times.seconds(response.server_time)
        yield _check_version(common.server, response.server_version)
        yield check_token(response.token, now)
        yield check_clock(sent, received, now)


def _skipped(cause: str, *checks: str) -> Iterator[Finding]:
    return (Finding(check, "skipped", f"fix the {cause} first") for check in checks)


def _suggest_remedy(error: Exception, common: Common) -> str:
    if isinstance(error, errors.SetupError | errors.InvalidArgument):
        return "correct that flag, or its REWARM_ variable"
    if getattr(error, "reason", "") == "STORE_UNAVAILABLE":
        return "the server is up, but its Redis is not: see the server's log"
    if "refused" in str(error).lower():
        return "start it (`rewarm up`, or rewarm-server), or name the right one with --server"
    if common.options().get("tls"):
        return (
            "check --server and the firewall, that the server has TLS, that --ca-cert signed its "
            "certificate for that name, and whether it requires --client-cert"
        )
    return "check --server and the firewall; if the server has TLS, pass --tls or --ca-cert"


def _check_version(address: str, version: str) -> Finding:
    detail = f"{address} answers, with version {version}"
    if version == rewarm.__version__:
        return Finding("server", "ok", detail)
    remedy = "upgrade the servers first, and then the other hosts"
    return Finding("server", "warning", f"{detail}; this is {rewarm.__version__}", remedy)


def check_token(token: pb.Token, now: float) -> Finding:
    if token.token_id == "anonymous":
        return Finding("token", "ok", "none is needed: the server runs with --no-auth")
    scope = {"namespace": token.namespace, "pool": token.pool, "id": token.subject_id}
    words = [f"role {format_enum(pb.Role, token.role)}"]
    words += [f"{name} {value}" for name, value in scope.items() if value]
    if token.HasField("expire_time"):
        words.append(f"expires {output.format_time(token.expire_time)}")
        if times.seconds(token.expire_time) - now < _EXPIRY_WARNING_SECONDS:
            remedy = "replace it before then: an admin makes one with `rewarm token issue`"
            return Finding("token", "warning", ", ".join(words), remedy)
    return Finding("token", "ok", ", ".join(words))


def check_clock(sent: float, received: float, server_time: float) -> Finding:
    """Check the skew. The server read its clock between the two times, so latency is not skew."""
    skew = max(sent - server_time, server_time - received)
    if skew < _SKEW_WARNING:
        return Finding("clock", "ok", f"within {_SKEW_WARNING}s of the control plane's")
    direction = "ahead of" if sent > server_time else "behind"
    detail = f"{units.format_seconds(round(skew))} {direction} the control plane's"
    remedy = "turn on NTP (`timedatectl set-ntp true`) here, and on the server's and Redis's hosts"
    return Finding("clock", "warning" if skew < _SKEW_FAILURE else "failed", detail, remedy)
