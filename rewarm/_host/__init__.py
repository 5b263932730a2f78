"""What the control plane and rewarm-worker agree on between themselves."""
