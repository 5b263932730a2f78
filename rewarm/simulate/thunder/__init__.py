"""A stand-in for Thunder Compute: its API, its installer, and the ways in which they can fail."""
