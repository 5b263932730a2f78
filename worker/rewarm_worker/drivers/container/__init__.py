"""The driver for the class container, which runs sandboxes with podman or Docker."""
