"""The worker's side of the control plane: the calls that it serves and its reports."""
