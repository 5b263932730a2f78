"""The catalogue of snapshots, the runtimes stamped on them, and the deletion of their files."""
