"""verifiers 0.1.14 and 0.3.1, whose messages are objects."""

from contextlib import suppress
from typing import Any

import verifiers as vf

from rlexp_verifiers.shared import Json
from rlexp_verifiers.worker.states import StateAdapter


class Client(vf.OpenAIChatCompletionsClient):
    """Takes an empty reply as a reply. The library fails the rollout, by which a model could escape a bad score."""

    async def raise_from_native_response(self, response: Any) -> None:
        with suppress(vf.EmptyModelResponseError):
            await super().raise_from_native_response(response)

    async def from_native_response(self, response: Any) -> Any:
        parsed = await super().from_native_response(response)
        if parsed.message.content is None and not parsed.message.tool_calls:
            parsed.message.content = ""
        return parsed


class Reply(list):
    """A completion of one message, whose `str` is its text.

    A reward function that was written for messages as dicts often falls back on `str`, and would grade a repr.
    """

    def __str__(self) -> str:
        return str(self[0])


def _text(message: Any) -> str:
    return message.content if isinstance(message.content, str) and not message.tool_calls else repr(message)


vf.AssistantMessage.__str__ = _text


class Classic(StateAdapter):
    def client(self, url: str) -> Client:
        return Client(super().client(url))

    async def rollout(self, task: Json, url: str, seat: Json | None) -> Any:
        if isinstance(name := task.get("task"), str) and not name.lstrip().startswith("{"):
            task = {key: value for key, value in task.items() if key != "task"}  # a label, which these refuse
        return await super().rollout(task, url, seat)

    async def score(self, rollouts: list[Any]) -> list[Json]:
        for state in rollouts:
            if [type(message) for message in state.get("completion") or ()] == [vf.AssistantMessage]:
                state["completion"] = Reply(state["completion"])
        return await super().score(rollouts)

    async def free(self, rollout: Any) -> None:
        await self.env.rubric.cleanup(rollout)
