"""rewarm doctor"""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

from rewarm._app.program import Exit
from rewarm._app.settings import PROGRAM, SETTING
from rewarm._values.text import count
from rewarm.cli import output
from rewarm.cli.common import Common
from rewarm.cli.output import Cell, Styled

_STYLES: dict[str, output.Style] = {"ok": "good", "warning": "warning", "failed": "bad"}


def doctor(
    *,
    runsc: Annotated[Path | None, SETTING, PROGRAM] = None,
    kernel: Annotated[Path | None, SETTING] = None,
    qemu: Annotated[Path | None, SETTING, PROGRAM] = None,
    accel: Annotated[Literal["kvm", "tcg"] | None, SETTING] = None,
    snapshot_store: Annotated[str | None, SETTING] = None,
    no_worker: bool = False,
    common: Common = Common(),
) -> None:
    """Check this host, and say how to fix what is wrong.

    Run it as the worker's user, and with the worker's token. It exits with 1 if a check fails.

    $ rewarm doctor --token-file worker.token --snapshot-store s3://snapshots
    $ rewarm doctor --kernel /vmlinuz
    $ rewarm doctor --no-worker --server rewarm.example:7411 --tls

    Args:
        runsc: The worker's runsc. Default: REWARM_RUNSC, as for the worker, or the one on PATH.
        kernel: A microVM worker's kernel. This, --qemu or --accel checks microVMs instead of runsc.
        qemu: A microVM worker's QEMU. Default: REWARM_QEMU, or the qemu-system-x86_64 on PATH.
        accel: A microVM worker's accelerator. Default: REWARM_ACCEL, or kvm.
        snapshot_store: Also check access to this snapshot store. Default: REWARM_SNAPSHOT_STORE.
        no_worker: Check only the server, the token and the clock, on a host with no worker.
    """
    from rewarm.cli.checks import host, server

    if kernel or qemu or accel:
        runtime = host.check_microvms(qemu, kernel, accel or "kvm")
    else:
        runtime = host.check_gvisor(runsc)
    findings = [*([] if no_worker else host.run(runtime)), *server.run(common)]
    if snapshot_store:
        from rewarm.cli.checks.snapshot_store import run as check_snapshot_store

        findings.append(check_snapshot_store(snapshot_store))
    failed = sum(finding.result == "failed" for finding in findings)
    if common.json:
        output.print_json({"ok": not failed, "checks": [finding._asdict() for finding in findings]})
    else:
        rows: list[tuple[Cell, ...]] = []
        for finding in findings:
            result = Styled(finding.result, _STYLES.get(finding.result, ""))
            rows.append((finding.check, result, finding.detail))
            if finding.remedy:
                rows.append((" ", Styled("to fix", "bold"), finding.remedy))
        output.table(("CHECK", "RESULT", "DETAIL"), rows)
    if failed:
        output.warn(f"{count(failed, 'check')} failed.")
    if snapshot_store:
        # obstore's threads abort the process if they run while the interpreter shuts down.
        sys.stdout.flush()
        os._exit(Exit.FAILED if failed else 0)
    if failed:
        sys.exit(Exit.FAILED)
