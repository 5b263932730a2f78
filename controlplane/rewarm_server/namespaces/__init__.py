"""Builds and runs the parts of each tenant."""
