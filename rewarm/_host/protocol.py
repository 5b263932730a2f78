"""Constants of the protocol between the control plane and rewarm-worker."""

# The name in every worker's certificate. Only that worker's own is trusted, so it need not differ.
TLS_NAME = "rewarm-worker"
# A launch can carry a megabyte of env, and its mounts.
MAX_MESSAGE_BYTES = 8 * 2**20

# The reasons for a failed launch after which another worker may do better.
HOST_REFUSALS = frozenset(
    {
        *(
            "DISK_FULL",
            "HOST_FULL",
            "HOST_TOO_SMALL",
            "HOST_UNFIT",
            "PATH_NOT_ALLOWED",
            "PATH_NOT_FOUND",
        ),
        *("LIMIT_NOT_ENFORCEABLE", "NETWORK_UNAVAILABLE", "SNAPSHOT_UNREACHABLE", "MOUNT_IN_USE"),
    }
)
# These may be the host's fault, or the request's.
UNCLEAR_FAILURES = frozenset(
    {"ENGINE_UNAVAILABLE", "GPU_SETUP_FAILED", "IMAGE_PULL_FAILED", "WORKER_BUG", "START_FAILED"}
)
RESTORE_FAILURES = frozenset({"RESTORE_FAILED", "ROOTFS_DIFFERS", "SNAPSHOT_DAMAGED"})

# The capabilities that a worker registers.
SHARED_MOUNTS = "shared-mounts"
"""It knows Mount.shared."""
PROCESS_LIMITS = "process-limits"
"""It knows SandboxSpec.max_processes."""
EGRESS = "egress"
"""It knows SandboxSpec.egress, and closes private ranges by default."""
DELETION_MARKERS = "deletion-markers"
"""It marks what it deletes in its snapshot store, and takes Sweep."""
