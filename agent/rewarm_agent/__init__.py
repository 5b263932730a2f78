"""The machine agent: init scripts, health checks, and the Thunder node."""
