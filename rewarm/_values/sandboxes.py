"""What holds for every sandbox, wherever it is looked at."""

from rewarm import v1 as pb

DEFAULT_CPU_MILLIS, DEFAULT_MEMORY_BYTES = 500, 512 * 2**20
DEFAULT_SHM_BYTES = 64 * 2**20
DEFAULT_MAX_PROCESSES = 2048
DEFAULT_GRACE_SECONDS = 10.0
# An ended sandbox, with its logs and exit code, is kept this long. A worker keeps this many.
KEPT_SECONDS, KEPT_ENDED = 86_400, 1000


def has_ended(sandbox: pb.Sandbox) -> bool:
    return sandbox.state >= pb.SANDBOX_STATE_EXITED
