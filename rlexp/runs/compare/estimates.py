"""An arm's level, and its difference from another. Each takes a row for each seed and a column for each task."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rlexp.runs.compare.tracks import Array
from rlexp.runs.stats import NO_SPREAD, Estimate, estimate, paired


@dataclass(frozen=True)
class Level:
    over_tasks: Estimate
    # Each seed's mean on those tasks.
    seeds: list[float]

    @property
    def seed_sd(self) -> float | None:
        return float(np.std(self.seeds, ddof=1)) if len(self.seeds) > 1 else None


@dataclass(frozen=True)
class Difference:
    over_tasks: Estimate
    # The 95% interval for other seeds on the same tasks.
    over_seeds: tuple[float, float] | None


def level(values: Array) -> Level | None:
    if not (values := values[:, scored_by_all(values)]).size:
        return None
    return Level(estimate(values.mean(axis=0).tolist()), values.mean(axis=1).tolist())


def difference(values: Array, baseline: Array) -> Difference | None:
    if not (shared := scored_by_all(values) & scored_by_all(baseline)).any():
        return None
    ours = values[:, shared]
    theirs = baseline[:, shared]
    return Difference(
        paired(ours.mean(axis=0).tolist(), theirs.mean(axis=0).tolist()), _welch(ours.mean(axis=1), theirs.mean(axis=1))
    )


def scored_by_all(values: Array) -> NDArray[np.bool_]:
    return np.asarray(~np.isnan(values).any(axis=0))


def _welch(ours: Array, theirs: Array) -> tuple[float, float] | None:
    from scipy.special import stdtrit

    if min(len(ours), len(theirs)) < 2 or max(np.ptp(ours), np.ptp(theirs)) <= NO_SPREAD:
        return None
    errors = np.array([side.var(ddof=1) / len(side) for side in (ours, theirs)])
    freedom = errors.sum() ** 2 / (errors**2 / (len(ours) - 1, len(theirs) - 1)).sum()
    centre = float(ours.mean() - theirs.mean())
    half = float(stdtrit(freedom, 0.975) * math.sqrt(errors.sum()))
    return centre - half, centre + half
