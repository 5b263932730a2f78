"""rewarm store. tests/controlplane/transfer tests what an export holds."""

import json

from tests.support.processes import BIN


def test_an_import_may_have_more_batches_than_the_process_may_open_files(
    run, settings, namespace, tmp_path
):
    batch = json.dumps({"format": 2, "namespace": namespace})
    (tmp_path / "export").write_text(f"{batch}\n" * 50 + "0\n")
    script = 'ulimit -n 40 && exec "$0" store import export'
    result = run("/bin/sh", "-c", script, BIN / "rewarm", env=settings)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("Imported 0 records")
