"""A user's operations on counting sandboxes, as recorded calls."""

import itertools

from tests.chaos.real.sandboxes import BALLAST, read_words

RESOURCES = {"cpu_millis": 1000, "memory_bytes": 96 * 2**20}
# Prints the sandbox's id and a count twice a second. Waiting in `read` starts no process.
_COUNTER = 'i=0; sleep 99999 | while :; do i=$((i+1)); echo "$0 $i"; read -t 0.5 _; done'
# A handover's call stays open while a breakpoint holds it.
_SECONDS = 120


class Sandboxes:
    def __init__(self, calls, history, fleet):
        self.wanted = []
        """The ids of the sandboxes that have been created, and that nobody has tried to stop."""
        self._calls, self._history, self._fleet = calls, history, fleet
        self._numbers, self._words = itertools.count(), itertools.count()

    async def create(self, worker_id):
        name = f"box{next(self._numbers)}"
        spec = {
            "rootfs": str(self._fleet.rootfs),
            "command": ["sh", "-c", f"{BALLAST}; {_COUNTER}", name],
            "resources": RESOURCES,
            "mounts": [{"source": str(self._fleet.flags), "target": "/flags", "read_only": True}],
            "on_restore": ["test", "!", "-e", f"/flags/{name}"],
        }
        ids = {"sandbox_id": name, "request_id": name, "worker_id": worker_id}
        await self._calls.until_ok("create_sandbox", seconds=_SECONDS, spec=spec, **ids)
        self.wanted.append(name)
        return name

    async def call(self, verb, sandbox_id, replica=None, seconds=_SECONDS, **fields):
        """Try once to suspend, resume, move or exec, and return the call's event."""
        if verb == "exec":
            return await self._write_word(sandbox_id, replica, seconds)
        return await self._calls.once(
            f"{verb}_sandbox", replica, seconds=seconds, sandbox_id=sandbox_id, **fields
        )

    async def stop(self, sandbox_id):
        """Retry until the stop is in the store, although no worker may have received it."""
        self.wanted.remove(sandbox_id)
        await self._calls.until(
            lambda call: call.is_stop_stored,
            "stop_sandbox",
            seconds=30,
            sandbox_id=sandbox_id,
            grace_period={},
        )

    async def list_all(self):
        """Return the sandboxes that have not ended, by id."""
        page = await self._calls.until_ok("list_sandboxes", page_size=500)
        return {sandbox["sandbox_id"]: sandbox for sandbox in page.response.pop("sandboxes", ())}

    async def _write_word(self, sandbox_id, replica, seconds):
        """Add a word to a file in the sandbox's memory, and record all the words that it has."""
        word = f"w{next(self._words)}"
        command = ["sh", "-c", f"echo {word} >>/tmp/words && cat /tmp/words"]
        call = await self._calls.once(
            "exec_sandbox", replica, seconds=seconds, sandbox_id=sandbox_id, command=command
        )
        if word in (words := read_words(call)):
            self._history.record("words", call.start, sandbox_id=sandbox_id, words=words)
        return call
