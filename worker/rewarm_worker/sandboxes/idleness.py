"""Decides for how long a sandbox has been idle. No I/O."""

from typing import NamedTuple

# A sandbox is computing if it keeps using more than this share of a CPU, or of its own limit.
# gVisor's kernel alone uses about 3% of a CPU while its sandbox sleeps.
_BUSY_SHARE, _BUSY_SHARE_OF_LIMIT = 0.08, 0.75
# A short burst of CPU is ignored, up to what that share allows in this many seconds.
_BURST_SECONDS = 2


class Activity(NamedTuple):
    busy_at: float
    """When the sandbox was last seen in use."""
    sampled_at: float
    cpu_seconds: float | None = None
    excess: float = float("inf")
    """The recent CPU seconds above the busy share. It starts full, so any early burst counts."""

    def touch(self, now: float) -> "Activity":
        return self._replace(busy_at=now)

    def sample(self, now: float, cpu_seconds: float | None, cpu_millis: int) -> "Activity":
        """Add a reading of the CPU time used. A sandbox without two readings counts as busy."""
        if cpu_seconds is None or self.cpu_seconds is None:
            return Activity(now, now, cpu_seconds, self.excess)
        share = min(_BUSY_SHARE, _BUSY_SHARE_OF_LIMIT * cpu_millis / 1000)
        burst = share * _BURST_SECONDS
        above_share = cpu_seconds - self.cpu_seconds - share * (now - self.sampled_at)
        excess = max(0, min(self.excess, burst) + above_share)
        return Activity(now if excess > burst else self.busy_at, now, cpu_seconds, excess)

    def is_idle(self, idle_timeout: float) -> bool:
        return self.sampled_at - self.busy_at >= idle_timeout
