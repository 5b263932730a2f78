"""A simulator of Thunder Compute: its API, its installer, and the ways in which they can fail."""
