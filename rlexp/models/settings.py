"""The `sampler` config group. Importing it does not import torch."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from rlexp.core.models import Model, Sampler, Weights
from rlexp.core.options import Derived, Options
from rlexp.core.placement import Cluster

IN_MEMORY = Path("/dev/shm")
# Beyond one for each place in its batch, the local sampler keeps so many recurrent states of forks and ended replies.
SPARE_STATES = 32


@dataclass(frozen=True, kw_only=True)
class Site:
    """What a run lends to its sampler."""

    cluster: Cluster
    folder: Path
    run_id: str

    def scratch(self, size: int, parent: Path | str | None = None) -> Path:
        """For weights on their way to a sampler. A resume finds, and so clears, what a killed run left."""
        name = f".rlexp-{self.run_id}"
        if parent or self.cluster.here(0) is None:
            return Path(parent or self.folder, name).absolute()
        shutil.rmtree(IN_MEMORY / name, ignore_errors=True)
        has_room = os.access(IN_MEMORY, os.W_OK) and shutil.disk_usage(IN_MEMORY).free > 4 * size
        return Path(IN_MEMORY if has_room else gettempdir(), name).absolute()


@dataclass(frozen=True, kw_only=True)
class ServerShare:
    """A vLLM that the run starts on GPUs."""

    # None to take what the resting learner leaves.
    share: float | None
    tensor_parallel: int
    # None if vLLM fits it to the cache.
    context: int | None
    colocated: bool
    sleeps: bool


class SamplerSettings(Options):
    max_tokens: Annotated[PositiveInt, Derived] = 512
    """New tokens a call."""
    temperature: float = Field(default=1.0, ge=0)
    """Logits are divided by it, in the sampler and in the learner. 0, outside training, takes the likeliest token."""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """Outside training: sample from the likeliest tokens that together have this probability."""
    top_k: PositiveInt | None = None
    """Outside training: sample from so many of the likeliest tokens. It acts before `top_p`."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Texts that end a reply, besides the model's end tokens."""
    keep_stop: bool = False
    """Leave such a text in the response. Its tokens are trained either way."""
    timeout: PositiveFloat = 600
    """Seconds that the sampler may go without producing a token; for vLLM, without finishing a reply."""

    # Whether its logprobs are the learner's own, up to rounding.
    exact: ClassVar[bool] = False
    gives_ids: ClassVar[bool] = True
    # Whether it works only with the back end that names it.
    of_backend: ClassVar[bool] = False
    # Its name in a sentence, if that is not its type.
    label: ClassVar[str] = ""

    @property
    def capacity(self) -> int:
        """About how many requests it works on at once."""
        return 128

    @field_validator("stop", mode="before")
    @classmethod
    def _one_is_a_list(cls, texts: Any) -> Any:
        return [texts.replace("\\n", "\n")] if isinstance(texts, str) else texts

    def pick(self, learner_gpus: int) -> tuple["SamplerSettings", str]:
        """The sampler to use, and why if there was a choice."""
        return self, ""

    def alone(self, gpus: int) -> tuple["SamplerSettings", int]:
        """For a command that has no learner, and so these GPUs to spare. Also gives those that it still needs here."""
        return self, gpus

    @property
    def own_gpus(self) -> int:
        """Besides the learner's."""
        return 0

    @property
    def gpus_together(self) -> int:
        """How many must be on one node."""
        return 1

    @property
    def outside_urls(self) -> list[str]:
        """Of the servers that it uses and does not start."""
        return []

    @property
    def cached_tokens(self) -> int | None:
        """Whose keys and values it keeps beside the learner's weights."""
        return None

    def server(self) -> ServerShare | None:
        """What a server that it starts takes of a GPU."""
        return None

    def taking(self, share: float) -> "SamplerSettings":
        """With that share of each GPU for its server."""
        return self

    def where(self, learner_gpus: int) -> str:
        return "in the driver"

    def check(self) -> None:
        """Raises `UserError` if this sampler cannot work here."""

    def check_beside(self, learner_gpus: int) -> None:
        """The same, for sharing a learner's GPUs."""

    async def check_outside(self, url: str, model: Model, lora_rank: int) -> None:
        """The same, for one of `outside_urls`."""

    async def open(self, weights: Weights, site: Site) -> Sampler:
        raise NotImplementedError


class LocalOptions(SamplerSettings):
    """Those of `sampler=local`."""

    max_batch: PositiveInt = 128
    """Sequences decoded together. The rest wait, and join as others finish."""
    cache_tokens: Annotated[PositiveInt, Derived] = 32768
    """Tokens whose keys and values are kept. One sequence always runs, even if it is longer."""
    share_prefixes: bool = True
    """Compute a shared prefix once, if the model's attention can take a tree."""

    exact: ClassVar[bool] = True
    label: ClassVar[str] = "local"

    @property
    def capacity(self) -> int:
        return self.max_batch

    @property
    def cached_tokens(self) -> int:
        return self.cache_tokens
