"""The policy over a chat endpoint. It has no token ids, so nothing can be trained on its calls."""

import copy
import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from rlexp.core.chat_models import Reply, TooLong
from rlexp.core.errors import Fault, UserError
from rlexp.core.records import MALFORMED, POLICY, Call, Message
from rlexp.models.endpoint.client import ChatEndpoint
from rlexp.models.settings import SamplerSettings
from rlexp.rollout.budget import Budget, LimitHit
from rlexp.rollout.policy import ChatRequest, Gateway, RolloutPolicy


@dataclass
class ChatPolicies:
    # None for an agent that calls no model.
    endpoint: ChatEndpoint | None
    settings: SamplerSettings
    trained: Collection[str] = (POLICY,)
    gateway: Gateway | None = None

    def policy(self, budget: Budget, seed: int, group: int) -> "ChatPolicy":
        return ChatPolicy(self, budget, seed)


class ChatPolicy(RolloutPolicy):
    models: ChatPolicies

    async def _sample(self, ask: ChatRequest) -> Call:
        if ask.prompt:
            raise UserError("sampler=openai takes messages, and no plain prompt. Use the chat API, or sampler=auto.")
        messages = list(map(_acceptable, copy.deepcopy(ask.messages)))
        reply = await self._reply(ask, messages)
        self.budget.spend(reply.reply_tokens or 0)
        thought = reply.message.get("reasoning_content")
        text = reply.message["content"]
        call = Call(
            role=ask.role,
            messages=messages,
            tools=ask.tools,
            text=f"<think>\n{thought.strip()}\n</think>\n\n{text.lstrip()}" if thought else text,
            reply=_checked(reply.message),
            finish=reply.finish,
            capped=reply.finish == "length" and 0 < (ask.cap or 0) <= self.models.settings.max_tokens,
            counted=(reply.prompt_tokens or 0, reply.reply_tokens or 0),
        )
        if not self._closed:
            self.calls.append(call)
        return call

    async def _reply(self, ask: ChatRequest, messages: list[Message]) -> Reply:
        # Only the server can count a prompt. It is at least as long as the conversation that it continues.
        known = (sum(call.counted) for call in self.calls[-1:] if messages[: len(call.messages)] == call.messages)
        params = self._params(ask, self.budget.room(next(known, 0), None))
        # A server drops the stop text, and does not say which it met. To keep it, the reply is cut here.
        kept = params.stops if self.models.settings.keep_stop and not ask.stop else ()
        with self.budget.sampling():
            if not self.models.endpoint:
                raise Fault("The agent said that it calls no model, and none is loaded.")
            try:
                reply = await self.models.endpoint.chat(
                    messages,
                    tools=ask.tools,
                    may_call=ask.may_call,
                    stop=() if kept else params.stops,
                    max_tokens=params.max_tokens,
                    temperature=params.temperature,
                    seed=params.seed,
                    top_p=self.models.settings.top_p,
                    top_k=self.models.settings.top_k,
                )
                return _cut(reply, kept)
            except TooLong as error:
                self.budget.overflow = overflow = LimitHit("truncated", str(error), final=False)
        raise overflow


def _cut(reply: Reply, stops: tuple[str, ...]) -> Reply:
    text = reply.message["content"]
    if not (found := [(text.index(stop), stop) for stop in stops if stop in text]):
        return reply
    start, stop = min(found)
    return replace(reply, message=reply.message | {"content": text[:start] + stop}, finish="stop")


def _checked(message: Message) -> Message:
    """A malformed call goes back to the model as an error, as it does with a sampler."""
    for call in message.get("tool_calls", ()):
        with suppress(ValueError, RecursionError):
            if isinstance(json.loads(call["function"]["arguments"]), dict):
                continue
        written = json.dumps([one["function"] for one in message["tool_calls"]], ensure_ascii=False)
        content = f"{message['content']}\n{written}".strip()
        return {"role": "assistant", "content": content, "tool_error": "the arguments are not a JSON object"}
    return message


def _acceptable(message: Message) -> Message:
    """Servers refuse a tool's result that follows no call, and keys that they do not know."""
    if message.get("tool_call_id") == MALFORMED:
        return {"role": "user", "content": message["content"]}
    return {key: value for key, value in message.items() if key != "tool_error"}
