"""A user's operations on sandboxes, as recorded calls."""

import base64
import itertools

_RESOURCES = {"cpu_millis": 250, "memory_bytes": 128 * 2**20}
BALLAST_BYTES = 4_000_000
# Memory that never changes makes a sandbox's later snapshots deltas.
BALLAST = f"head -c {BALLAST_BYTES} /dev/urandom >/tmp/ballast"


class Sandboxes:
    """A mark identifies a launch's state: a line in a file, and a process with that argument."""

    def __init__(self, calls, history, rootfs):
        self._calls, self._history = calls, history
        command = ["sh", "-c", f"{BALLAST}; exec sleep 86400"]
        self._spec = {"rootfs": str(rootfs), "command": command, "resources": _RESOURCES}
        self._numbers = itertools.count()

    def request(self, sandbox_id, snapshot_id="", **fields):
        origin = {"snapshot_id": snapshot_id} if snapshot_id else {"spec": self._spec}
        ids = {"sandbox_id": sandbox_id, "request_id": f"r{next(self._numbers)}"}
        return ids | origin | fields

    async def create(self, sandbox_id, snapshot_id="", **fields):
        request = self.request(sandbox_id, snapshot_id, **fields)
        return await self._calls.until_definite("create_sandbox", **request)

    async def create_until_ok(self, sandbox_id, snapshot_id="", **fields):
        """Retry a create until it succeeds, and return the sandbox."""
        request = self.request(sandbox_id, snapshot_id, **fields)
        return (await self._calls.until_ok("create_sandbox", **request)).response["sandbox"]

    async def checkpoint(self, sandbox_id, snapshot_id, leave_running):
        """Write a new mark, and then try one checkpoint."""
        await self.mark(sandbox_id)
        names = {"sandbox_id": sandbox_id, "snapshot_id": snapshot_id}
        return await self._calls.once("checkpoint_sandbox", leave_running=leave_running, **names)

    async def stop(self, sandbox_id):
        """Retry until the stop is in the store, although the worker may not have received it."""
        await self._calls.until(
            lambda event: event.is_stop_stored,
            "stop_sandbox",
            sandbox_id=sandbox_id,
            grace_period={},
        )

    async def mark(self, sandbox_id):
        """Write a new mark. Return it if it was certainly written, and otherwise None."""
        mark = str(1_000_000 + next(self._numbers))
        command = ["sh", "-c", f"sleep {mark} & echo {mark} >>/tmp/marks && echo written"]
        call = await self._calls.once("exec_sandbox", sandbox_id=sandbox_id, command=command)
        if read_words(call) != ["written"]:
            return None
        self._history.record("mark", sandbox_id=sandbox_id, mark=mark)
        return mark

    async def marks(self, sandbox_id):
        """Return a sandbox's marks, or None if it cannot run a command."""
        script = r"echo marks; cat /proc/[0-9]*/cmdline | tr '\0' '\n' | grep -Fxf /tmp/marks"
        command = ["sh", "-c", script]
        call = await self._calls.until_definite(
            "exec_sandbox", sandbox_id=sandbox_id, command=command
        )
        return read_words(call)[1:] if read_words(call) else None


def read_words(call):
    chunks = call.response["stream"] if call.response else ()
    return b"".join(base64.b64decode(chunk.get("stdout", "")) for chunk in chunks).decode().split()
