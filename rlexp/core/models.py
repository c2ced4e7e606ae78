"""The contracts of the two sides that hold a model: the sampler and the learner."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from pydantic import Field, field_validator

from rlexp.core.options import Options
from rlexp.core.placement import Place
from rlexp.core.records import Finish, Row, Top


class Model(Options):
    """The model to train."""

    name: str = Field(min_length=1)
    """A hub id, a model's folder, or the folder of an earlier run."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    chat_template: str = "auto"
    """`auto` is the model's own, `none` gives a base model plain text, and anything else is a Jinja file."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the template, as in {enable_thinking: false}."""
    tool_format: Literal["auto", "prompt"] = "auto"
    """`prompt` lists tools in the system prompt. `auto` does so only if the template has no known tool format."""

    @field_validator("chat_template", mode="before")
    @classmethod
    def _null_is_none(cls, value: Any) -> Any:
        return "none" if value in (None, "None") else value

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


@dataclass(frozen=True)
class StopTexts:
    texts: tuple[str, ...]
    decode: Callable[[list[int]], str]

    def reached(self, ids: list[int]) -> bool:
        """Asked after every token. A token is at least a byte, so only the last few can hold a new match."""
        tail = self.decode(ids[-1 - max(len(text.encode()) for text in self.texts) :])
        return any(text in tail for text in self.texts)

    def cut(self, reply: str, keep: bool) -> tuple[str, str]:
        """The reply up to the first of the texts, and that text."""
        start, text = min(((reply.index(text), text) for text in self.texts if text in reply), default=(len(reply), ""))
        return reply[:start] + (text if keep else ""), text


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt_ids: list[int]
    max_tokens: int
    # 0 takes the likeliest token.
    temperature: float
    stop_ids: frozenset[int]
    seed: int
    stop_texts: StopTexts | None = None
    # Only in evaluations.
    top_p: float | None = None
    top_k: int | None = None
    # Requests of one group have the same number, and so go to the server that has their prefix.
    group: int = 0

    def stop_in(self, ids: list[int]) -> int | None:
        """The length of a reply up to its first stop, which a server may have missed."""
        end = next((place for place, token in enumerate(ids, 1) if token in self.stop_ids), None)
        ids = ids[:end]
        texts = self.stop_texts
        if texts and any(text in texts.decode(ids) for text in texts.texts):
            return next((length for length in range(1, len(ids) + 1) if texts.reached(ids[:length])), len(ids))
        return end


@dataclass(frozen=True, kw_only=True)
class Completion:
    """`logprobs` are those of the distribution that was sampled, after temperature."""

    ids: list[int]
    logprobs: list[float]
    versions: list[int]
    finish: Finish


@dataclass(frozen=True)
class BroadcastLink:
    """Where a learner and one server's workers meet to broadcast weights."""

    host: str
    port: int
    receivers: int


class WeightSource(Protocol):
    """A learner's current weights, for a sampler that has a copy of its own."""

    async def write(self, folder: Path, as_loaded: bool = False) -> None:
        """As safetensors files, or as a PEFT adapter. The names are the starting checkpoint's, or transformers' own."""

    async def link(self, receivers: int) -> BroadcastLink: ...

    async def send(self, links: list[BroadcastLink]) -> None:
        """The receivers must be asked at the same time."""


@dataclass(frozen=True, kw_only=True)
class Weights:
    """What a learner publishes. It holds until the sampler is next paused."""

    version: int
    model: Model
    # None for a model that is not being trained: a sampler's own copy is then right.
    source: WeightSource | None
    # The live network, if the learner is in this process. For a remote back end, its service.
    handle: Any = None
    lora_rank: int = 0
    qlora: bool = False
    # The bytes that its source writes.
    size: int = 0
    bf16: bool = False
    # One for each rank.
    places: tuple[Place, ...] = (Place(),)


class Samples(Protocol):
    async def sample(self, request: Request) -> Completion: ...


@dataclass(frozen=True)
class TokenScores:
    """At temperature 1, for each scored token: its logprob, and the likeliest tokens in its place."""

    logprobs: list[float]
    top: list[Top]


class TokenScorer(Protocol):
    async def score(self, ids: list[int], start: int, top_k: int) -> TokenScores:
        """Of the tokens from `start` on, which is at least 1."""


class Sampler(Samples, Protocol):
    # The most tokens in a prompt and its reply, if that is below the model's own limit.
    context: int | None

    async def pause(self) -> None:
        """Comes before an update. A sampler that shares the learner's weights or devices stops until `resume`."""

    async def resume(self, weights: Weights) -> None: ...

    async def close(self) -> None: ...


class Learner(Protocol):
    async def step(self, rows: list[Row]) -> dict[str, float]:
        """One update, and its metrics. With no rows, only the schedule moves on."""

    async def logprobs(self, rows: list[Row]) -> list[list[float]]: ...

    async def publish(self, version: int) -> Weights: ...

    async def save(self, folder: Path) -> None: ...

    async def load(self, folder: Path) -> None: ...

    async def export(self, folder: Path) -> None:
        """Writes what transformers loads, with the tokenizer. The learner cannot train after it."""

    async def forget(self, folder: Path) -> None:
        """Deletes what a checkpoint holds elsewhere, before its folder goes."""
        return None

    async def close(self) -> None:
        return None
