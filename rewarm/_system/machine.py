"""This host's name and boot id."""

import re
import socket
from pathlib import Path

from rewarm._system.files import read_text


def host_id() -> str:
    """Return this host's name as a valid id."""
    return re.sub(r"[^A-Za-z0-9._-]", "-", socket.gethostname()).lstrip("._-") or "localhost"


def boot_id() -> str:
    return read_text(Path("/proc/sys/kernel/random/boot_id"), "Linux's boot id").strip()
