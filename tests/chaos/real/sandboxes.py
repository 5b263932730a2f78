"""What a user does with a sandbox, as calls on record."""

import base64
import itertools

_RESOURCES = {"cpu_millis": 250, "memory_bytes": 128 * 2**20}


class Sandboxes:
    """A mark is a line in a file in the sandbox's memory. It tells which state a launch has."""

    def __init__(self, calls, history, rootfs):
        self._calls, self._history = calls, history
        self._spec = {"rootfs": str(rootfs), "command": ["sleep", "86400"], "resources": _RESOURCES}
        self._numbers = itertools.count()

    def request(self, sandbox_id, snapshot_id="", **more):
        origin = {"snapshot_id": snapshot_id} if snapshot_id else {"spec": self._spec}
        return {"sandbox_id": sandbox_id, "request_id": f"r{next(self._numbers)}", **origin, **more}

    async def create(self, sandbox_id, snapshot_id="", **more):
        request = self.request(sandbox_id, snapshot_id, **more)
        return await self._calls.settled("create_sandbox", **request)

    async def insist(self, sandbox_id, snapshot_id="", **more):
        """Creates it, however long that is refused. Gives the sandbox."""
        request = self.request(sandbox_id, snapshot_id, **more)
        return (await self._calls.granted("create_sandbox", **request)).answer["sandbox"]

    async def checkpoint(self, sandbox_id, snapshot_id, leave_running):
        """Tries once, after a new mark."""
        await self.mark(sandbox_id)
        names = {"sandbox_id": sandbox_id, "snapshot_id": snapshot_id}
        return await self._calls.once("checkpoint_sandbox", leave_running=leave_running, **names)

    async def stop(self, sandbox_id):
        """Until the control plane has taken the stop, though the worker may not have."""
        await self._calls.until(
            lambda event: event.is_taken, "stop_sandbox", sandbox_id=sandbox_id, grace_period={}
        )

    async def mark(self, sandbox_id):
        """Gives the mark, if it was certainly written."""
        mark = f"m{next(self._numbers)}"
        command = ["sh", "-c", f"echo {mark} >>/tmp/marks && echo written"]
        call = await self._calls.once("exec_sandbox", sandbox_id=sandbox_id, command=command)
        if _words(call) != ["written"]:
            return None
        self._history.note("mark", sandbox_id=sandbox_id, mark=mark)
        return mark

    async def marks(self, sandbox_id):
        """Gives None unless the sandbox runs a command."""
        command = ["sh", "-c", "echo marks; cat /tmp/marks"]
        call = await self._calls.settled("exec_sandbox", sandbox_id=sandbox_id, command=command)
        return _words(call)[1:] if _words(call) else None


def _words(call):
    pieces = call.answer["stream"] if call.answer else ()
    return b"".join(base64.b64decode(each.get("stdout", "")) for each in pieces).decode().split()
