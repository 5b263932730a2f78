"""Sends a worker SIGKILL at an exact step, which no watcher outside could hit on a busy machine.

Python imports this at its start if this folder is on PYTHONPATH. TRIPWIRE has a pattern a line,
which must match Python's audit events in that order, such as `os.rename ('from', 'to', -1, -1)`.
An event comes before its action, so the last one never takes place.
"""

import os
import re
import signal
import sys

# Popped, or it would be in the event of every process that is started, and match itself.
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
