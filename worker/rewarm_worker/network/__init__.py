"""Sandboxes' networks. All of it is the kernel's, so it works on while the worker is away."""

from rewarm_worker.network.links import Network, is_requested, namespace_path

__all__ = ["Network", "is_requested", "namespace_path"]
