"""rewarm doctor"""

import sys
from pathlib import Path
from typing import Annotated

from rewarm._app.program import Exit
from rewarm._app.settings import SETTING
from rewarm._values.text import count
from rewarm.cli import output
from rewarm.cli.common import Common
from rewarm.cli.output import Cell, Styled

_STYLES: dict[str, output.Style] = {"ok": "good", "warning": "doubtful", "failed": "bad"}


def doctor(
    *,
    runsc: Annotated[Path | None, SETTING] = None,
    no_worker: bool = False,
    common: Common = Common(),
) -> None:
    """Check this host, and say how to mend what is wrong.

    Run it as the user, and with the token, that the worker has. It exits with 1 if a check fails.

    $ rewarm doctor --token-file worker.token
    $ rewarm doctor --no-worker --server rewarm.example:7411 --tls

    Args:
        runsc: The worker's runsc. Default: the worker's setting REWARM_RUNSC, or the one on PATH.
        no_worker: This host runs no gvisor worker: check only the server, the token and the clock.
    """
    from rewarm.cli.checks import host, server

    findings = [*([] if no_worker else host.run(runsc)), *server.run(common)]
    failed = sum(each.result == "failed" for each in findings)
    if common.json:
        output.as_json({"ok": not failed, "checks": [each._asdict() for each in findings]})
    else:
        rows: list[tuple[Cell, ...]] = []
        for each in findings:
            rows.append(
                (each.check, Styled(each.result, _STYLES.get(each.result, "")), each.detail)
            )
            if each.remedy:
                rows.append((" ", Styled("to mend", "bold"), each.remedy))
        output.table(("CHECK", "RESULT", "DETAIL"), rows)
    if failed:
        output.warn(f"{count(failed, 'check')} failed.")
        sys.exit(Exit.FAILED)
