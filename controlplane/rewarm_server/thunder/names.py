"""Names at Thunder. They need no store, so they tell what is ours even after Redis is lost.

Each starts with something for people, and ends in digests, which keep tenants and owners apart.
"""

import hashlib
import json
import re
from typing import NamedTuple

from rewarm import v1 as pb


def digest(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]


def zone(deployment: str, namespace: str, label: str) -> str:
    """`label` is a pool's thunder_zone, or else its name."""
    return f"{deployment[:18]}-{label[:18]}-{digest(deployment, namespace)}{digest(label)}"


def is_our_zone(deployment: str, namespace: str, name: str) -> bool:
    return bool(re.fullmatch(f".*-{digest(deployment, namespace)}[0-9a-f]{{12}}", name))


def member(enrollment: pb.Enrollment) -> str:
    """The name that an owner enrolls under. Thunder's lists hold no token ids."""
    owner = enrollment.sandbox_id or enrollment.machine_id
    digests = digest(enrollment.worker_id), digest(owner), digest(enrollment.enrollment_token_id)
    return f"{owner[:22]}-rw{''.join(digests)}"


class Origin(NamedTuple):
    """Digests of the ids that a member's name was made of."""

    worker: str
    owner: str


def origin(name: str) -> Origin | None:
    found = re.fullmatch(r".*-rw([0-9a-f]{12})([0-9a-f]{12})[0-9a-f]{12}", name)
    return Origin(found[1], found[2]) if found else None
