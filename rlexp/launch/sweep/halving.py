"""Successive halving. Every trial stops at the first rung, and the best at each rung go on to the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rlexp.jobs.train.endings import Ending, Observer
from rlexp.launch.sweep.trials import Trial
from rlexp.runs.folder import read_config
from rlexp.runs.summary import Summary

# As shares of a trial's steps.
RUNGS = (1 / 6, 1 / 2)
KEPT_OF = 3


def rung_steps(run: Path) -> list[int]:
    """A trial's last step is the last of them."""
    start = Summary.read(run).start
    steps = read_config(run)["trainer"]["steps"]
    return [start + math.ceil(share * (steps - start)) for share in (*RUNGS, 1)]


def promoted(trials: Sequence[Trial]) -> list[Trial]:
    """Those to go on now. A rung is decided only once the one below it is, so no trial gains by coming early."""
    for rung in range(len(RUNGS)):
        rivals = [trial for trial in trials if len(trial.at_rungs) > rung]
        rivals.sort(key=lambda trial: -trial.at_rungs[rung])
        best = rivals[: math.ceil(len(rivals) / KEPT_OF)]
        if waiting := [trial for trial in best if trial.state == "pruned" and len(trial.at_rungs) == rung + 1]:
            return waiting
    return []


@dataclass(frozen=True)
class Halving(Observer):
    """In a trial's own process."""

    run: Path
    rung: int

    @cached_property
    def _last_step(self) -> int:
        return rung_steps(self.run)[self.rung]

    async def after_step(self, step: int, metrics: dict[str, float]) -> Ending | None:
        if step < self._last_step:
            return None
        return Ending("pruned", "Only the best third of the trials go on.")
