"""The gRPC edge: what happens once for every call."""
