"""`hydra/sweeper=seeds`: more seeds for the leading arms, until their paired difference is resolved."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from rlexp.config.grammar import key_of
from rlexp.core.errors import UserError, counted
from rlexp.launch.sweep.trials import Proposal, Trial
from rlexp.plan.sweep_options import MAX_JOBS
from rlexp.runs.compare.estimates import difference, level
from rlexp.runs.compare.tracks import Array
from rlexp.runs.stats import Estimate, student

FIRST_SEEDS = 2
# The leader has also been picked for lucky seeds, so its score comes from so many new ones.
FRESH_SEEDS = 3
BUDGET = "hydra.sweeper.n_trials"
ERROR_RATE = 0.05
# Of the prior on the difference, in units of its spread between seeds. This one expects about twice that spread.
PRIOR_PRECISION = 0.25


def evidence(differences: Sequence[float]) -> float:
    """Lai's e-value for a t-test. With a mean of 0 the chance that it ever passes 1/p is at most p."""
    if not (squares := math.fsum(value**2 for value in differences)):
        return 1
    weight = len(differences) + PRIOR_PRECISION
    explained = math.fsum(differences) ** 2 / (weight * squares)
    return math.exp(min(700, (math.log(PRIOR_PRECISION / weight) - len(differences) * math.log(1 - explained)) / 2))


@dataclass(frozen=True)
class _Arm:
    overrides: list[str]
    tried: int
    # By seed.
    finished: dict[str, Trial]

    @property
    def value(self) -> float:
        return fmean(trial.value for trial in self.finished.values())

    def paired_with(self, other: "_Arm") -> list[str]:
        return [seed for seed in self.finished if seed in other.finished]

    def scores(self, seeds: Sequence[str], tasks: Sequence[Any]) -> Array:
        return np.array([[self.finished[seed].last.scoring.get(task, np.nan) for task in tasks] for seed in seeds])

    def level(self, tasks: Sequence[Any]) -> Estimate | None:
        """With an interval that allows for both other tasks and other seeds."""
        if not self.finished or not (found := level(self.scores(list(self.finished), tasks))):
            return None
        mean = found.over_tasks.mean
        over_tasks = found.over_tasks
        over_seeds = student(found.seeds)
        if over_tasks.low is None or over_tasks.high is None or over_seeds.high is None:
            return Estimate(mean, None, None, over_tasks.tasks)
        below, above = (math.hypot(end - mean, over_seeds.high - mean) for end in (over_tasks.low, over_tasks.high))
        return Estimate(mean, mean - below, mean + above, over_tasks.tasks)


class SeedSearch:
    def __init__(self, arms: list[list[str]], first_seed: int, budget: int) -> None:
        if len(arms) < 2 or "seed" in map(key_of, arms[0]):
            raise UserError("hydra/sweeper=seeds chooses the seeds itself. Sweep another key, as in trainer=grpo,rloo.")
        if budget < (least := FIRST_SEEDS * len(arms) + FRESH_SEEDS):
            raise UserError(f"{len(arms)} arms need {least} jobs at least. Raise {BUDGET}.")
        self._arms = arms
        self._fresh_seed = first_seed + MAX_JOBS
        self._first_seed = first_seed
        self._budget = budget
        self._threshold = math.comb(len(arms), 2) / ERROR_RATE  # any pair might come to be the leading one

    def _read(self, trials: Sequence[Trial], fresh: bool = False) -> list[_Arm]:
        """The jobs of the race, or else those that score its leader."""
        chosen = [one for one in trials if (int(one.varied[-1].removeprefix("seed=")) >= self._fresh_seed) == fresh]
        arms = []
        for overrides in self._arms:
            own = [trial for trial in chosen if list(trial.varied[:-1]) == overrides]
            arms.append(_Arm(overrides, len(own), {one.varied[-1]: one for one in own if one.state == "finished"}))
        return arms

    def _fresh(self, trials: Sequence[Trial], leader: _Arm) -> _Arm:
        return self._read(trials, fresh=True)[self._arms.index(leader.overrides)]

    def _beats(self, arm: _Arm, other: _Arm) -> bool:
        gains = [arm.finished[seed].value - other.finished[seed].value for seed in arm.paired_with(other)]
        return sum(gains) > 0 and evidence(gains) >= self._threshold

    def _ranked(self, arms: list[_Arm]) -> list[_Arm]:
        alive = [arm for arm in arms if arm.finished]
        return sorted(alive, key=lambda arm: (any(self._beats(other, arm) for other in alive), -arm.value))

    def propose(self, trials: Sequence[Trial]) -> list[Proposal]:
        arms = self._read(trials)
        if not trials:
            return [_job(arm, self._first_seed + number) for number in range(FIRST_SEEDS) for arm in arms]
        if not (ranked := self._ranked(arms)):
            return []
        leader = ranked[0]
        if rival := next((arm for arm in ranked[1:] if not self._beats(leader, arm)), None):
            fewest = min(leader.tried, rival.tried)
            jobs = [_job(arm, self._first_seed + fewest) for arm in (leader, rival) if arm.tried == fewest]
            if len(trials) + len(jobs) + FRESH_SEEDS <= self._budget:
                return jobs
        left = range(self._fresh(trials, leader).tried, FRESH_SEEDS)
        return [_job(leader, self._fresh_seed + number) for number in left]

    def conclude(self, trials: Sequence[Trial], folder: Path) -> tuple[dict[str, Any], str]:
        if not (ranked := self._ranked(self._read(trials))):
            return {"best": None}, "No job ran to its end."
        best, *others = ranked
        tasks = sorted({task for trial in best.finished.values() for task in trial.last.scoring})
        score = self._fresh(trials, best).level(tasks)
        lines = [f"The leader is {shlex.join(best.overrides)}, after {counted(len(best.finished), 'seed')}."]
        if score:
            lines[0] += (
                f" On new seeds and on {score.tasks} held-out tasks that had no part in that, it scores {score}."
            )
        against = []
        for other in others:
            seeds = best.paired_with(other)
            gain = difference(best.scores(seeds, tasks), other.scores(seeds, tasks)) if seeds else None
            by_seeds = self._beats(best, other)
            # The seeds say nothing of other tasks, so the other half must agree.
            resolved = bool(by_seeds and gain and (gain.over_tasks.low or 0) > 0)
            lead = gain.over_tasks.mean if gain else None
            against.append({"overrides": other.overrides, "seeds": len(seeds), "lead": lead, "resolved": resolved})
            standing = "resolved" if resolved else f"not resolved. Raise {'eval.tasks' if by_seeds else BUDGET}"
            measured = f"{lead:+.3f} on {counted(len(seeds), 'seed')}" if gain else "no seed in common"
            lines.append(f"Its lead over {shlex.join(other.overrides)}: {measured}, {standing}.")
        return {"overrides": best.overrides, "score": score and asdict(score), "against": against}, "\n".join(lines)


def _job(arm: _Arm, seed: int) -> Proposal:
    return Proposal([*arm.overrides, f"seed={seed}"])
