"""An entry of `models` with no `base_url`: a frozen model in this process, loaded when it is first called."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from rlexp.core.chat_models import Reply, TooLong, Usage, cost_of
from rlexp.core.components import Environment
from rlexp.core.errors import Misconfigured, UserError
from rlexp.core.machine import visible_gpus
from rlexp.core.models import Model, TokenScorer, TokenScores, Weights
from rlexp.core.records import Message
from rlexp.core.waiting import deadline, off_the_clock
from rlexp.models.adapters import stamp
from rlexp.models.chat import ChatFormat, plain_if_base
from rlexp.models.compute import compute
from rlexp.models.settings import LocalOptions
from rlexp.rollout.budget import Budget, LimitHit
from rlexp.rollout.policy import ChatRequest
from rlexp.rollout.token_policy import TokenPolicies

if TYPE_CHECKING:
    from rlexp.models.local import LocalSampler


class FrozenOptions(Model):
    """Another model that a run loads itself, such as a teacher."""

    device: Literal["auto", "cpu"] = "auto"
    """`auto` is the first GPU, in bf16, if there is one."""
    max_tokens: PositiveInt = 1024
    """New tokens a call, unless its caller asks otherwise."""
    temperature: NonNegativeFloat = 0
    input_price: NonNegativeFloat | None = None
    """Of a million prompt tokens, for the cost total."""
    output_price: NonNegativeFloat | None = None
    """Of a million reply tokens."""
    timeout: PositiveFloat = 3600
    """Seconds that loading it, or scoring one step, may take."""


class FrozenModel:
    def __init__(self, options: FrozenOptions, place: str) -> None:
        self.usage = Usage()
        self._options = options
        self._place = place
        self._loading: asyncio.Task[tuple[LocalSampler, TokenScorer]] | None = None

    @property
    def identity(self) -> str:
        files = stamp(self._options.name)
        return self._options.model_dump_json(exclude={"device", "timeout"}) + (str(files) if files else "")

    @property
    def prices(self) -> FrozenOptions:
        return self._options

    @property
    def text_side(self) -> Model:
        return Model(**self._options.model_dump(include=set(Model.model_fields)))

    @cached_property
    def _chat(self) -> ChatFormat:
        try:
            return ChatFormat(plain_if_base(self.text_side))
        except UserError as error:
            raise self._unusable(error) from None

    def _unusable(self, error: UserError) -> Misconfigured:
        cause = str(error).replace("model.", f"{self._place}.")
        return Misconfigured(f"{cause} For a model that a server has, set {self._place}.base_url.")

    def check(self) -> None:
        assert self._chat

    async def chat(
        self,
        messages: list[Message],
        *,
        tools: Sequence[Message] = (),
        stop: Sequence[str] = (),
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
    ) -> Reply:
        heat = self._options.temperature if temperature is None else temperature
        settings = LocalOptions(max_tokens=max_tokens or self._options.max_tokens, temperature=heat)
        with off_the_clock():
            models = TokenPolicies((await self._load())[0], self._chat, settings)
            policy = models.policy(Budget(Environment(), 1), secrets.randbits(32) if seed is None else seed, 0)
            started = time.perf_counter()
            try:
                call = await policy.ask(ChatRequest(messages=messages, tools=tools, stop=stop))
            except LimitHit as hit:
                raise TooLong(f"{self._place}: {hit}") from None
        counts = call.prompt_tokens, call.tokens
        self.usage.add(*counts, cost := cost_of(self._options, *counts))
        return Reply(
            message=call.reply,
            finish=call.finish,
            prompt_tokens=counts[0],
            reply_tokens=counts[1],
            cost=cost,
            seconds=time.perf_counter() - started,
        )

    async def score(self, ids: list[int], start: int, top_k: int) -> TokenScores:
        scorer = (await self._load())[1]
        self.usage.add(len(ids), 0)
        async with deadline(self._options.timeout, f"Scoring with {self._place}", f"{self._place}.timeout"):
            return await scorer.score(ids, start, top_k)

    async def close(self) -> None:
        loading = self._loading
        self._loading = None
        if loading and not loading.cancel() and not loading.cancelled() and not loading.exception():
            await loading.result()[0].close()

    async def _load(self) -> "tuple[LocalSampler, TokenScorer]":
        self._loading = self._loading or asyncio.create_task(self._open())
        return await asyncio.shield(self._loading)

    async def _open(self) -> "tuple[LocalSampler, TokenScorer]":
        from rlexp.models.loading import load_frozen
        from rlexp.models.local import LocalSampler
        from rlexp.models.network import Network
        from rlexp.models.scoring import LocalScorer

        gpu = self._options.device == "auto" and bool(visible_gpus())
        model = self.text_side
        try:
            async with deadline(self._options.timeout, f"Loading {self._place}", f"{self._place}.timeout"):
                network = await compute(lambda: Network(load_frozen(model, gpu, gpu), gpu), "loading", "its size")
        except UserError as error:
            raise self._unusable(error) from None
        return LocalSampler(LocalOptions(), Weights(version=0, model=model, source=None, handle=network)), LocalScorer(
            network
        )
