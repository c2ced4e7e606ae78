"""The model that plays: an endpoint, or weights that are loaded for a sampler and never change."""

import math
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rlexp.core.chat_models import Usage
from rlexp.core.errors import at
from rlexp.core.machine import visible_gpus
from rlexp.core.models import Completion, Model, Request, Samples, Weights
from rlexp.core.placement import Cluster, Place
from rlexp.core.records import Task
from rlexp.core.waiting import deadline
from rlexp.jobs.export import write_weights
from rlexp.jobs.gateway import open_gateway
from rlexp.models.chat import ChatFormat
from rlexp.models.endpoint.client import ChatEndpoint
from rlexp.models.endpoint.settings import OpenAI
from rlexp.models.settings import SamplerSettings, Site
from rlexp.plan.paths import is_checkpoint
from rlexp.plan.settings import Settings
from rlexp.rollout.chat_policy import ChatPolicies
from rlexp.rollout.policy import Policies
from rlexp.rollout.token_policy import TokenPolicies
from rlexp.runs.folder import read_config
from rlexp.runtime.store import Store, key_for

MakePolicies = Callable[[SamplerSettings], Policies]


@dataclass
class Journalled:
    """A sampler that gives a request of an earlier try its earlier reply."""

    sampler: Samples
    journal: Store
    usage: Usage

    async def sample(self, request: Request) -> Completion:
        key = key_for(request.seed, request.prompt_ids, request.max_tokens)
        if known := self.journal.get(key):
            return Completion(**known["completion"])
        completion = await self.sampler.sample(request)
        counts = {"prompt_tokens": len(request.prompt_ids), "reply_tokens": len(completion.ids), "cost": None}
        self.journal.put(key, counts | {"completion": asdict(completion)})
        self.usage.add(len(request.prompt_ids), len(completion.ids))
        return completion


@dataclass
class EvaluatedModel:
    """Building it checks all that can be checked without weights or a request."""

    settings: Settings
    needed: bool
    usage: Usage = field(default_factory=Usage)
    _endpoint: ChatEndpoint | None = None
    _chat: ChatFormat | None = None

    def __post_init__(self) -> None:
        settings = self.settings
        self.sampler = settings.sampler
        self._gpus = 0
        if not self.needed:
            return
        if isinstance(self.sampler, OpenAI):
            self._endpoint = ChatEndpoint(self.sampler.served(settings.model.name), "sampler")
            self._endpoint.usage = self.usage
            return self._endpoint.check()
        gpus = settings.backend.gpus_of(len(visible_gpus()))
        self.sampler, self._gpus = settings.sampler.pick(gpus)[0].alone(gpus)
        self.sampler.check()
        self._chat = ChatFormat(self._text_side())

    def __str__(self) -> str:
        if not self.needed:
            return f"agent={self.settings.tree['agent']['type']}, with no model"
        return self.settings.model.name + (f" at {self.sampler.base_url}" if isinstance(self.sampler, OpenAI) else "")

    def lanes(self, group_size: int) -> int:
        """Enough groups to keep the sampler busy while others are scored. More would queue, on the clock."""
        return math.ceil(2 * self.sampler.capacity / group_size)

    def check_prompt(self, task: Task) -> None:
        if self._chat:
            with at(task.origin or task.label):
                self._chat.render(task.messages)

    async def open(self, folder: Path, run_id: str, journal: Store, stack: AsyncExitStack) -> MakePolicies:
        settings = self.settings
        endpoint = self._endpoint
        chat = self._chat
        shared = settings.trainer.roles, open_gateway(settings.run.gateway, stack)
        if endpoint:
            endpoint.journal = journal
            stack.push_async_callback(endpoint.close)
        if not chat:
            return lambda options: ChatPolicies(endpoint, options, *shared)
        journalled = Journalled((await self.open_sampler(folder, run_id, stack))[0], journal, self.usage)
        return lambda options: TokenPolicies(journalled, chat, options, *shared)

    async def open_sampler(self, folder: Path, run_id: str, stack: AsyncExitStack) -> tuple[Samples, ChatFormat]:
        settings = self.settings
        chat = self._chat
        assert chat
        cluster = await stack.enter_async_context(settings.runtime.open())
        async with deadline(settings.backend.timeout, "Loading the model", "backend.timeout"):
            weights = await self._weights(cluster, stack)
            sampler = await self.sampler.open(weights, Site(cluster=cluster, folder=folder, run_id=run_id))
        stack.push_async_callback(sampler.close)
        self.loaded = weights.model
        chat.limit_context(sampler.context)
        return sampler, chat

    def _text_side(self) -> Model:
        """A checkpoint has no tokenizer: it is that of the model which its run started from."""
        model = self.settings.model
        if not is_checkpoint(model.name):
            return model
        saved = Model(**read_config(Path(model.name).parents[1])["model"])
        return saved.model_copy(update=model.model_dump(exclude_defaults=True, exclude={"name"}))

    async def _weights(self, cluster: Cluster, stack: AsyncExitStack) -> Weights:
        model = self.settings.model
        if is_checkpoint(model.name):
            plain = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
            await write_weights(Path(model.name), plain)
            model = self._text_side().model_copy(update={"name": str(plain), "revision": None})
        bf16 = self.settings.backend.uses_bf16(bool(self._gpus or self.sampler.own_gpus))
        place = cluster.here(min(1, self._gpus)) or Place()
        return Weights(version=0, model=model, source=None, bf16=bf16, places=(place,))
