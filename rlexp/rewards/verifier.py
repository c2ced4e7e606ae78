"""The environment's own verifier as a reward, and a control for it."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from rlexp.core.components import Environment, Resources, Reward, Verdict
from rlexp.core.records import STEPS, Episode, Group, Score, Task
from rlexp.core.seeds import derive_seed
from rlexp.core.state import Offers
from rlexp.core.waiting import call
from rlexp.rewards.calling import as_score

T = TypeVar("T")


class Verifier(Reward):
    """The environment's own verifier, plus the rewards of its steps."""

    _env: Environment

    async def setup(self, resources: Resources) -> None:
        self._env = resources.env

    @property
    def can_be_negative(self) -> bool:
        """The built-in verifiers give 0 to 1, and some take a sandbox to say so."""
        return not type(self._env).verify.__module__.startswith(("rlexp.envs.", "rlexp.integrations."))

    async def check_task(self, task: Task) -> None:
        await self._env.check_answer(task)

    async def score(self, episode: Episode) -> Verdict:
        verdict = await call(self._env.verify, self._shown(episode))
        if not (Offers.of(episode.state).step or any(made.reward for made in episode.calls)):
            return verdict
        score = as_score(verdict)
        steps = math.fsum(made.reward for made in episode.calls)
        return replace(score, value=round(score.value + steps, 12), parts=score.parts | {STEPS: steps})

    async def score_group(self, group: Group) -> Sequence[Verdict | None]:
        return await call(self._env.verify_group, replace(group, episodes=list(map(self._shown, group.episodes))))

    def _shown(self, episode: Episode) -> Episode:
        """An answer that only the thinking holds earns nothing."""
        return episode if self._env.verifies_thinking else replace(episode, response=episode.final)

    def defines(self, method: str) -> bool:
        return method != "score_group" or self._env.defines("verify_group")


class Shuffled(Verifier):
    """A control: the verifier's scores, dealt at random within each training group. Evaluation stays true."""

    _sees_cut_off: bool = True  # or the policy would still learn to stop in time

    async def score_group(self, group: Group) -> Sequence[Verdict | None]:
        scores = await super().score_group(group)
        return dealt_at_random(scores, group) if group.split == "train" else scores

    def defines(self, method: str) -> bool:
        return True


def dealt_at_random(scores: Sequence[T], group: Group) -> list[T]:
    """Without their steps' part, or per-step credit would go on using each episode's true rewards."""
    dealt = [
        replace(one, parts={k: v for k, v in one.parts.items() if k != STEPS}) if isinstance(one, Score) else one
        for one in scores
    ]
    random.Random(derive_seed(group.id, [episode.response for episode in group.episodes])).shuffle(dealt)
    return dealt
