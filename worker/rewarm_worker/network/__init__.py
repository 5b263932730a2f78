"""Sandbox networking. All state is in the kernel, so it keeps working while the worker is down."""

from rewarm_worker.network.links import Network, is_requested, namespace_path

__all__ = ["Network", "is_requested", "namespace_path"]
