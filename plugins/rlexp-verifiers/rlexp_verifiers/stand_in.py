"""Takes the model's place in the library's loop, so that the replies can come from an agent or a file."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from aiohttp import web

from rlexp_verifiers.loopback import serve
from rlexp_verifiers.shared import Json

# Every release takes these words as the end of a rollout, and not as a failure.
NO_MORE = {"message": "This model's maximum context length is reached.", "code": "context_length_exceeded"}


@dataclass(eq=False)
class Request:
    body: Json
    # The message and its finish reason, or None if no reply will come.
    reply: asyncio.Future[tuple[Json, str] | None] = field(default_factory=asyncio.Future)


class Line:
    """One rollout's requests, in the order of their arrival."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.requests: asyncio.Queue[Request] = asyncio.Queue()


class StandIn:
    _url: str

    def __init__(self) -> None:
        self._lines: WeakValueDictionary[str, Line] = WeakValueDictionary()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with serve("/{line}/v1/{path:.*}", self._handle) as self._url:
            yield

    def line(self) -> Line:
        name = secrets.token_hex(16)
        line = self._lines[name] = Line(f"{self._url}/{name}/v1")
        return line

    async def _handle(self, sent: web.Request) -> web.Response:
        if (path := sent.match_info["path"]) != "chat/completions":
            return _refusal({"message": f"It calls /{path}, which only agent=default can answer."})
        if not (line := self._lines.get(sent.match_info["line"])):
            return _refusal({"message": "There is no such rollout."})
        request = Request(await sent.json())
        line.requests.put_nowait(request)
        reply = await asyncio.shield(request.reply)
        return _completion(*reply, streamed=bool(request.body.get("stream"))) if reply else _refusal(NO_MORE)


def _refusal(error: Json) -> web.Response:
    return web.json_response({"error": error}, status=400)


def _completion(message: Json, finish: str, streamed: bool) -> web.Response:
    usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
    head = {"id": secrets.token_hex(8), "created": 0, "model": "policy", "usage": usage}
    choice = {"index": 0, "finish_reason": finish}
    if not streamed:
        return web.json_response(head | {"object": "chat.completion", "choices": [choice | {"message": message}]})
    if calls := message.get("tool_calls"):
        message = message | {"tool_calls": [call | {"index": index} for index, call in enumerate(calls)]}
    chunk = head | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
    return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")
