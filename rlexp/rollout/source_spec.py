"""An environment of a run with all that goes with it, whether `env`, `sources` or `eval.envs` named it."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from rlexp.config.tree import Tree
from rlexp.core.components import Agent, Environment, Reward
from rlexp.core.errors import at
from rlexp.core.options import Derived, GroupSize, Options
from rlexp.core.records import Task
from rlexp.models.chat import ChatFormat
from rlexp.models.settings import SamplerSettings
from rlexp.rollout.runner import Runs
from rlexp.rollout.tasks import Tasks

# They send a task's prompt as it is.
PLAIN_AGENTS = ("default", "single_turn")


class EvalOptions(Options):
    """How one environment is evaluated. These are keys of `eval`, and of each entry of `eval.envs`."""

    tasks: Annotated[NonNegativeInt | Literal["all"], Derived] = 200
    """Held-out tasks in each evaluation: a number, `all`, or 0 for none. `rlexp eval` takes all."""
    samples: GroupSize = 1
    """Episodes of each task."""
    temperature: NonNegativeFloat | None = None
    """By default, the sampler's. 0 takes the likeliest token."""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """By default, the sampler's."""
    top_k: PositiveInt | None = None
    """By default, the sampler's."""
    max_tokens: PositiveInt | None = None
    """By default, the sampler's."""
    split: Literal["all", "held_out", "train"] = "all"
    """For `eval` and `rollout`: all of a benchmark's tasks, those that training holds out, or those it trains on."""

    @property
    def count(self) -> int | None:
        return None if self.tasks == "all" else self.tasks


class Share(Options):
    """A source's place in the mix."""

    weight: NonNegativeFloat = 1
    """Its part of the trained groups, against the other sources' weights."""
    min_share: float = Field(default=0, ge=0, le=1)
    """The least part that it gets, whatever the weights and whoever joins."""
    isolate: bool = False
    """Run its episodes in a process of their own, which is restarted when it dies."""
    max_tokens: PositiveInt | None = None
    """New tokens a call. By default, what it would have as the only environment."""


@dataclass(frozen=True, kw_only=True)
class SourceSpec:
    name: str
    env: Environment
    reward: Reward
    agent: Agent
    # The config nodes of those three.
    nodes: Tree
    # Where the config has it, for errors. Empty for `env` itself.
    place: str
    eval_options: EvalOptions
    # None if it is only evaluated.
    share: Share | None
    # The run's, before this source's own limits.
    run_sampler: SamplerSettings

    @property
    def sampler(self) -> SamplerSettings:
        limit = self.share and self.share.max_tokens
        return self.run_sampler.model_copy(update={"max_tokens": limit}) if limit else self.run_sampler

    @property
    def eval_sampler(self) -> SamplerSettings:
        own = self.eval_options.model_dump(include={"temperature", "top_p", "top_k", "max_tokens"}, exclude_none=True)
        return self.sampler.model_copy(update=own)

    @property
    def weights(self) -> dict[str, Any]:
        return self.share.model_dump(include={"weight", "min_share"}) if self.share else {}

    @property
    def is_isolated(self) -> bool:
        return bool(self.share and self.share.isolate)

    @property
    def has_plain_agent(self) -> bool:
        return self.nodes["agent"]["type"] in PLAIN_AGENTS

    def naming_it(self) -> AbstractContextManager[None]:
        """A user's mistake that is raised inside says which source it is about."""
        return at(self.place) if self.place else nullcontext()

    async def check(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            with self.naming_it(), at(task.origin or task.label):
                await self.env.check_task(task)
                await self.reward.check_task(task)

    def demonstration(self, task: Task) -> str | None:
        with at(task.origin or task.label):
            return self.env.demonstration(task)

    # A source that is not sampled, such as one of demonstrations, replaces the rest.

    @property
    def is_sampled(self) -> bool:
        """Whether the agent plays its training tasks, and the reward scores them."""
        return True

    def training_tasks(self, seed: int, held_out: list[Task], held_out_elsewhere: Sequence[Task]) -> Tasks:
        return Tasks(self.env, seed, held_out_elsewhere, held_out)

    def training_runner(self, sampled: Runs, chat: ChatFormat) -> Runs:
        return sampled

    def known_reply(self, task: Task) -> str | None:
        """To a training task. Another agent words its own prompts, to which a demonstration is no reply."""
        return self.demonstration(task) if self.has_plain_agent else None
