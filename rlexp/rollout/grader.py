"""Opens an episode's state, lets something act in it, and scores the outcome."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from rlexp.core.chat_models import ChatModel
from rlexp.core.components import Environment, Reward
from rlexp.core.errors import Fatal, Fault, Unavailable, UserError, describe
from rlexp.core.records import LIMITED, Episode, Group, Score, Status, Task
from rlexp.core.waiting import deadline, off_the_clock
from rlexp.rewards.calling import score_episode, score_group

Act = Callable[[Episode], Awaitable[None]]


class Grader:
    """`concurrency` is the agent's cap on open episodes."""

    def __init__(
        self, env: Environment, reward: Reward, concurrency: int | None = None, models: Mapping[str, ChatModel] = {}
    ) -> None:
        if inspect.isasyncgenfunction(env.open) or inspect.isgeneratorfunction(inspect.unwrap(env.open)):
            raise UserError(f"{type(env).__name__}.open must be `async def`, under @contextlib.asynccontextmanager.")
        self.env = env
        self._reward = reward
        self.models = models
        self._slots = asyncio.Semaphore(reward.concurrency)  # a deadline starts once a slot is held
        cap = min(filter(None, (env.concurrency, concurrency)), default=None)
        self._open = asyncio.Semaphore(cap) if cap else nullcontext()

    @property
    def scores_groups(self) -> bool:
        return self._reward.defines("score_group")

    def prepare(self, group: Group) -> None:
        tasks = self.env.prepare_group([episode.task for episode in group.episodes])
        for episode, task in zip(group.episodes, tasks, strict=True):
            episode.task = task

    async def episode(self, episode: Episode, act: Act | None = None) -> None:
        try:
            async with self._open, self.state(episode.task) as episode.state:
                try:
                    if act:
                        await act(episode)
                    await self._score(episode)
                except Fatal:
                    raise
                except Exception as error:  # recorded here, so that a failing clean-up cannot hide it
                    episode.fail(describe(error), _status(error))
        except Fatal:
            raise
        except Exception as error:
            episode.fail(f"The environment failed on {episode.task.label}: {describe(error)}", _status(error))
        finally:
            episode.state = None

    def state(self, task: Task) -> AbstractAsyncContextManager[Any]:
        return self._opened(task) if self.env.defines("open") else nullcontext()

    @asynccontextmanager
    async def _opened(self, task: Task) -> AsyncIterator[Any]:
        limit = deadline(self.env.setup_timeout, "Its set-up and teardown", "env.setup_timeout")
        async with limit, self.env.open(task) as state:
            with off_the_clock():
                yield state

    def _forfeits(self, episode: Episode) -> bool:
        graded = self._reward.grades_cut_off if self.env.on_limit == "auto" else self.env.on_limit == "score"
        return episode.status in LIMITED and not graded

    async def _score(self, episode: Episode) -> None:
        if self._forfeits(episode):
            episode.score = Score(value=await self._forfeit(episode), correct=False, reason=episode.ending)
        elif not episode.error:
            async with self._slots:
                episode.score = await score_episode(self._reward, episode)

    async def _forfeit(self, episode: Episode) -> float:
        """0, or what the reward gives a wrong reply if that is less. Otherwise it would pay to run on."""
        if self._reward.can_be_negative and not episode.error:
            async with self._slots:
                for response in (episode.response, ""):  # the first may be right
                    with suppress(Fault):  # a reward need not cope with half a reply
                        trial = replace(episode, response=response, notes={})
                        if (value := (await score_episode(self._reward, trial)).value) <= 0:
                            return value
        return 0.0

    async def group(self, group: Group) -> None:
        for episode in group.episodes:  # never in an evaluation, whose mean would rise
            if self.env.on_limit == "drop" and group.split == "train" and episode.status in LIMITED:
                episode.fail(episode.ending, episode.status)
        await self._score_group(group)
        lowest = min(group.rewards + await self._if_none_ended(group), default=0)
        for episode in group.episodes:  # or, with a reward that can be negative, running on would pay
            if lowest < 0 and episode.score and self._forfeits(episode) and not self._reward._sees_cut_off:
                episode.score = replace(episode.score, value=lowest)

    async def _if_none_ended(self, group: Group) -> list[float]:
        """What a reward for whole groups gives empty replies. No other reply shows how low it goes."""
        reward = self._reward
        scored = [episode for episode in group.episodes if episode.score]
        is_unknown = scored and all(map(self._forfeits, scored)) and not reward._sees_cut_off
        if not (is_unknown and reward.defines("score_group") and not reward.defines("score")):
            return []
        with suppress(Fault):
            async with self._slots:
                scores = await score_group(reward, replace(group, episodes=[replace(e, response="") for e in scored]))
            return [score.value for score in scores if isinstance(score, Score)]
        return []

    async def _score_group(self, group: Group) -> None:
        scored = [e for e in group.episodes if e.score and (self._reward._sees_cut_off or not self._forfeits(e))]
        if not scored or not self.scores_groups:
            return
        try:
            async with self._slots:
                scores = await score_group(self._reward, replace(group, episodes=scored))
        except Fatal:
            raise
        except Exception as error:
            for episode in scored:
                episode.fail(describe(error))
        else:
            for episode, score in zip(scored, scores, strict=True):
                if isinstance(score, Fault):
                    episode.fail(str(score))
                else:
                    episode.score = score


def _status(error: Exception) -> Status:
    return "unavailable" if isinstance(error, Unavailable) else "error"
