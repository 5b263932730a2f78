"""Nothing that the agent waits for may outlive it, or its restart would run a second at once."""

from functools import partial

from rewarm._system import commands

run = partial(commands.run, tethered=True)
