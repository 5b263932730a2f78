"""E2B's protocol, translated onto Rewarm's RPCs. docs/e2b.md says what is served."""

from rewarm_server.gateway.e2b.routing import install

__all__ = ["install"]
