"""An episode's state. The library's loop plays against the gateway, or waits for each of an agent's moves."""

import asyncio
import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import rlexp
from rlexp_verifiers.process import Worker
from rlexp_verifiers.shared import Json, plain

if TYPE_CHECKING:
    from rlexp_verifiers.stand_in import Line, Request, StandIn

TOOL_FIELDS = ("name", "description", "parameters")


@dataclass(eq=False)
class Rollout:
    """The library's own state is in the worker, under `key`."""

    worker: Worker
    stand_in: "StandIn"
    place: Json
    key: int
    stage: Literal["new", "started", "done", "awaits_group"] = "new"
    # How long it had run, if it was stopped from outside.
    stopped_after: float = 0
    # Whether the replies ended while the environment asked for more.
    left_early: bool = False

    _moves: "tuple[Line, asyncio.Task[None]] | None" = None
    _asked: "Request | None" = None
    _moved: bool = False

    async def solve(self, policy: rlexp.Policy) -> None:
        await self._play((await policy.endpoint()).base_url)

    async def start(self) -> None:
        """Runs the environment up to its first call of the model."""
        if self.stage == "new":
            self.stage = "started"
            line = self.stand_in.line()
            self._moves = line, asyncio.create_task(self._play(line.url))
            await self._listen()

    async def move(self, reply: Any, *, cut_off: bool = False) -> None:
        """Answers that call, with a text or a whole message, and runs the environment up to its next."""
        await self.start()
        message = as_message(reply)
        finish = "length" if cut_off else "tool_calls" if "tool_calls" in message else "stop"
        self._request.reply.set_result((message, finish))
        self._moved = True
        await self._listen()

    @property
    def awaits_first_move(self) -> bool:
        return self.stage == "new" or bool(self._asked and not self._moved)

    @property
    def done(self) -> bool:
        return self.stage in ("done", "awaits_group")

    @property
    def messages(self) -> list[Json]:
        return self._request.body["messages"]

    @property
    def schemas(self) -> list[Json]:
        """Without `strict`, which the gateway drops too, so that a prompt is the same under any agent."""
        functions = (tool["function"] for tool in self._request.body.get("tools") or [])
        return [{"type": "function", "function": {k: one[k] for k in TOOL_FIELDS if k in one}} for one in functions]

    @property
    def role(self) -> str:
        return self._request.body["model"].removeprefix("role:")

    async def finish(self) -> None:
        """After the last move, the library ends the rollout as it would at a full context."""
        while self._moves and not self.done:
            if self._asked:
                self.left_early = True
                self._asked.reply.set_result(None)
            await self._listen()

    def close(self) -> None:
        if self._moves and not self._moves[1].cancel() and not self._moves[1].cancelled():
            self._moves[1].exception()  # or asyncio would log it
        if self._asked:
            self._asked.reply.set_result(None)
        if self.stage != "awaits_group":
            self.worker.free(self.key)

    @property
    def _request(self) -> "Request":
        if not self._asked:
            raise rlexp.Fault(
                "The environment awaits no reply. Begin with `await state.start()`, and end at state.done."
            )
        return self._asked

    async def _listen(self) -> None:
        assert self._moves
        line, playing = self._moves
        self._asked = None
        asking = asyncio.create_task(line.requests.get())
        try:
            await asyncio.wait([asking, playing], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:  # the time ran out in the environment's code, which may never return
            self.stopped_after = math.inf
            self._moves = None
            playing.cancel()
            raise
        finally:
            if not asking.cancel():
                self._asked = asking.result()
        if playing.done():
            playing.result()

    async def _play(self, url: str) -> None:
        self.stage = "started"
        started = time.monotonic()
        try:
            await self.worker.call("rollout", self.key, self.place, url)
        except rlexp.Fault as fault:
            raise rlexp.Fault(f"The rollout failed. {fault}") from None
        except asyncio.CancelledError:
            self.stopped_after = max(self.stopped_after, time.monotonic() - started)
            raise
        self.stage = "done"


def as_message(reply: Any) -> Json:
    """From a text, a dict or an object of OpenAI's client."""
    given = {"content": reply} if isinstance(reply, str) else plain(reply)
    if not (isinstance(given, dict) and given.keys() & {"content", "tool_calls", "role"}):
        raise rlexp.Fault(f"A reply is a text or a message in OpenAI's form, not {reply!r:.100}.")
    calls = {"tool_calls": given["tool_calls"]} if given.get("tool_calls") else {}
    return {"role": "assistant", "content": given.get("content") or ""} | calls
