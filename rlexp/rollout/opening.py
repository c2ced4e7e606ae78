"""Sets a run's sources up, and gives each its runners."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rlexp.core.components import Agent, Clock, Component, Resources, offers_of
from rlexp.core.errors import Fault, UserError, describe
from rlexp.core.records import Split, Task
from rlexp.core.sandbox import Sandbox
from rlexp.rollout.grader import Grader
from rlexp.rollout.other_models import OtherModels
from rlexp.rollout.policy import Policies
from rlexp.rollout.runner import Runner, Runs
from rlexp.rollout.source_spec import SourceSpec
from rlexp.rollout.token_policy import TokenPolicies

if TYPE_CHECKING:
    from rlexp.envs.retrieval.retriever import Searcher

log = logging.getLogger(__name__)

TEARDOWN_SECONDS = 40
# By source and split.
Runners = dict[tuple[str, Split], Runs]


@dataclass(frozen=True)
class Shared:
    """What all of a run's components use together."""

    sandbox: Sandbox
    models: OtherModels
    retriever: "Searcher | None"
    clock: Clock


@dataclass(frozen=True)
class OpenSource:
    name: str
    grader: Grader
    agent: Agent

    def runner(self, policies: Policies) -> Runner:
        return Runner(self.name, self.grader, self.agent, policies)

    async def check_agent(self, task: Task, may_open: bool) -> None:
        """Finds before the model loads what the first episode would. Only a dry run opens a state for that."""
        env = self.grader.env
        if env.offers is None and not may_open:
            return
        try:
            async with self.grader.state(task) if env.offers is None else nullcontext() as state:
                offers = offers_of(env, task, state)
        except (UserError, Fault):
            raise
        except Exception as error:
            raise UserError(f"The environment failed to open {task.label}: {describe(error)}") from error
        if misfit := self.agent.misfit(offers):
            raise UserError(misfit)


async def open_sources(specs: Iterable[SourceSpec], shared: Shared, stack: AsyncExitStack) -> dict[str, OpenSource]:
    return {spec.name: await open_source(spec, shared, stack) for spec in specs}


async def open_source(spec: SourceSpec, shared: Shared, stack: AsyncExitStack, with_agent: bool = True) -> OpenSource:
    agent = type(spec.agent).model_validate(dict(spec.agent)) if with_agent else Agent()  # a new one each time
    resources = Resources(env=spec.env, kits=agent.kits, **vars(shared))
    with spec.naming_it():
        shared.models.check()
        if shared.retriever:
            shared.retriever.open()
        stack.push_async_callback(shared.sandbox.close)
        stack.push_async_callback(shared.models.close)
        for component in (spec.env, spec.reward, agent):
            stack.push_async_callback(_tear_down, component)
            await component.setup(resources)
        return OpenSource(spec.name, Grader(spec.env, spec.reward, agent.concurrency, shared.models), agent)


async def _tear_down(component: Component) -> None:
    """Only warns: the work is saved by now, and an error here would hide why the command ended."""
    limit = asyncio.timeout(TEARDOWN_SECONDS)
    name = type(component).__name__
    try:
        async with limit:
            await component.teardown()
    except Exception as error:
        how = f"was cut short after {TEARDOWN_SECONDS:g} s." if limit.expired() else f"failed: {describe(error)}"
        log.warning("The teardown of %s %s", name, how)


def make_runners(specs: Iterable[SourceSpec], opened: dict[str, OpenSource], policies: TokenPolicies) -> Runners:
    """Each samples with its own source's limits."""
    runners: Runners = {}
    for spec in specs:
        runners[spec.name, "train"] = opened[spec.name].runner(replace(policies, settings=spec.sampler))
        runners[spec.name, "eval"] = opened[spec.name].runner(replace(policies, settings=spec.eval_sampler))
    return runners
