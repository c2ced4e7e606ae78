"""One rollout's handle on the model. How a call is made is left to a subclass."""

import asyncio
import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from rlexp.core.chat_models import ChatModel, Reply, TooLong
from rlexp.core.components import Endpoint
from rlexp.core.errors import Fatal, Fault, Misconfigured, Unavailable
from rlexp.core.records import POLICY, Call, Charge, Message
from rlexp.core.scripted import Script, as_reply
from rlexp.core.seeds import derive_seed
from rlexp.models.chat import ChatFormat
from rlexp.models.settings import SamplerSettings
from rlexp.rollout.budget import Budget, LimitHit

# Where the server keeps the tokenizer to itself.
CHARS_A_TOKEN = 4


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """One request, in whichever API it came."""

    messages: list[Message] = field(default_factory=list)
    # In place of messages: text or token ids that go through no template.
    prompt: str | list[int] = ""
    tools: Sequence[Message] = ()
    may_call: bool = True
    role: str = POLICY
    stop: Sequence[str] = ()
    # These two bind only a role that is not trained.
    max_tokens: int | None = None
    temperature: float | None = None
    # The agent's own limit, which binds any role.
    cap: int | None = None
    # The entry of `models` that answers, in the policy's place.
    model: str | None = None


@dataclass(frozen=True)
class RoleModels:
    """The run's other models, and the roles that they play."""

    models: Mapping[str, ChatModel] = field(default_factory=dict)
    roles: Mapping[str, str] = field(default_factory=dict)


class Gateway(Protocol):
    async def admit(self, policy: "RolloutPolicy") -> Endpoint: ...

    def release(self, policy: "RolloutPolicy") -> None: ...


class Policies(Protocol):
    """What the policies of a runner share."""

    settings: SamplerSettings
    trained: Collection[str]
    gateway: Gateway | None

    def policy(self, budget: Budget, seed: int, group: int) -> "RolloutPolicy": ...


@dataclass(frozen=True)
class SamplingParams:
    """How one reply is sampled."""

    max_tokens: int
    temperature: float
    stops: tuple[str, ...]
    seed: int


