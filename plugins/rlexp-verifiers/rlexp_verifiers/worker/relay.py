"""One address for all model calls of a v1 environment. The library never closes its client for an address."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from aiohttp import web

from rlexp_verifiers.loopback import serve
from rlexp_verifiers.worker.base import LIMITS

PASSED_ON = ("content-type", "anthropic-version", "x-stainless-retry-count")


@dataclass(eq=False)
class Route:
    """An episode's place on the gateway, and the agent runs that use it."""

    url: str
    traces: dict[str, Any] = field(default_factory=dict)
    # The traces that were refused for a limit.
    limited: set[str] = field(default_factory=set)


class Relay:
    def __init__(self, policy: str) -> None:
        self.routes: set[Route] = set()
        self._policy = policy

    def role(self, trace: Any) -> str:
        """Judges and simulated users call the same model, but never as the policy."""
        name = trace.agent.name
        if name == self._policy and trace.agent.trainable:
            return "policy"
        return "other_policy" if name == "policy" else name

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        connector = aiohttp.TCPConnector(limit=0)
        untimed = aiohttp.ClientTimeout()  # the driver keeps the time
        session = aiohttp.ClientSession(connector=connector, timeout=untimed)
        async with session as self._session, serve("/v1/{path:.*}", self._handle) as url:
            yield f"{url}/v1"

    async def _handle(self, request: web.Request) -> web.Response:
        trace = request.headers.get("X-Session-ID", "")
        if not (route := next((route for route in self.routes if trace in route.traces), None)):
            return web.json_response({"error": {"message": "There is no such rollout."}}, status=404)
        body = await request.json() | {"model": f"role:{self.role(route.traces[trace])}"}
        headers = {name: request.headers[name] for name in PASSED_ON if name in request.headers}
        url = f"{route.url}/{request.match_info['path']}"
        async with self._session.post(url, data=json.dumps(body), headers=headers) as reply:
            raw = await reply.read()
        if reply.status == 400 and _is_limit(json.loads(raw)["error"]):
            route.limited.add(trace)
        return web.Response(body=raw, status=reply.status, content_type=reply.content_type)


def _is_limit(error: dict[str, str]) -> bool:
    """Anthropic's form of an error has no code."""
    return error.get("code") in LIMITS or error["message"].startswith(("The episode has ", "prompt is too long"))
