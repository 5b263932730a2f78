"""The organisation's account at Thunder, and how this installation uses it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from rewarm._values import units
from rewarm._values.addresses import checked_web_url
from rewarm.errors import SetupError
from rewarm_server.fleet.capacity_index import gpu_model
from rewarm_server.settings import Settings
from rewarm_server.thunder.api import ThunderApi

DEFAULT_API_URL = "https://api.thundercompute.com:2096"


@dataclass(frozen=True)
class Account:
    api: ThunderApi
    deployment: str
    aliases: Mapping[str, str]
    token_ttl: int
    reap_interval: float

    def gpu_type(self, ours: str) -> str:
        return self.aliases.get(gpu_model(ours), gpu_model(ours))


def from_environment(settings: Settings) -> Account | None:
    pairs = units.parse_pairs("--thunder-gpu-alias", map(str.lower, settings.thunder_gpu_alias))
    if not all(pairs.values()):
        raise SetupError("--thunder-gpu-alias takes OURS=THEIRS, and both must be given")
    if not (token := os.environ.get("THUNDER_API_TOKEN", "").strip()):
        return None
    if not re.fullmatch(r"[!-~]+", token):
        raise SetupError("THUNDER_API_TOKEN must be one word of ASCII characters")
    if settings.deployment is None:
        raise SetupError(
            "THUNDER_API_TOKEN needs --deployment: a name that no other installation on the "
            "account has, or each would revoke the other's clients; one that has run without "
            "a name keeps its zones with --deployment rewarm"
        )
    url = os.environ.get("THUNDER_API_URL", "").strip().rstrip("/") or DEFAULT_API_URL
    api = ThunderApi(checked_web_url("THUNDER_API_URL", url), token)
    timing = round(settings.thunder_token_ttl), settings.thunder_reap_interval
    return Account(api, settings.deployment, pairs, *timing)
