"""A fatal signal cleans up as Ctrl-C does."""

import signal
import socket

from rewarm.cli import signals
from tests.support.processes import BIN, Process


def test_sigterm_leaves_no_partial_export(start_process, tmp_path):
    (folder := tmp_path / "backups").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        env = {"REWARM_SERVER": f"127.0.0.1:{silent_server.getsockname()[1]}"}
        command = [BIN / "rewarm", "store", "export", folder / "backup"]
        export = start_process(Process(command, tmp_path, "export", env))
        silent_server.settimeout(30)
        with silent_server.accept()[0]:
            assert list(folder.iterdir())
            export.stop()
    assert list(folder.iterdir()) == []


def test_an_ignored_signal_stays_ignored():
    with signals.handling(signal.SIGHUP, signal.SIG_IGN), signals.exiting_cleanly():
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
