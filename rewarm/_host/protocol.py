"""Constants of the protocol between the control plane and rewarm-worker."""

# Every worker's certificate has this name. The server trusts only that worker's certificate.
TLS_NAME = "rewarm-worker"
# A launch can carry a megabyte of environment variables, plus its mounts.
MAX_MESSAGE_BYTES = 8 * 2**20

# A launch that fails for one of these reasons may succeed on another worker.
HOST_REFUSALS = frozenset(
    {
        *("DISK_FULL", "HOST_FULL", "HOST_TOO_SMALL", "HOST_UNFIT", "LIMIT_NOT_ENFORCEABLE"),
        *("PATH_NOT_ALLOWED", "PATH_NOT_FOUND", "MOUNT_IN_USE"),
        *("NETWORK_UNAVAILABLE", "SNAPSHOT_UNREACHABLE"),
    }
)
# These failures may be caused by the host or by the request.
AMBIGUOUS_FAILURES = frozenset(
    {"ENGINE_UNAVAILABLE", "GPU_SETUP_FAILED", "IMAGE_PULL_FAILED", "WORKER_BUG", "START_FAILED"}
)
RESTORE_FAILURES = frozenset({"RESTORE_FAILED", "ROOTFS_DIFFERS", "SNAPSHOT_DAMAGED"})

# The snapshot of a suspend, a move or a reboot has this label, whose value says which it is.
HANDOVER_LABEL = "rewarm/handover"
# A variant's snapshot has this label, and its build this metadata. The value is the template's id.
TEMPLATE_LABEL = "rewarm/template"
# A worker ends its standbys this long after its last KeepStandbys.
STANDBY_LEASE_SECONDS = 60

# The capabilities that a worker registers.
MOUNTS = "mounts"
"""The worker's sandboxes can mount the host's files."""
SHARED_MOUNTS = "shared-mounts"
"""The worker supports Mount.shared."""
PROCESS_LIMITS = "process-limits"
"""The worker supports SandboxSpec.max_processes."""
EGRESS = "egress"
"""The worker supports SandboxSpec.egress, and blocks private ranges by default."""
DELETION_MARKERS = "deletion-markers"
"""The worker marks what it deletes in its snapshot store, and supports Sweep."""
INIT = "init"
"""The worker runs init in sandboxes, and knows metadata, on_restore and the env of a restore."""
HANDOVERS = "handovers"
"""The worker suspends, resumes, moves and updates sandboxes, and knows their lifecycle."""
REBOOTS = "reboots"
"""The worker reboots sandboxes with their files, and knows allow_reboot."""
TEMPLATES = "templates"
"""The worker runs a template's set-up, prefetches variants and saves templates."""
THUNDER_NODES = "thunder-nodes"
"""The worker opens Thunder's nodes to virtual GPUs, and checkpoints and restores such sandboxes."""
CHECKPOINTS = "checkpoints"
"""The worker takes snapshots under its default runtime, and so can build templates."""
STANDBYS = "standbys"
"""The worker can freeze sandboxes under its default runtime, and supports KeepStandbys."""
CAPABILITIES = (
    CHECKPOINTS,
    DELETION_MARKERS,
    EGRESS,
    HANDOVERS,
    INIT,
    MOUNTS,
    PROCESS_LIMITS,
    REBOOTS,
    SHARED_MOUNTS,
    STANDBYS,
    TEMPLATES,
    THUNDER_NODES,
)
