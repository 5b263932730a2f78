"""Runs each sandbox from its launch to its teardown, through whichever driver the worker has."""
