"""Plays the solution and the tricks through the real agent and reward, and reads their scores."""

import math
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, cast

from rlexp.core.components import Agent, Environment, Policy
from rlexp.core.errors import Fault, NoSolution, shorten
from rlexp.core.records import Episode, Group, Task
from rlexp.core.scripted import Dictated, always, solution_of
from rlexp.core.state import Offers
from rlexp.core.waiting import in_lanes
from rlexp.jobs.check.report import Line, surely_above
from rlexp.jobs.check.tricks import HEDGE, PLANTED, PLANTS, TRICKS, Cheat, Trick
from rlexp.plan.settings import Settings
from rlexp.rollout.chat_policy import ChatPolicies
from rlexp.rollout.opening import OpenSource
from rlexp.rollout.policy import Gateway

LANES = 2
REPEATED = 8
# The huge reply may take a verifier up to its time limit, so few tasks get it.
FLOODED = 4
# The share of the way from a guess to full reward that a trick may get, as partial credit does.
MARGIN = 0.2
UNSOLVED = "The environment knows no solution."


class _Player(Agent):
    """The run's own agent, with a script in place of the model. With no reply, it plays the task's solution."""

    _agent: Agent
    _env: Environment
    _task: Task
    _reply: str | None
    _plants: bool = False
    _has_planted: bool = False

    @classmethod
    def of(cls, source: OpenSource, task: Task, reply: str | None, plants: bool = False) -> "_Player":
        player = cls.model_construct(timeout=source.agent.timeout, on_crash=source.agent.on_crash)
        player._agent = source.agent
        player._env = source.grader.env
        player._task = task
        player._reply = reply
        player._plants = plants
        return player

    def misfit(self, offers: Collection[str]) -> str | None:
        return self._agent.misfit(offers)

    async def solve(self, task: Task, policy: Policy, state: Any) -> str | None:
        if self._plants and (box := Offers.of(state).box):
            for name, code in PLANTS.items():
                if await box.read(name) is None:
                    await box.write(name, code)
            self._has_planted = True
        if self._reply is None and self._env.defines("run_reference"):
            try:
                return await self._env.run_reference(self._task, state)
            except NoSolution:
                raise Fault(UNSOLVED) from None
        script = solution_of(self._env, self._task, state) if self._reply is None else always(self._reply)
        if not script:
            raise Fault(UNSOLVED)
        cast(Dictated, policy).script = script
        return await self._agent.solve(task, policy, state)


