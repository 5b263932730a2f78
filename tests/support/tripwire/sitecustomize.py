"""Sends a worker SIGKILL at an exact step, which another process could not time reliably.

Python imports this at startup if its folder is on PYTHONPATH. TRIPWIRE has one pattern on each
line, to match Python's audit events in order, such as `os.rename ('from', 'to', -1, -1)`.
An event precedes its action, so the last action never happens.
"""

import os
import re
import signal
import sys

# Remove the variable, or the patterns would match themselves in every subprocess's audit event.
_patterns = os.environ.pop("TRIPWIRE", "").splitlines()


def _watch(event, arguments):
    if (
        _patterns
        and _patterns[0].startswith(event)
        and re.match(_patterns[0], f"{event} {arguments}")
    ):
        del _patterns[0]
        if not _patterns:
            os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(_watch)
