"""The private protocol between the control plane and rewarm-worker."""
