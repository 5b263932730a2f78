"""Names of zones and members at Thunder. They identify what is ours even if the store is lost.

Each has a readable prefix, and ends in digests that keep tenants and owners apart.
"""

import hashlib
import json
import re
from typing import NamedTuple

from rewarm import v1 as pb


def digest(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]


def zone(deployment: str, namespace: str, label: str) -> str:
    """Return a zone's name. `label` is the pool's thunder_zone, or else the pool's name."""
    return f"{deployment[:18]}-{label[:18]}-{digest(deployment, namespace)}{digest(label)}"


def is_our_zone(deployment: str, namespace: str, name: str) -> bool:
    return bool(re.fullmatch(f".*-{digest(deployment, namespace)}[0-9a-f]{{12}}", name))


def member(enrollment: pb.Enrollment) -> str:
    """Return the name that an owner enrolls under, since Thunder's lists have no token ids."""
    owner = enrollment.sandbox_id or enrollment.machine_id
    digests = digest(enrollment.worker_id), digest(owner), digest(enrollment.enrollment_token_id)
    return f"{owner[:22]}-rw{''.join(digests)}"


class Origin(NamedTuple):
    """The digests of the worker id and the owner id in a member's name."""

    worker: str
    owner: str


def parse_origin(*names: str) -> Origin | None:
    """Parse the first of these names that `member` generated, or return None."""
    matches = (re.fullmatch(r".*-rw([0-9a-f]{12})([0-9a-f]{12})[0-9a-f]{12}", n) for n in names)
    return next((Origin(*match.groups()) for match in matches if match), None)
