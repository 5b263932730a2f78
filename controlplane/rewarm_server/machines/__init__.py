"""Machines, as their agents report them."""
