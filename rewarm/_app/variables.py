"""The REWARM_* environment variables: their values, and names that no program reads."""

import os
import re
from collections.abc import Collection, Iterator, Mapping

from rewarm._values.text import unquote

_PREFIX = "REWARM_"
# These are all programs' settings. The programs may share an environment, but cannot import each
# other, so the list is written out, and a test keeps it complete.
_SETTINGS = """
    ACCEL ADMIN_TOKEN_FILE ADVERTISE ALLOCATABLE_CPU ALLOCATABLE_MEMORY ALLOW_EGRESS
    ALLOW_LOSSY_CHECKPOINTS ALLOW_PATH ALLOW_PLAINTEXT ATTRIBUTE CA_CERT CLIENT_CERT CLIENT_KEY
    CONFIG CPU_MASK CPU_MODEL DATA_DIR DEMO DEPLOYMENT DNS E2B ENGINE FAULT_RATE GATEWAY_DOMAIN
    GATEWAY_LISTEN GATEWAY_TLS_CERT GATEWAY_TLS_KEY HEALTH_CHECK HEALTH_INTERVAL HEALTH_LISTEN
    HEALTH_TIMEOUT HOST_DIR HTTPS_LISTEN HTTP_LISTEN IMAGE_CACHE_SIZE INIT_SCRIPT INIT_TIMEOUT
    KERNEL LABEL LATENCY LEASE_TTL LISTEN LOG_LEVEL MACHINE_ID MACHINE_TYPE MAX_SANDBOXES NAMESPACE
    NO_AUTH NVIDIA_ROOT ON_TERMINATE PLATFORM POOL PURGE_AFTER QEMU REDIS_DISPOSABLE
    REDIS_PASSWORD_FILE REDIS_SENTINEL_PASSWORD_FILE REDIS_SENTINEL_USERNAME REDIS_URL
    REDIS_WAIT_REPLICAS RESTORABLE_RUNSC ROOTFS RUNSC SANDBOX_CLASS SANDBOX_SUBNET SEED SERVER
    SNAPSHOT_CACHE_SIZE SNAPSHOT_STORE STATIC_TOKENS SWITCH THUNDER_ADDRESS THUNDER_GPU_ALIAS
    THUNDER_INSTALLER THUNDER_INSTALL_TIMEOUT THUNDER_INTERVAL THUNDER_KEEP_NODE THUNDER_LIBRARY
    THUNDER_LIBRARY_SHA256 THUNDER_PORT_RANGE THUNDER_REAP_INTERVAL THUNDER_TOKEN_TTL
    THUNDER_USAGE_RETENTION TLS TLS_CERT TLS_CLIENT_CA TLS_KEY TOKEN TOKEN_FILE VMM WORKER_ID
"""
KNOWN = frozenset(_PREFIX + name for name in _SETTINGS.split())
# Kubernetes sets these for each Service in the namespace, such as one named rewarm-server.
_SERVICE_LINK = re.compile(r"_SERVICE_(HOST|PORT(_\w+)?)$|_PORT_[0-9]+_(TCP|UDP|SCTP)(_[A-Z]+)?$")


def variable_name(flag: str) -> str:
    return _PREFIX + flag.removeprefix("--").replace("-", "_").upper()


def read_variable(name: str) -> str:
    """Return a variable's value, or "". Docker leaves an env file's quotes and spaces in it."""
    return unquote(os.environ.get(name, "").strip()).strip()


def find_unknown(environment: Mapping[str, str]) -> Iterator[str]:
    """Yield the REWARM_* names that are meant for no program of Rewarm, nor set by Kubernetes."""
    for name, value in sorted(environment.items()):
        if name.upper().startswith(_PREFIX) and value.strip() and name not in KNOWN:
            is_service_url = name.endswith("_PORT") and re.match("(tcp|udp|sctp)://", value)
            if not (is_service_url or _SERVICE_LINK.search(name)):
                yield name


def suggest_name(name: str, own: Collection[str]) -> str | None:
    """Return the variable in `own` that `name` misspells, or those with the same first word."""
    import difflib

    names = {known.removeprefix(_PREFIX): known for known in (*KNOWN, *own)}
    close = difflib.get_close_matches(name.upper().removeprefix(_PREFIX), names, n=1, cutoff=0.7)
    if close:
        return names[close[0]] if names[close[0]] in own else None
    subject, has_more, _ = name.upper().removeprefix(_PREFIX).partition("_")
    related = sorted(each for each in own if f"{each}_".startswith(f"{_PREFIX}{subject}_"))
    return " or ".join(related) if has_more and related else None
