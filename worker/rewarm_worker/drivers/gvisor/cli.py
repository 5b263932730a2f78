"""Builds and runs the runsc commands for one sandbox."""

import os
from dataclasses import dataclass
from pathlib import Path

from rewarm._system import commands
from rewarm.compat import Runtime
from rewarm.errors import FailedPrecondition
from rewarm_worker import network
from rewarm_worker.driver import RecoveryState
from rewarm_worker.drivers.gvisor import overlay, runtimes
from rewarm_worker.drivers.gvisor.inventory import RunscRoot
from rewarm_worker.drivers.gvisor.runsc import Runsc

# In the sandbox's folder: its OCI spec, and runsc's own log.
SPEC_FILE, LOG_FILE = "config.json", "runsc.log"
_COMMAND_SECONDS = 30
# Old builds take a file that newer kernels show everywhere as a sign of the root namespace.
_HIDE_NET_CORE = 'mount -t tmpfs none /proc/sys/net/core && exec "$@"'


@dataclass(frozen=True)
class RunscCli:
    build: Runsc
    root: RunscRoot
    folder: Path
    state: RecoveryState
    uses_cgroups: bool

    @property
    def launch_id(self) -> str:
        return self.folder.name

    def check_exact_build(self) -> None:
        """Raise if `build` only stands in for the sandbox's own, which the worker has lost."""
        if self.build.digest != runtimes.build_digest(self.state.runtime):
            message = "the worker no longer has this sandbox's runsc; give it as --restorable-runsc"
            raise FailedPrecondition("RUNTIME_GONE", message)

    def prepare_start(self, restore_from: Path | None) -> list[str]:
        """Clear what an earlier start left, and return the command that runs the sandbox."""
        self.root.remove_files(self.launch_id)
        (self.folder / LOG_FILE).unlink(missing_ok=True)
        words = [f"--log={self.folder / LOG_FILE}", "--log-format=json"]
        words += ["restore", f"--image-path={restore_from}"] if restore_from else ["run"]
        words += [f"--bundle={self.folder}", self.launch_id]
        return overlay.wrap(self.folder, self.command(*words, starts=True))

    async def run(self, *words: str) -> commands.Outcome:
        return await commands.run(self.command(*words), _COMMAND_SECONDS)

    def command(self, *words: str, starts: bool = False) -> list[str]:
        build, has_network = self.build, self.state.has_network
        platform = Runtime.from_proto(self.state.runtime).attribute("platform")
        command = [str(build.path), f"--root={self.root.path}"]
        command += [f"--network={'sandbox' if has_network else 'none'}"]
        command += [f"--platform={platform or build.default_platform}"]
        # The overlay is in memory, so writes count against the limit and never touch the image.
        command += ["--overlay2=root:memory"] if build.keeps_running else []
        command += [] if self.uses_cgroups else ["--ignore-cgroups"]
        command += ["--rootless"] if os.geteuid() else []
        command += ["--net-disconnect-ok"] if has_network and build.drops_connections else []
        command += ["--nvproxy"] if self.state.has_gpus else []
        if has_network and build.misjudges_namespaces:
            # Later commands join the namespace too, since the oldest builds' sockets are abstract.
            hiding = ["unshare", "--mount", "sh", "-c", _HIDE_NET_CORE, "sh"] if starts else []
            namespace = network.namespace_path(self.launch_id)
            command = ["nsenter", f"--net={namespace}", *hiding, *command]
        if starts and "TMPDIR" in os.environ:
            # runsc builds its chroot in /tmp regardless, and old builds then fail to start.
            command = ["env", "-u", "TMPDIR", *command]
        return [*command, *words]
