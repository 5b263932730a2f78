"""What happened in a run: each attempt at a call, and what the workers and the faults did."""

import json
import time
from dataclasses import asdict, dataclass

# Any other failure may have taken effect, or may yet: a paused replica still has the request.
_DEFINITE = {"OK", "NOT_FOUND", "ALREADY_EXISTS", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED"}


@dataclass
class Event:
    """A call is named for its method, and has its request as `facts`. Times are monotonic."""

    name: str
    start: float
    end: float
    facts: dict
    outcome: str = "OK"
    answer: dict | None = None
    replica: int | None = None
    reason: str = ""
    message: str = ""

    @property
    def is_unknown(self):
        return self.outcome not in _DEFINITE

    @property
    def is_taken(self):
        """Whether a stop is in the store. It is written before its worker is called."""
        return self.outcome == "OK" or self.reason == "WORKER_UNREACHABLE"

    def __getitem__(self, key):
        return self.facts[key]


class History(list):
    """Events, in the order in which they ended."""

    def note(self, name, /, start=None, **facts):
        now = time.monotonic()
        self.append(Event(name, start or now, now, facts))

    def named(self, *names):
        return [each for each in self if each.name in names]

    def done(self, *names):
        return [each for each in self.named(*names) if each.outcome == "OK"]

    def by(self, key, *names):
        groups = {}
        for each in self.named(*names):
            groups.setdefault(each.facts.get(key), []).append(each)
        return groups

    def save(self, path):
        path.write_text("".join(json.dumps(asdict(each)) + "\n" for each in self))
