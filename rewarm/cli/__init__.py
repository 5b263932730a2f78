"""The `rewarm` command: a module for each noun."""
