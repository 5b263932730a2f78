"""Describes a sandbox in the JSON of E2B's API."""

import math

from rewarm import v1 as pb
from rewarm._values.times import timestamp
from rewarm_server.gateway.e2b import identity
from rewarm_server.gateway.e2b.access import ApiCall, derive_secrets
from rewarm_server.gateway.e2b.identity import Options

Json = dict[str, object]

# The SDK turns features on by this version. Of those, only files' metadata is refused.
_ENVD_VERSION = "0.6.4"


def state(sandbox: pb.Sandbox) -> str:
    return "paused" if identity.is_paused(sandbox) else "running"


def describe(call: ApiCall, sandbox: pb.Sandbox) -> Json:
    options, resources = Options.of(sandbox), sandbox.resources
    return {
        "sandboxID": derive_secrets(call.gateway, call.namespace.name, sandbox).sandbox_id,
        "templateID": options.template,
        "alias": options.template,
        "clientID": "rewarm",
        "envdVersion": _ENVD_VERSION,
        "state": state(sandbox),
        "startedAt": timestamp(identity.start_time(sandbox.sandbox_id)).ToJsonString(),
        "endAt": sandbox.timeout_time.ToJsonString(),
        "cpuCount": math.ceil(resources.cpu_millis / 1000),
        "memoryMB": resources.memory_bytes >> 20,
        # A sandbox has no disk: its files count as memory.
        "diskSizeMB": 0,
        "metadata": identity.user_metadata(sandbox.metadata),
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }


def describe_fully(call: ApiCall, sandbox: pb.Sandbox) -> Json:
    """Add the settings, and the tokens that reach the sandbox."""
    options, egress = Options.of(sandbox), sandbox.egress
    secrets = derive_secrets(call.gateway, call.namespace.name, sandbox)
    return describe(call, sandbox) | {
        "domain": call.gateway.origin.url("").partition(".")[2],
        "envdAccessToken": secrets.envd_token,
        "trafficAccessToken": None if options.public else secrets.traffic_token,
        "lifecycle": {
            "autoResume": options.auto_resume,
            "onTimeout": "pause" if options.auto_pause else "kill",
        },
        "network": {
            "allowPublicTraffic": options.public,
            "allowOut": list(egress.allow),
            "denyOut": list(egress.deny),
        },
    }
