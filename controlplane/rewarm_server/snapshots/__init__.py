"""SnapshotService: the catalogue of snapshots, and the runtimes stamped on them."""