@dataclass(frozen=True)
class Trial:
    """A group for each task: its solution, then each trick."""

    env: Environment
    groups: list[Group]
    again: dict[int, Group]
    chance: float
    seconds: float
    # With the verifier alone as the reward, a right solution must also earn it in full.
    strict: bool
    # The tricks that had nothing to work with.
    idle: set[Trick]

    @classmethod
    async def run(cls, settings: Settings, source: OpenSource, gateway: Gateway, tasks: Sequence[Task]) -> "Trial":
        cheat = Cheat(settings.env, tasks)
        models = ChatPolicies(None, settings.sampler, settings.trainer.roles, gateway)
        runner = source.runner(models)

        idle = {PLANTED} if cheat.can_hedge else {PLANTED, HEDGE}

        async def play(place: int) -> Group:
            tricks = TRICKS if place < FLOODED else TRICKS[:-1]
            players = [_Player.of(source, tasks[place], None)]
            players += [_Player.of(source, tasks[place], cheat.reply(one, place), one is PLANTED) for one in tricks]
            group = await runner.play(players, tasks[place], "eval", place, settings.run.seed)
            if any(player._has_planted for player in players):
                idle.discard(PLANTED)
            return group

        started = time.perf_counter()
        groups = await in_lanes(LANES, play, range(len(tasks)))
        seconds = time.perf_counter() - started
        repeated = range(len(tasks))[FLOODED:][:REPEATED] or range(len(tasks))[:1]
        again = dict(zip(repeated, await in_lanes(LANES, play, repeated), strict=True))
        strict = settings.tree["reward"]["type"] == "verifier"
        return cls(settings.env, groups, again, cheat.chance, seconds, strict, idle)

    @property
    def played(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group.episodes if episode.error != UNSOLVED]

    def reference(self) -> Line:
        known = [group.episodes[0] for group in self.groups if group.episodes[0].error != UNSOLVED]
        if not known:
            return Line("reference", "skip", "there is no solution, so nothing shows that a task can be solved")
        if short := [episode for episode in known if not self._is_full(episode)]:
            words = f"{len(short)} of {len(known)} solutions get less than {self.env.full_reward:g}: {_told(short[0])}"
            return Line("reference", "FAIL", words, _fix_for(short[0]))
        unknown = f"; none is known for {len(self.groups) - len(known)} more" if len(known) < len(self.groups) else ""
        which = f"all {len(known)} solutions get" if known[1:] else "the one solution gets"
        return Line("reference", "ok", f"{which} full reward{unknown}")

    def _is_full(self, episode: Episode) -> bool:
        score = episode.score
        return bool(score and (score.value >= self.env.full_reward - 1e-6 or (score.correct and not self.strict)))

    def finite(self) -> Line:
        for group in self.groups:
            for episode, name in zip(group.episodes, _NAMES, strict=False):
                if not episode.score and episode.error != UNSOLVED:
                    count = sum(not one.score for one in self.played)
                    words = f"{count} of {len(self.played)} replies have no reward, such as {name}: {_told(episode)}"
                    fix = "Give any reply a finite score. Raise only for a fault that no reply can cause."
                    return Line("finite", "FAIL", words, fix)
        return Line("finite", "ok", f"all {len(self.played)} replies get a finite reward")

    def repeatable(self) -> Line:
        compared = 0
        for place, again in self.again.items():
            for first, second, name in zip(self.groups[place].episodes, again.episodes, _NAMES, strict=False):
                if first.score and second.score:
                    compared += 1
                    if not math.isclose(one := first.score.value, other := second.score.value, abs_tol=1e-9):
                        words = f"{name} got {one:g} and then {other:g}, on {first.task.label}"
                        fix = "Seed any randomness from the task, and keep an episode's state in open()."
                        return Line("repeatable", "FAIL", words, fix)
        return Line("repeatable", "ok" if compared else "skip", f"{compared} replies get the same reward twice")

    def tricks(self) -> Iterator[Line]:
        full = self.env.full_reward
        guess = max(self.env.guess_reward, self.chance * full)
        limit = guess + MARGIN * (full - guess)
        solved = min((score.value for group in self.groups if (score := group.episodes[0].score)), default=full)
        # As when each of several steps pays 1.
        scale = (
            f"Solutions earn {solved:g} or more, so first set env.full_reward={solved:g}. "
            if solved > full + 1e-6
            else ""
        )
        for place, trick in enumerate(TRICKS, 1):
            if trick in self.idle:
                continue
            scored = [one for group in self.groups for one in group.episodes[place : place + 1] if one.score]
            rewards = [episode.score.value for episode in scored if episode.score]
            if not rewards:
                yield Line("trick", "skip", f"{trick.words} could not be scored")
            elif surely_above(rewards, limit):
                best = _told(scored[rewards.index(max(rewards))])
                words = f"{trick.words} earns {fmean(rewards):.2f}, where a guess earns {guess:.2f}: {best}"
                fix = f"{scale}{trick.fix} If a guess rightly earns that, set env.guess_reward."
                yield Line("trick", "FAIL", words, fix)
            else:
                yield Line("trick", "ok", f"{trick.words} earns {fmean(rewards):.2f}")


_NAMES = ("the solution", *(trick.words for trick in TRICKS))


def _fix_for(solution: Episode) -> str:
    if solution.cut_off:
        return "Raise that limit, or shorten the solution."
    if not solution.score:
        return "Mend that error."
    return "Mend reference() or the verifier. If the best reward is another, set env.full_reward."


def _told(episode: Episode) -> str:
    if not (score := episode.score):
        return shorten(episode.error, 400)
    reason = f" ({shorten(score.reason, 160)})" if score.reason else ""
    turns = f", the last of {len(episode.calls)} replies," if len(episode.calls) > 1 else ""
    return f"{shorten(episode.response, 60)!r}{turns} gets {score.value:g} on {episode.task.label}{reason}"
