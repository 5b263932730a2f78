"""rewarm runtime retire, reinstate and retirements"""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence

from rewarm._app.program import Exit
from rewarm._setup_errors import SetupError, UsageError
from rewarm._values.text import count, format_list, quote
from rewarm.cli import following, output
from rewarm.cli.common import Common
from rewarm.cli.lazy import clients, pb
from rewarm.cli.listing import PAGE_SIZE, ListFlags, Listing

_SHOWN_DIGITS = 12
_RUNTIME_ID = re.compile(r"[0-9a-f]{20}")


def retire(
    runtime_id: str, /, *, reason: str = "", wait: bool = False, common: Common = Common()
) -> None:
    """Retire a runtime's build: start nothing new on it, and reboot the sandboxes that allow it.

    This returns once no more can reboot. If any sandbox stays, it lists those and exits with 3.

    $ rewarm runtime retire 3f9a0c1d2e4b5a697887 --reason CVE-2026-1234

    Args:
        runtime_id: The build, or the id of any of its runtimes, from `rewarm runtime list`.
        reason: The reason, shown with each rejection. Default: the existing retirement's.
        wait: Return only once no sandbox is left on the build.
    """
    client = common.connect()
    runtime_id = resolve_build(client, runtime_id)
    response = client.retire_runtime(runtime_ids=[runtime_id], reason=reason)
    build = response.retirements[0].build
    name = f"build {format_build(build)}"
    ids = format_list(expand_to_builds(client, [runtime_id]), 10)
    output.warn(f"Retired {name}, with all its runtimes: {ids}.")
    if workers := response.default_worker_count:
        output.warn(
            f"Warning: it is still the default of {count(workers, 'worker')}, where nothing "
            "starts or reboots until runsc is upgraded."
        )

    def fetch_plan() -> pb.PlanChangeResponse:
        if all(each.build != build for each in client.list_retirements().retirements):
            raise SetupError(f"the retirement of {name} has been ended; run this command again")
        return client.plan_change(retire_runtime_ids=[runtime_id])

    try:
        plan = following.follow(fetch_plan, fetch_plan(), wait=wait, warns=True)
    except KeyboardInterrupt:
        output.warn(f"The retirement continues; `rewarm runtime reinstate {runtime_id}` ends it.")
        raise
    if common.json:
        output.print_json(output.to_dict(response) | {"plan": plan})
    else:
        following.show_result(plan, name, "retirement")
    if plan.stranded_count:
        output.warn(
            f"Workers keep the build for {count(plan.stranded_count, 'snapshot')}, counting those "
            f"of suspended sandboxes; see `rewarm plan --retire-runtime {runtime_id}`."
        )
    if plan.stuck_count:
        sys.exit(Exit.ANSWER_IS_NO)


def reinstate(runtime_id: str, /, *, common: Common = Common()) -> None:
    """End the retirement of a runtime's build. Sandboxes that have rebooted stay where they are.

    $ rewarm runtime reinstate 3f9a0c1d2e4b5a697887

    Args:
        runtime_id: The build, or the id of any of its runtimes.
    """
    client = common.connect()
    runtime_id = resolve_build(client, runtime_id)
    response = client.reinstate_runtime(runtime_ids=[runtime_id])
    line = f"Runtime {runtime_id} is not retired."
    if response.retirements:
        line = f"Reinstated build {format_build(response.retirements[0].build)}."
    output.result(response, line, json=common.json)


def retirements(*, flags: ListFlags = ListFlags()) -> None:
    """List the retired builds, including those that no worker has any more.

    $ rewarm runtime retirements
    """
    headers = ("BUILD", "RUNTIMES", "SINCE", "REASON")
    listing = Listing("retirements", headers, _row, lambda retirement: retirement.build)
    listing.show(flags, lambda client: client.list_retirements().retirements)


def resolve_build(client: clients.Client, text: str) -> str:
    """Return the id of a runtime of the named build. A runtime's id is returned as it is."""
    if _RUNTIME_ID.fullmatch(text):
        return text
    ids = {each.build: each.runtime_id for each in client.iter_runtimes(page_size=PAGE_SIZE)}
    ids |= {each.build: each.runtime_ids[0] for each in client.list_retirements().retirements}
    named = [ids[build] for build in ids if build and text in (build, format_build(build))]
    if len(named) != 1:
        raise UsageError(
            f"{quote(text)} is neither a runtime's id nor one build; see `rewarm runtime list`"
        )
    return named[0]


def expand_to_builds(client: clients.Client, runtime_ids: Sequence[str]) -> list[str]:
    """Return these ids, and those of the workers' other runtimes that have the same builds."""
    offered = list(client.iter_runtimes(page_size=PAGE_SIZE)) if runtime_ids else []
    builds = {each.build for each in offered if each.runtime_id in runtime_ids}
    # A server of release 0.1 names no builds.
    others = (each.runtime_id for each in offered if each.build and each.build in builds)
    return sorted({*runtime_ids, *others})


def format_build(build: str) -> str:
    return build[:_SHOWN_DIGITS]


def _row(retirement: pb.Retirement) -> tuple[str, ...]:
    ids, since = format_list(retirement.runtime_ids, 3), output.format_time(retirement.create_time)
    return format_build(retirement.build), ids, since, retirement.reason
