"""The simulated service's state and rules. Entities are the JSON objects that the API shows."""

import base64
import itertools
import json
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from rewarm.simulate.thunder import switches

Json = dict[str, Any]

SCOPES = (
    *("client_enrollment_tokens:create", "server_enrollment_tokens:create"),
    *("clients:read", "clients:revoke", "hosts:read", "hosts:revoke"),
    *("zones:read", "zones:create", "zones:delete"),
)
GPU_TYPES = ("h100", "a100xl", "l40", "l40s", "t4")
_ORG = "o-simulated"
_DEFAULT_EXPIRY = 1800


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Token:
    secret: str
    entitlement: Json
    expires: float
    member_id: str = ""
    deleted: bool = False
    dead: bool = False


class Thunder:
    def __init__(self, api_token: str, positions: Mapping[str, str]) -> None:
        self.api_token = api_token
        self.scopes = set(SCOPES)
        self.switch = {name: each[0] for name, each in switches.POSITIONS.items()}
        self.switch |= switches.checked(positions)
        self.clock_offset = 0.0
        self.zones: dict[str, Json] = {}
        self.tokens: dict[str, Token] = {}
        self.members: dict[str, dict[str, Json]] = {"client": {}, "host": {}}
        self.credentials: dict[str, str] = {}
        """For each secret that a node holds, its host's id."""
        self._unlisted: set[str] = set()
        self._numbers = itertools.count(1)

    def now(self) -> float:
        return time.time() + self.clock_offset

    def authorise(self, bearer: str, scope: str | None) -> None:
        if not bearer or bearer != self.api_token:
            raise Refusal(401, "invalid API token")
        if scope and scope not in self.scopes:
            raise Refusal(403, "scope missing")

    def list_zones(self) -> Json:
        listed = [
            zone
            | {
                "nodeCount": len(self.live("host", key)),
                "clientCount": len(self.live("client", key)),
            }
            for key, zone in self.zones.items()
            if key not in self._unlisted
        ]
        self._unlisted.clear()
        return {"zones": listed}

    def create_zone(self, route: str, name: str) -> Json:
        if self.switch["zone-route"] not in ("both", route):
            raise Refusal(404, "no such route")
        for zone in self.zones.values():
            if zone["displayName"] == name and self.switch["known-zone-name"] != "second":
                if self.switch["known-zone-name"] == "409":
                    raise Refusal(409, "the name is taken")
                return zone
        zone_id = self._new_id("z")
        if self.switch["new-zone"] == "missing-once":
            self._unlisted.add(zone_id)
        self.zones[zone_id] = {
            "zoneId": zone_id,
            "orgId": _ORG,
            "displayName": name,
            "createdAt": self._stamp(),
        }
        return self.zones[zone_id]

    def delete_zone(self, zone_id: str) -> Json:
        if zone_id not in self.zones:
            raise Refusal(404, "no such zone")
        for kind in self.members:
            for member_id in self.live(kind, zone_id):
                if self.switch["zone-with-members-delete"] == "409":
                    raise Refusal(409, "the zone has members")
                self.revoke(kind, member_id)
        del self.zones[zone_id]
        return {"zoneId": zone_id}

    def mint(self, body: Json) -> Json:
        lifetime = body.get("expiresInSeconds")
        if not isinstance(body.get("zoneId"), str) or body.get("role") not in ("client", "server"):
            raise Refusal(400, "zoneId and role are required")
        if lifetime is not None and not (isinstance(lifetime, int) and lifetime > 0):
            raise Refusal(400, "expiresInSeconds must be positive")
        entitlement = {"orgId": _ORG, "zoneId": body["zoneId"], "role": body["role"]}
        if body["role"] == "client":
            entitlement |= self._gpus(body.get("gpuType"), body.get("gpuCount"))
        if body["zoneId"] not in self.zones:
            raise Refusal(int(self.switch["mint-in-deleted-zone"]), "no such zone")
        lifetime = lifetime or (_DEFAULT_EXPIRY if self.switch["no-expiry"] == "default" else None)
        secret = (
            "tr_"
            + secrets.token_hex(32)
            + ("'\"$(id);`\\" if self.switch["values"] == "awkward" else "")
        )
        token_id = self._new_id("e")
        self.tokens[token_id] = Token(secret, entitlement, self.now() + (lifetime or float("inf")))
        expiry = {"expiresAt": self._stamp(lifetime)} if lifetime else {}
        return {"enrollmentTokenId": token_id, "enrollmentToken": secret} | entitlement | expiry

    def redeem_client(self, secret: str, hostname: str) -> Json:
        token = self._spend(secret, "client")
        gpus = {key: token.entitlement[key] for key in ("gpuType", "gpuCount")}
        token.member_id = self.add_member("client", token.entitlement["zoneId"], hostname, gpus)
        claims: Json = {"orgId": _ORG, "clientId": token.member_id} | gpus
        claims["gpuCount"] += self.switch["jwt"] == "wrong-gpus"
        if self.switch["jwt"] == "missing-field":
            del claims["clientId"]
        payload = base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=")
        jwt = "malformed" if self.switch["jwt"] == "malformed" else f"e30.{payload}.unsigned"
        return {"authToken": secrets.token_hex(16), "jwt": jwt}

    def redeem_node(self, secret: str, name: str, address: str) -> str:
        """How a real node redeems its token is not published. This call is the simulator's own."""
        token, credential = self._spend(secret, "server"), secrets.token_hex(16)
        token.member_id = self._new_id("h")
        if self.switch["installer"] != "no-host":
            facts = {
                "hostname": name,
                "address": address,
                "gpuType": "L40S",
                "gpuCount": 4,
                "status": "active",
            }
            token.member_id = self.add_member("host", token.entitlement["zoneId"], name, facts)
        self.credentials[credential] = token.member_id
        return credential

    def delete_token(self, token_id: str) -> Json:
        if (token := self.tokens.get(token_id)) is None:
            raise Refusal(404, "no such token")
        kind = kind_of(token)
        answer = {
            "enrollmentTokenId": token_id,
            "role": token.entitlement["role"],
            "nodeDeleted": False,
        }
        if token.deleted:
            return self._repeated(answer)
        if not token.member_id:
            position = self.switch["unused-token-delete"]
            token.dead = token.deleted = position != "404-redeemable"
            if position != "ok-dead" or token.expires <= self.now():
                raise Refusal(404, "nothing has enrolled with this token")
            return answer
        token.deleted = True
        cascades = kind == "host" or self.switch["used-token-delete"] == "revokes"
        if cascades and token.member_id in self.live(kind):
            self.revoke(kind, token.member_id)
        return answer | {
            f"{kind}Id": token.member_id,
            "nodeDeleted": True,
            "deletedAt": self._stamp(),
        }

    def list_members(self, kind: str, zone_id: str) -> Json:
        """Revoked clients stay in the list, and revoked hosts leave it."""
        every = (each for each in self.members[kind].values() if each["zoneId"] == zone_id)
        return {f"{kind}s": [each for each in every if "revokedAt" not in each]}

    def add_member(self, kind: str, zone_id: str, name: str, facts: Json) -> str:
        member_id = self._new_id(kind[0])
        basics = {
            f"{kind}Id": member_id,
            "zoneId": zone_id,
            "displayName": name,
            "createdAt": self._stamp(),
        }
        self.members[kind][member_id] = basics | facts
        return member_id

    def revoke(self, kind: str, member_id: str) -> Json:
        if (member := self.members[kind].get(member_id)) is None:
            raise Refusal(404, f"no such {kind}")
        mark = "decommissionedAt" if kind == "client" else "revokedAt"
        if mark in member:
            return self._repeated({f"{kind}Id": member_id})
        member[mark] = self._stamp()
        return {f"{kind}Id": member_id, mark: member[mark]}

    def live(self, kind: str, zone_id: str | None = None) -> dict[str, Json]:
        return {
            key: each
            for key, each in self.members[kind].items()
            if zone_id in (None, each["zoneId"])
            and "decommissionedAt" not in each
            and "revokedAt" not in each
        }

    def is_redeemable(self, token: Token) -> bool:
        usable = not (token.member_id or token.dead) and token.expires > self.now()
        return usable and token.entitlement["zoneId"] in self.zones

    def _spend(self, secret: str, role: str) -> Token:
        token = next((each for each in self.tokens.values() if each.secret == secret), None)
        if token is None:
            raise Refusal(401, "unknown enrollment token")
        if not self.is_redeemable(token) or token.entitlement["role"] != role:
            raise Refusal(403, "the enrollment token is spent, expired, or for another role")
        return token

    def _gpus(self, gpu_type: object, count: object) -> Json:
        if not (gpu_type and isinstance(gpu_type, str) and isinstance(count, int) and count > 0):
            raise Refusal(400, "gpuType and gpuCount are required")
        if self.switch["gpu-type"] == "strict" and gpu_type not in GPU_TYPES:
            raise Refusal(400, "unknown gpuType")
        echoed = gpu_type.upper() if self.switch["gpu-type"] == "other-case" else gpu_type
        return {"gpuType": echoed, "gpuCount": count}

    def _repeated(self, answer: Json) -> Json:
        if (status := int(self.switch["repeated-delete"])) != 200:
            raise Refusal(status, "already gone")
        return answer

    def _new_id(self, prefix: str) -> str:
        return f"{prefix}-{next(self._numbers)}" + (
            " /../?#%é" if self.switch["values"] == "awkward" else ""
        )

    def _stamp(self, ahead: float = 0) -> str:
        return f"{datetime.fromtimestamp(self.now() + ahead, UTC):%Y-%m-%dT%H:%M:%S.%f}000Z"


def kind_of(token: Token) -> str:
    return "client" if token.entitlement["role"] == "client" else "host"
