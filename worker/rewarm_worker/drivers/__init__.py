"""Running a sandbox: one small interface, over runsc and over podman or Docker."""
