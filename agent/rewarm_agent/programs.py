"""Running programs that die with the agent, so that its restart never runs a second copy."""

from functools import partial

from rewarm._system import commands

run = partial(commands.run, tethered=True)
