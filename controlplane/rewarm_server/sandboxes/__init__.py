"""SandboxService: placing sandboxes on rewarm-worker, and passing calls on to it."""
