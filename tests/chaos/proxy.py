"""A TCP proxy between one replica and Redis with its Sentinels, for network partitions."""

import asyncio
import contextlib
import functools

from tests.support.processes import free_port


class Proxy:
    """While the proxy is cut, it holds bytes back. They arrive late once it heals, as with TCP."""

    def __init__(self, store):
        self._nodes = {node.port: free_port() for node in store.nodes}
        self._sentinels = {port: free_port() for port in store.ports}
        seeds = ",".join(f"127.0.0.1:{port}" for port in self._sentinels.values())
        self.url = f"redis+sentinel://{seeds}/main"
        self._connected, self._listeners, self._relays = asyncio.Event(), [], set()
        self.cut, self.heal = self._connected.clear, self._connected.set

    async def __aenter__(self):
        self.heal()
        for real, proxied in (self._nodes | self._sentinels).items():
            accept = functools.partial(self._accept, real)
            self._listeners.append(await asyncio.start_server(accept, "127.0.0.1", proxied))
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
        # A Sentinel replies with the master's port, which must be rewritten to the proxy's.
        ports = self._nodes if port in self._sentinels else {}
        with contextlib.closing(writer), contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(
                self._pump(reader, far_writer, {}), self._pump(far_reader, writer, ports)
            )

    async def _pump(self, reader, writer, ports):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                await self._connected.wait()
                for real, proxied in ports.items():
                    data = data.replace(b"\n%d\r" % real, b"\n%d\r" % proxied)
                writer.write(data)
                await writer.drain()
