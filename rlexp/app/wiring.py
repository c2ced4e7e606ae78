"""Starts and stops the components that a command needs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass

from rlexp.app.eval_envs import EvalEnv
from rlexp.app.settings import Settings
from rlexp.app.sources import Trained
from rlexp.core.components import Agent, Clock, Component, Environment, Resources, Reward, offers_of
from rlexp.core.errors import Fault, UserError, at, describe
from rlexp.core.models import Samples
from rlexp.core.records import Split, Task
from rlexp.rollout.grader import Grader
from rlexp.rollout.policy import Gateway
from rlexp.rollout.runner import Runner, Runs
from rlexp.rollout.token_policy import Models
from rlexp.sampling.chat import ChatFormat
from rlexp.sampling.settings import SamplerSettings

log = logging.getLogger(__name__)

TEARDOWN_SECONDS = 40
# By environment and split.
Runners = dict[tuple[str, Split], Runs]


@dataclass(frozen=True)
class Stage:
    """An environment that is set up, with an agent of its own."""

    grader: Grader
    agent: Agent


@asynccontextmanager
async def open_grader(
    settings: Settings, clock: Clock, env: Environment, reward: Reward, agent: Agent | None = None
) -> AsyncIterator[Grader]:
    kits = agent.kits if agent else ()
    lent = {"sandbox": settings.sandbox, "models": settings.models, "retriever": settings.retriever}
    resources = Resources(env=env, clock=clock, kits=kits, **lent)  # type: ignore[arg-type]
    settings.models.check()
    if settings.retriever:
        settings.retriever.open()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(settings.sandbox.close)
        stack.push_async_callback(settings.models.close)
        for component in filter(None, (env, reward, agent)):
            stack.push_async_callback(_tear_down, component)
            await component.setup(resources)
        yield Grader(env, reward, agent.concurrency if agent else None, settings.models)


async def _tear_down(component: Component) -> None:
    """Only warns: the work is saved by now, and an error here would hide why the command ended."""
    limit, name = asyncio.timeout(TEARDOWN_SECONDS), type(component).__name__
    try:
        async with limit:
            await component.teardown()
    except Exception as error:
        how = f"was cut short after {TEARDOWN_SECONDS:g} s." if limit.expired() else f"failed: {describe(error)}"
        log.warning("The teardown of %s %s", name, how)


async def check_tasks(env: Environment, reward: Reward, tasks: Iterable[Task]) -> None:
    for task in tasks:
        with at(task.origin or task.label):
            await env.check_task(task)
            await reward.check_task(task)


async def check_agent(stage: Stage, task: Task, may_open: bool) -> None:
    """Finds before the model loads what the first episode would. Only a dry run opens a state for that."""
    env = stage.grader.env
    if env.offers is None and not may_open:
        return
    try:
        async with stage.grader.state(task) if env.offers is None else nullcontext() as state:
            offers = offers_of(env, task, state)
    except (UserError, Fault):
        raise
    except Exception as error:
        raise UserError(f"The environment failed to open {task.label}: {describe(error)}") from error
    if misfit := stage.agent.misfit(offers):
        raise UserError(misfit)


def train_sampler(settings: Settings, owner: EvalEnv) -> SamplerSettings:
    limit = owner.share.max_tokens if isinstance(owner, Trained) else None
    return settings.sampler.model_copy(update={"max_tokens": limit}) if limit else settings.sampler


def eval_sampler(settings: Settings, owner: EvalEnv) -> SamplerSettings:
    own = owner.sampling.model_dump(include={"temperature", "max_tokens"}, exclude_none=True)
    return train_sampler(settings, owner).model_copy(update=own)


def owners(settings: Settings) -> list[EvalEnv]:
    """Every environment that a run opens. The trained ones come first."""
    trained = [source for source in settings.sources if not source.is_remote or settings.run.command != "train"]
    return [*trained * (not settings.run.eval.only_envs), *settings.eval_envs]


def blamed(settings: Settings, owner: EvalEnv) -> AbstractContextManager[None]:
    if isinstance(owner, Trained):
        return at(f"sources.{owner.name}") if settings.run.sources else nullcontext()
    return at(f"eval.envs ({owner.name}, whose env.* options go in its entry)")


async def open_stages(
    settings: Settings, clock: Clock, stack: AsyncExitStack, only: Collection[str] | None = None
) -> dict[str, Stage]:
    stages = {}
    for owner in (owner for owner in owners(settings) if only is None or owner.name in only):
        agent = owner.agent or type(settings.agent).model_validate(dict(settings.agent))
        with blamed(settings, owner):
            grader = await stack.enter_async_context(open_grader(settings, clock, owner.env, owner.reward, agent))
        stages[owner.name] = Stage(grader, agent)
    return stages


def open_gateway(settings: Settings, stack: AsyncExitStack) -> Gateway:
    from rlexp.serving import gateway  # aiohttp is slow to import

    opened = gateway.Gateway(settings.run.gateway)
    stack.push_async_callback(opened.close)
    return opened


def make_runners(
    settings: Settings, stages: dict[str, Stage], sampler: Samples, chat: ChatFormat, stack: AsyncExitStack
) -> Runners:
    gateway = open_gateway(settings, stack)

    def runner(name: str, options: SamplerSettings) -> Runs:
        models = Models(sampler, chat, options, settings.trainer.roles, gateway)
        return Runner(name, stages[name].grader, stages[name].agent, models)

    opened = [owner for owner in owners(settings) if owner.name in stages]
    runners: Runners = {(o.name, "eval"): runner(o.name, eval_sampler(settings, o)) for o in opened}
    return runners | {(o.name, "train"): runner(o.name, train_sampler(settings, o)) for o in opened}
