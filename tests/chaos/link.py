"""One replica's network to Redis and its Sentinels: a TCP proxy on loopback that can be cut."""

import asyncio
import contextlib
import functools

from tests.support.processes import free_port


class Link:
    """While it is cut, bytes wait, and they arrive late when it is mended, as TCP's would."""

    def __init__(self, store):
        self._nodes = {node.port: free_port() for node in store.nodes}
        self._sentinels = {port: free_port() for port in store.ports}
        seeds = ",".join(f"127.0.0.1:{port}" for port in self._sentinels.values())
        self.url = f"redis+sentinel://{seeds}/main"
        self._whole, self._listeners, self._relays = asyncio.Event(), [], set()
        self.cut, self.mend = self._whole.clear, self._whole.set

    async def __aenter__(self):
        self.mend()
        for real, own in (self._nodes | self._sentinels).items():
            accept = functools.partial(self._accept, real)
            self._listeners.append(await asyncio.start_server(accept, "127.0.0.1", own))
        return self

    async def __aexit__(self, *_):
        for listener in self._listeners:
            listener.close()
        for relay in self._relays:
            relay.cancel()
        await asyncio.gather(*self._relays, return_exceptions=True)

    def _accept(self, port, reader, writer):
        self._relays.add(relay := asyncio.create_task(self._relay(port, reader, writer)))
        relay.add_done_callback(self._relays.discard)

    async def _relay(self, port, reader, writer):
        # A Sentinel names the master's port, and the replica must hear ours for it.
        ports = self._nodes if port in self._sentinels else {}
        with contextlib.closing(writer), contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(
                self._pump(reader, far_writer, {}), self._pump(far_reader, writer, ports)
            )

    async def _pump(self, reader, writer, ports):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                await self._whole.wait()
                for real, own in ports.items():
                    data = data.replace(b"\n%d\r" % real, b"\n%d\r" % own)
                writer.write(data)
                await writer.drain()
