"""The checks of `rewarm doctor`."""
