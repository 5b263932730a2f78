"""Whether this machine is fit for sandboxes: its init scripts, and then its health check."""

import asyncio
from typing import NoReturn

import structlog

from rewarm_agent import programs
from rewarm_agent.memory import Memory
from rewarm_agent.reporter import Reporter
from rewarm_agent.settings import Settings

log = structlog.get_logger()


async def initialise(settings: Settings, memory: Memory, reporter: Reporter) -> bool:
    """Run the scripts that have not yet succeeded in this boot. A failure stops the rest."""
    for script in (str(path.absolute()) for path in settings.init_script):
        if script in memory.scripts_done:
            continue
        reporter.set_health(f"the init script {script} is running")
        outcome = await programs.run([script], settings.init_timeout)
        if problem := outcome.problem(f"the init script {script}"):
            reporter.set_health(problem)
            return False
        memory.scripts_done.append(script)
        memory.save()
        log.info("ran an init script", script=script)
    return True


async def watch(settings: Settings, reporter: Reporter) -> NoReturn:
    while True:
        problem = ""
        if settings.health_check:
            outcome = await programs.run(
                [settings.health_check.absolute()], settings.health_timeout
            )
            problem = outcome.problem("the health check")
        reporter.set_health(problem)
        await asyncio.sleep(settings.health_interval)
