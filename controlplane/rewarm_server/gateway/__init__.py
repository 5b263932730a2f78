"""The gateway: an HTTP proxy that gives each port of a sandbox a URL. See docs/gateway.md."""
