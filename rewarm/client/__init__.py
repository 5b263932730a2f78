"""The Python client. `rewarm` exports its public names."""
