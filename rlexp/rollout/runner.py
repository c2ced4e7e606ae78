"""The one path from a task to a scored group, for training and evaluation."""

import time
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from rlexp.core.components import Agent, offers_of
from rlexp.core.errors import Crashed, Fault, Misconfigured, describe, follows_from_output, shorten
from rlexp.core.records import Episode, Group, Split, Status, Task
from rlexp.core.secrets import redact
from rlexp.core.seeds import derive_seed
from rlexp.core.waiting import deadline, gather
from rlexp.rollout.adaptive import Stages, is_settled
from rlexp.rollout.budget import Budget
from rlexp.rollout.grader import Grader
from rlexp.rollout.policy import Policies, RoleModels, RolloutPolicy

CUT_OFF = "cut off at the token limit"


def group_id(name: str, split: Split, draw: int) -> str:
    return f"{name}-{split}-{draw}"


def new_group(name: str, task: Task, split: Split, draw: int, size: int) -> Group:
    episodes = [Episode(task=task) for _ in range(size)]
    return Group(episodes=episodes, id=group_id(name, split, draw), source=name, split=split)


class Runs(Protocol):
    """A runner, here or in workers."""

    name: str

    async def run(self, task: Task, split: Split, draw: int, size: int, seed: int, stages: Stages = ()) -> Group:
        """The group ends at the first of the `stages` at which it is settled."""


class Runner:
    def __init__(self, name: str, grader: Grader, agent: Agent, models: Policies) -> None:
        self.name = name
        self._grader = grader
        self._agent = agent
        self._models = models

    async def run(self, task: Task, split: Split, draw: int, size: int, seed: int, stages: Stages = ()) -> Group:
        return await self.play([self._agent] * size, task, split, draw, seed, split == "eval", stages)

    async def play(
        self,
        agents: Sequence[Agent],
        task: Task,
        split: Split,
        draw: int,
        seed: int,
        in_evaluation: bool = False,
        stages: Stages = (),
    ) -> Group:
        """A group with an episode of each."""
        started = time.perf_counter()
        group = new_group(self.name, task, split, draw, len(agents))
        self._grader.prepare(group)
        for episode in group.episodes:
            episode.in_evaluation = in_evaluation

        def play(index: int) -> Awaitable[None]:
            act = partial(self._act, agents[index], derive_seed(seed, group.id, index), draw)
            return self._grader.episode(group.episodes[index], act)

        played = 0
        for count in () if self._grader.scores_groups else stages:  # an episode's own score is then not its last
            await gather(map(play, range(played, count)))
            played = count
            if is_settled(opening := replace(group, episodes=group.episodes[:count], skipped=len(agents) - count)):
                group = opening
                break
        await gather(map(play, range(played, len(group.episodes))))
        await self._grader.group(group)
        return replace(group, seconds=time.perf_counter() - started)

    async def _act(self, agent: Agent, seed: int, draw: int, episode: Episode) -> None:
        env = self._grader.env
        started = time.perf_counter()
        if misfit := agent.misfit(offers_of(env, episode.task, episode.state)):
            raise Misconfigured(misfit)
        budget = Budget(env, env.time_limit(episode.task))
        policy = self._models.policy(budget, seed, draw)
        policy.role_models = RoleModels(self._grader.models, self._agent.models)
        episode.calls = policy.calls
        episode.ledger = policy.ledger
        response = None
        crash = None
        try:
            async with deadline(agent.timeout, "An episode", "agent.timeout"), budget.running():
                response = await agent.solve(episode.task.without_answer(), policy, episode.state)
        except Exception as error:
            crash = error
        finally:
            policy.close()
            episode.last_observation = policy.last_observation
            episode.seconds = time.perf_counter() - started
        status, words = self._ending(policy, crash, answered=response is not None)
        if status != "ok" and not policy.calls:  # the model has done nothing yet
            if status == "truncated":
                return episode.fail(words, "too_long")
            raise Fault(f"Before any model call, the agent {words}.")
        if response is None and agent.method and status != "ok":
            response = ""  # its last reply was a plan or a note, and no answer
        elif response is None:
            response = next((call.reply["content"] for call in reversed(policy.own_calls or policy.calls)), "")
        if not isinstance(response, str):
            raise TypeError(f"{type(agent).__name__}.solve must return text, not {shorten(repr(response))}")
        episode.response = response
        episode.status = status
        episode.ending = words

    def _ending(self, policy: RolloutPolicy, crash: Exception | None, answered: bool) -> tuple[Status, str]:
        """Raises whatever was not the model's doing."""
        budget = policy.budget
        on_crash = self._agent.on_crash
        if budget.fault:
            raise budget.fault
        if isinstance(crash, Fault):
            raise crash
        gave_up = crash or not policy.calls or (not answered and budget.refusal)
        if hit := budget.hit or (budget.overflow if gave_up else None):
            return hit.status, str(hit)
        # `Crashed` stays graded: in a box, the model itself can send a bad request and then kill its agent.
        if budget.refusal and (not policy.calls or (crash and not isinstance(crash, Crashed))):
            raise Fault(f"The gateway refused the agent's last request: {budget.refusal}")
        if crash and (
            not policy.calls or on_crash == "error" or (on_crash == "auto" and not follows_from_output(crash))
        ):
            raise crash
        if crash:
            cause = f" after the gateway refused a request ({budget.refusal})" if budget.refusal else ""
            return "crashed", redact(f"the agent crashed{cause}: {shorten(describe(crash), 1000)}")
        cut_off = any(call.finish == "length" and not call.capped for call in policy.own_calls)
        return ("truncated", CUT_OFF) if cut_off else ("ok", "")