class RolloutPolicy:
    # None where the server keeps the tokenizer to itself.
    format: ChatFormat | None = None
    script: Script | None = None
    role_models = RoleModels()

    def __init__(self, models: Policies, budget: Budget, seed: int) -> None:
        self.models = models
        self.budget = budget
        self._seed = seed
        self._started = 0
        self._closed = False
        self.calls: list[Call] = []
        self.ledger: list[Charge] = []
        # By the number of calls that had been made.
        self._observed: dict[int, list[Message]] = {}

    async def chat(
        self,
        messages: list[Message],
        *,
        tools: Sequence[Message] = (),
        role: str = POLICY,
        stop: Sequence[str] = (),
        max_tokens: int | None = None,
        model: str | None = None,
    ) -> Message:
        stops = [stop] if isinstance(stop, str) else stop
        ask = ChatRequest(messages=messages, tools=tools, role=role, stop=stops, cap=max_tokens, model=model)
        reply = (await self.ask(ask)).reply
        return copy.deepcopy(reply) if tools else dict(reply)

    def pieces(self, text: str, tokens: int) -> Iterator[str]:
        if self.format:
            return self.format.pieces(text, tokens)
        size = tokens * CHARS_A_TOKEN
        return (text[start : start + size] for start in range(0, len(text), size))

    def charge(self, name: str, *, dollars: float = 0, seconds: float = 0) -> None:
        self.ledger.append(Charge(name=name, dollars=dollars, seconds=seconds))

    def credit(self, reward: float) -> None:
        self.calls[-1] = replace(self.calls[-1], reward=self.calls[-1].reward + reward)

    def observe(self, messages: list[Message]) -> None:
        self._observed = {len(self.calls): messages}

    @property
    def last_observation(self) -> list[Message]:
        return self._observed.get(len(self.calls), [])

    async def endpoint(self) -> Endpoint:
        if self._closed or not self.models.gateway:
            raise Fault("This policy has no gateway, or its episode is over.")
        return await self.models.gateway.admit(self)

    def close(self) -> None:
        self._closed = True
        if self.models.gateway:
            self.models.gateway.release(self)

    @property
    def own_calls(self) -> list[Call]:
        """Without those of helpers, which have a role of their own that is not trained."""
        return [call for call in self.calls if call.role == POLICY or call.role in self.models.trained]

    async def ask(self, ask: ChatRequest) -> Call:
        try:
            if model := ask.model or self.role_models.roles.get(ask.role):
                return await self._delegate(ask, model)
            return await (self._recite(ask, self.script) if self.script else self._sample(ask))
        except (LimitHit, Fault):
            await asyncio.sleep(0)  # so that an agent which retries at once can still be cancelled
            raise

    async def _sample(self, ask: ChatRequest) -> Call:
        raise NotImplementedError

    async def _delegate(self, ask: ChatRequest, name: str) -> Call:
        """The call has no token ids, so no row can hold it."""
        self.budget.room(0, None)
        self._started += 1
        messages = copy.deepcopy(ask.messages)
        try:
            with self.budget.sampling(spare=TooLong):
                reply = await self._ask_other(name, ask, derive_seed(self._seed, self._started))
        except TooLong as error:  # the agent's doing, as with its own context
            self.budget.overflow = LimitHit("truncated", f"models.{name}: {error}", final=False)
            raise self.budget.overflow from None
        role = ask.role if ask.role != POLICY else name
        self.charge(role, dollars=reply.cost or 0, seconds=reply.seconds)
        call = Call(
            role=role,
            messages=messages,
            tools=ask.tools,
            text=reply.message["content"],
            reply=reply.message,
            finish=reply.finish,
            capped=reply.finish == "length",
            counted=(reply.prompt_tokens or 0, reply.reply_tokens or 0),
        )
        if not self._closed:
            self.calls.append(call)
        return call

    async def _ask_other(self, name: str, ask: ChatRequest, seed: int) -> Reply:
        if name not in self.role_models.models:
            raise Misconfigured(f"The agent calls the model `{name}`. Set models.{name}.name=MODEL.")
        limit = min(filter(None, (ask.cap, ask.max_tokens)), default=None)
        try:
            reply = await self.role_models.models[name].chat(
                ask.messages, tools=ask.tools, stop=ask.stop, max_tokens=limit, temperature=ask.temperature, seed=seed
            )
        except (Fatal, TooLong):
            raise
        except Fault as fault:
            raise Unavailable(f"models.{name} failed: {fault}") from fault
        if reply.cost is not None and None in (reply.prompt_tokens, reply.reply_tokens):
            raise Misconfigured(
                f"The server of models.{name} counts no tokens, so nothing has a cost. Unset its prices."
            )
        if reply.finish == "length" and not (limit or reply.message["content"] or reply.message.get("tool_calls")):
            raise Unavailable(f"models.{name} used up its tokens before it answered. Raise models.{name}.max_tokens.")
        return reply

    async def _recite(self, ask: ChatRequest, script: Script) -> Call:
        self.budget.room(0, None)
        with self.budget.sampling():
            reply = as_reply(await script(), len(self.calls))
        messages = copy.deepcopy(ask.messages)
        self.calls.append(Call(role=ask.role, messages=messages, tools=ask.tools, text=reply["content"], reply=reply))
        return self.calls[-1]

    def _params(self, ask: ChatRequest, room: int | None) -> SamplingParams:
        settings = self.models.settings
        free = ask.role not in self.models.trained
        self._started += 1
        return SamplingParams(
            min(filter(None, (settings.max_tokens, room, ask.cap, ask.max_tokens if free else None))),
            ask.temperature if free and ask.temperature is not None else settings.temperature,
            tuple(filter(None, (*settings.stop, *ask.stop))),
            derive_seed(self._seed, self._started),
        )
