"""The simulator's HTTP server: Thunder's routes under /api/v1, and its own under /sim."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from aiohttp import web

from rewarm._values.addresses import Address
from rewarm.errors import SetupError
from rewarm.simulate.thunder import faults, node, switches
from rewarm.simulate.thunder.faults import Fault, Faults
from rewarm.simulate.thunder.model import SCOPES, Json, Refusal, Thunder, kind_of

_LOGGED_REQUESTS = 100_000


class Call(NamedTuple):
    request: web.Request
    bearer: str
    body: Json

    @property
    def id(self) -> str:
        return self.request.match_info["id"]


Handler = Callable[[Call], Json | str | bytes]


class Simulator:
    def __init__(self, thunder: Thunder, url: str, *, latency: float = 0, seed: int = 0) -> None:
        self.thunder = thunder
        self.faults = Faults(seed)
        self._url = url
        self._latency = latency
        self._requests: deque[Json] = deque(maxlen=_LOGGED_REQUESTS)

    def app(self) -> web.Application:
        app = web.Application()
        for name, (route, handler) in self._routes().items():
            method, path = route.split()
            app.router.add_route(method, path, self._serve(name, handler))
        app.router.add_post("/sim/control", self._control)
        app.router.add_get("/sim/state", self._state)
        return app

    def _routes(self) -> dict[str, tuple[str, Handler]]:
        thunder = self.thunder

        def scoped(scope: str, handler: Handler) -> Handler:
            def checked(call: Call) -> Json | str | bytes:
                thunder.authorise(call.bearer, scope)
                return handler(call)

            return checked

        def create_zone(route: str) -> Handler:
            return scoped(
                "zones:create",
                lambda call: thunder.create_zone(route, str(call.body.get("displayName", ""))),
            )

        def listing(kind: str) -> Handler:
            return scoped(
                f"{kind}s:read",
                lambda call: thunder.list_members(kind, call.request.query.get("zoneId", "")),
            )

        def revoking(kind: str) -> Handler:
            return scoped(f"{kind}s:revoke", lambda call: thunder.revoke(kind, call.id))

        return {
            "list-zones": (
                "GET /api/v1/zones",
                scoped("zones:read", lambda _: thunder.list_zones()),
            ),
            "ensure-zone": ("POST /api/v1/zones/ensure", create_zone("ensure")),
            "create-zone": ("POST /api/v1/zones", create_zone("plain")),
            "delete-zone": (
                "DELETE /api/v1/zones/{id}",
                scoped("zones:delete", lambda call: thunder.delete_zone(call.id)),
            ),
            "mint": ("POST /api/v1/enrollment-tokens", self._mint),
            "redeem": (
                "POST /api/v1/enrollment-tokens/enroll",
                lambda call: thunder.redeem_client(call.bearer, str(call.body.get("hostname", ""))),
            ),
            "delete-token": ("DELETE /api/v1/enrollment-tokens/{id}/node", self._delete_token),
            "list-clients": ("GET /api/v1/clients", listing("client")),
            "list-hosts": ("GET /api/v1/hosts", listing("host")),
            "revoke-client": ("POST /api/v1/clients/{id}/revoke", revoking("client")),
            "revoke-host": ("POST /api/v1/hosts/{id}/revoke", revoking("host")),
            "installer": ("GET /install.sh", lambda _: node.installer(thunder, self._url)),
            "library": ("GET /artifacts/libthunder.so", lambda _: node.library(thunder)),
            "redeem-node": (
                "POST /sim/node/enroll",
                lambda call: thunder.redeem_node(
                    call.bearer, call.body.get("name", ""), call.body.get("address", "")
                ),
            ),
            "node-command": (
                "POST /sim/node/{id}",
                lambda call: node.command(thunder, call.bearer, call.id),
            ),
        }

    def _mint(self, call: Call) -> Json:
        role = call.body.get("role")
        known = role in ("client", "server")
        self.thunder.authorise(call.bearer, f"{role}_enrollment_tokens:create" if known else None)
        return self.thunder.mint(call.body)

    def _delete_token(self, call: Call) -> Json:
        token = self.thunder.tokens.get(call.id)
        self.thunder.authorise(call.bearer, f"{kind_of(token)}s:revoke" if token else None)
        return self.thunder.delete_token(call.id)

    def _serve(
        self, name: str, handler: Handler
    ) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def serve(request: web.Request) -> web.Response:
            is_api = request.path.startswith("/api/")
            fault = self.faults.draw(name, request.path_qs, self.thunder.now(), by_wildcard=is_api)
            entry: Json = {"route": name, "fault": fault and fault.kind, "time": self.thunder.now()}
            self._requests.append(entry)
            slow = fault.delay if fault and fault.kind == "slow" else 0
            if fault and not fault.after and not slow:
                return await faults.spoil(fault, request, None)
            await asyncio.sleep(0 if fault and fault.after else slow)
            answer = await self._answer(name, handler, request, entry)
            await asyncio.sleep(self._latency + (slow if fault and fault.after else 0))
            return await faults.spoil(fault, request, answer) if fault and not slow else answer

        return serve

    async def _answer(
        self, name: str, handler: Handler, request: web.Request, entry: Json
    ) -> web.Response:
        try:
            bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
            entry["body"] = await _body(request)
            result = handler(Call(request, bearer, entry["body"]))
        except Refusal as refusal:
            error = {"error": "refused", "message": str(refusal), "code": refusal.status}
            return web.json_response(error, status=refusal.status)
        if not isinstance(result, dict):
            return web.Response(body=result.encode() if isinstance(result, str) else result)
        creates = name in ("mint", "ensure-zone", "create-zone")
        return web.json_response(
            result, status=int(self.thunder.switch["create-status"]) if creates else 200
        )

    async def _control(self, request: web.Request) -> web.Response:
        """docs/thunder.md lists the keys."""
        thunder = self.thunder
        try:
            for key, value in (await _body(request)).items():
                match key:
                    case "switches":
                        thunder.switch |= switches.checked(value)
                    case "faults":
                        self.faults.replace(self._checked_faults(value), thunder.now())
                    case "scopes":
                        thunder.scopes = _checked_scopes(value)
                    case "api_token":
                        thunder.api_token = str(value)
                    case "advance_clock":
                        if not faults.is_number(value):
                            raise ValueError("advance_clock must be a number of seconds")
                        thunder.clock_offset += value
                    case "add_client" | "add_host":
                        thunder.add_member(
                            key[4:], value["zoneId"], value.get("displayName", ""), value
                        )
                    case _:
                        raise ValueError(f"unknown key {key!r}")
        except (Refusal, SetupError, AttributeError, KeyError, TypeError, ValueError) as error:
            return web.json_response({"error": str(error)}, status=400)
        return web.json_response({})

    def _checked_faults(self, given: object) -> list[Fault]:
        if not isinstance(given, list):
            raise ValueError("faults must be a list")
        wanted, routes = [Fault(**each) for each in given], ("*", *self._routes())
        for fault in wanted:
            if fault.route not in routes:
                raise ValueError(f"no route {fault.route!r}; there are {', '.join(routes)}")
        return wanted

    async def _state(self, request: web.Request) -> web.Response:
        thunder = self.thunder
        redeemable = [key for key, token in thunder.tokens.items() if thunder.is_redeemable(token)]
        state = {
            "zones": thunder.zones,
            "clients": thunder.live("client"),
            "hosts": thunder.live("host"),
        }
        return web.json_response(
            state | {"redeemable": redeemable, "requests": list(self._requests)}
        )


def _checked_scopes(given: object) -> set[str]:
    if not isinstance(given, list) or not set(given) <= set(SCOPES):
        raise ValueError(f"scopes must be a list out of {', '.join(SCOPES)}")
    return set(given)


async def _body(request: web.Request) -> Json:
    if request.path.startswith("/sim/node/"):
        return {key: str(value) for key, value in (await request.post()).items()}
    try:
        body = await request.json() if request.can_read_body else {}
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise Refusal(400, "the body is not a JSON object")
    return body


@contextlib.asynccontextmanager
async def serving(simulator: Simulator, address: Address) -> AsyncIterator[None]:
    runner = web.AppRunner(simulator.app(), access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, address.host, address.port, backlog=1024).start()
        yield
    finally:
        await runner.cleanup()
