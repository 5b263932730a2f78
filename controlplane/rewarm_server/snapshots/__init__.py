"""The catalogue of snapshots, and the runtimes stamped on them."""
