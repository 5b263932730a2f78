"""What holds for every sandbox, wherever it is looked at."""

from rewarm import v1 as pb

DEFAULT_CPU_MILLIS, DEFAULT_MEMORY_BYTES = 500, 512 * 2**20
DEFAULT_SHM_BYTES = 64 * 2**20
DEFAULT_MAX_PROCESSES = 2048
DEFAULT_GRACE_SECONDS = 10.0
# An ended sandbox, with its logs and exit code, is kept this long.
KEPT_SECONDS = 86_400


def has_ended(sandbox: pb.Sandbox) -> bool:
    return sandbox.state >= pb.SANDBOX_STATE_EXITED
