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
from rlexp.runs.compare.estimates import difference, level
from rlexp.runs.compare.tracks import Array

FIRST_SEEDS = 2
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


class SeedSearch:
    def __init__(self, arms: list[list[str]], first_seed: int, budget: int) -> None:
        if len(arms) < 2 or "seed" in map(key_of, arms[0]):
            raise UserError("hydra/sweeper=seeds chooses the seeds itself. Sweep another key, as in trainer=grpo,rloo.")
        if budget < FIRST_SEEDS * len(arms):
            raise UserError(
                f"{len(arms)} arms need {FIRST_SEEDS} jobs each to begin with. Raise hydra.sweeper.n_trials."
            )
        self._arms = arms
        self._first_seed = first_seed
        self._budget = budget
        self._threshold = math.comb(len(arms), 2) / ERROR_RATE  # any pair might come to be the leading one

    def _read(self, trials: Sequence[Trial]) -> list[_Arm]:
        arms = []
        for overrides in self._arms:
            own = [trial for trial in trials if list(trial.varied[:-1]) == overrides]
            arms.append(_Arm(overrides, len(own), {one.varied[-1]: one for one in own if one.state == "finished"}))
        return arms

    def _beats(self, arm: _Arm, other: _Arm) -> bool:
        gains = [arm.finished[seed].value - other.finished[seed].value for seed in arm.paired_with(other)]
        return sum(gains) > 0 and evidence(gains) >= self._threshold

    def _ranked(self, arms: list[_Arm]) -> list[_Arm]:
        alive = [arm for arm in arms if arm.finished]
        return sorted(alive, key=lambda arm: (any(self._beats(other, arm) for other in alive), -arm.value))

    def propose(self, trials: Sequence[Trial]) -> list[Proposal]:
        arms = self._read(trials)
        if not trials:
            return [self._job(arm, number) for number in range(FIRST_SEEDS) for arm in arms]
        ranked = self._ranked(arms)
        if not (rivals := [arm for arm in ranked[1:] if not self._beats(ranked[0], arm)]):
            return []
        pair = (ranked[0], rivals[0])
        jobs = [self._job(arm, arm.tried) for arm in pair if arm.tried == min(one.tried for one in pair)]
        return jobs if len(trials) + len(jobs) <= self._budget else []

    def _job(self, arm: _Arm, number: int) -> Proposal:
        return Proposal([*arm.overrides, f"seed={self._first_seed + number}"])

    def conclude(self, trials: Sequence[Trial], folder: Path) -> tuple[dict[str, Any], str]:
        if not (ranked := self._ranked(self._read(trials))):
            return {"best": None}, "No job ran to its end."
        best, *others = ranked
        tasks = sorted({task for trial in best.finished.values() for task in trial.last.scoring})
        if not (score := level(best.scores(list(best.finished), tasks))):
            return {"best": None}, "The leading arm's seeds share no scored task."
        lines = [
            f"The leader is {shlex.join(best.overrides)}, over {counted(len(best.finished), 'seed')}. On the "
            f"{score.over_tasks.tasks} held-out tasks that had no part in the choice, it scores {score.over_tasks}."
        ]
        against = []
        for other in others:
            seeds = best.paired_with(other)
            gain = difference(best.scores(seeds, tasks), other.scores(seeds, tasks)) if seeds else None
            by_seeds = self._beats(best, other)
            # The seeds say nothing of other tasks, so the other half must agree.
            resolved = bool(by_seeds and gain and (gain.over_tasks.low or 0) > 0)
            figure = {"seeds": len(seeds), "difference": gain and asdict(gain.over_tasks), "resolved": resolved}
            against.append({"overrides": other.overrides} | figure)
            why = (
                "on too few tasks to tell. Raise eval.tasks"
                if by_seeds
                else "not resolved. Raise hydra.sweeper.n_trials"
            )
            measured = f"{gain.over_tasks} over {counted(len(seeds), 'seed')}" if gain else "no seed in common"
            lines.append(f"Its lead over {shlex.join(other.overrides)}: {measured}, {'resolved' if resolved else why}.")
        return {"overrides": best.overrides, "score": asdict(score.over_tasks), "against": against}, "\n".join(lines)
