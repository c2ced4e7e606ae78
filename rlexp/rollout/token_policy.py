"""Messages in, a message out, over a sampler that deals in token ids."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rlexp.core.models import Request, Samples, StopTexts
from rlexp.core.records import POLICY, Call, Message, split_thought
from rlexp.core.seeds import digest
from rlexp.models.chat import ChatFormat, opens_thinking
from rlexp.models.settings import SamplerSettings
from rlexp.models.tool_calls import Malformed
from rlexp.rollout.budget import Budget
from rlexp.rollout.history import Context, History
from rlexp.rollout.policy import ChatRequest, Gateway, RolloutPolicy

# More characters than this for each token of the context are refused without being tokenized.
MAX_CHARS_A_TOKEN = 32


@dataclass
class TokenPolicies:
    sampler: Samples
    chat: ChatFormat
    settings: SamplerSettings
    trained: Collection[str] = (POLICY,)
    gateway: Gateway | None = None

    def policy(self, budget: Budget, seed: int, group: int) -> "TokenPolicy":
        return TokenPolicy(self, budget, seed, group)


class TokenPolicy(RolloutPolicy):
    models: TokenPolicies

    def __init__(self, models: TokenPolicies, budget: Budget, seed: int, group: int = 0) -> None:
        super().__init__(models, budget, seed)
        self.format = models.chat
        self._group = group
        self._history = History(models.chat)

    async def _sample(self, ask: ChatRequest) -> Call:
        context = self.context(ask)
        room = self.budget.room(len(context.ids), self.models.chat.context)
        request = self._request(ask, context, room)
        with self.budget.sampling():
            completion = await self.models.sampler.sample(request)
        self.budget.spend(len(ids := completion.ids))
        text = self.models.chat.decode(ids[:-1] if ids and ids[-1] in request.stop_ids else ids)
        stopped_by = ""
        if request.stop_texts:
            text, stopped_by = request.stop_texts.cut(text, self.models.settings.keep_stop and not ask.stop)
        call = Call(
            role=ask.role,
            messages=context.messages,
            tools=context.tools,
            text=text,
            reply={"role": "assistant", "content": text},
            stopped_by=stopped_by,
            capped=completion.finish == "length" and len(ids) == ask.cap,
            special=self.models.chat.special_in(ids[:-1] if completion.finish == "stop" else ids),
            prompt_ids=context.ids,
            starts_in_thought=opens_thinking(context.text),
            temperature=request.temperature,
            **vars(completion),
        )
        if ask.tools and ask.may_call and call.finish == "stop":
            call.reply.update(self._tool_calls(call, ask.tools, request.seed))
        if not self._closed:  # a call that an agent left behind is no part of the episode
            self._history.add(context, call)
            self.calls.append(call)
        return call

    def context(self, ask: ChatRequest) -> Context:
        chat = self.models.chat
        size = len(ask.prompt) + sum(len(message.get("content") or "") for message in ask.messages)
        if chat.context and size > chat.context * MAX_CHARS_A_TOKEN:
            self.budget.room(size // MAX_CHARS_A_TOKEN, chat.context)
        if not isinstance(ask.prompt, str):
            text = chat.decode(ask.prompt)
            return Context(ids=ask.prompt, text=text, messages=[{"role": "user", "content": text}])
        if ask.prompt:
            return self._history.of_text(ask.prompt, ask.role)
        return self._history.of_messages(ask.messages, ask.tools, ask.role)

    def _request(self, ask: ChatRequest, context: Context, room: int | None) -> Request:
        params = self._params(ask, room)
        return Request(
            prompt_ids=context.ids,
            max_tokens=params.max_tokens,
            temperature=params.temperature,
            stop_ids=self.models.chat.stop_ids,
            seed=params.seed,
            stop_texts=StopTexts(params.stops, self.models.chat.decode) if params.stops else None,
            top_p=self.models.settings.top_p,
            top_k=self.models.settings.top_k,
            group=self._group,
        )

    def _tool_calls(self, call: Call, tools: Sequence[Message], seed: int) -> Message:
        """A call that is only thought about is not made."""
        thought, rest = split_thought(call.text, call.starts_in_thought)
        try:
            prose, found = self.models.chat.template.parser(rest, tools)
        except Malformed as error:
            return {"tool_error": str(error)}
        calls = [
            {
                "id": digest(seed, place)[:9],  # Mistral's templates insist on this length
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
            }
            for place, (name, arguments) in enumerate(found)
        ]
        return {"content": f"{thought}\n\n{prose}".strip(), "tool_calls": calls} if calls else {}
