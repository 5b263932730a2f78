"""Enrollment tokens for virtual GPUs, and the revocation of each."""
