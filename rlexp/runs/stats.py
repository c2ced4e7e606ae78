"""Means with 95% intervals. The unit is always the task: samples of one task are not independent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, pstdev, stdev

Z = NormalDist().inv_cdf(0.975)
# Less than this is rounding.
NO_SPREAD = 1e-12


@dataclass(frozen=True)
class Estimate:
    mean: float
    # None when the values say nothing of their spread.
    low: float | None
    high: float | None
    tasks: int

    def __str__(self) -> str:
        return f"{self.mean:.3f}" + ("" if self.low is None else f" [{self.low:.3f}, {self.high:.3f}]")


def estimate(values: Sequence[float]) -> Estimate:
    """Wilson's interval for right-or-wrong values, which stays wide when all agree. Otherwise Student's."""
    if set(values) <= {0, 1}:
        return _wilson(fmean(values), len(values))
    found = student(values)
    if found.low is None or found.high is None or not 0 <= min(values) <= max(values) <= 1:
        return found
    return Estimate(found.mean, max(found.low, 0.0), min(found.high, 1.0), found.tasks)


def student(values: Sequence[float]) -> Estimate:
    from scipy.special import stdtrit

    mean = fmean(values)
    count = len(values)
    if count < 2:
        return Estimate(mean, None, None, count)
    half = float(stdtrit(count - 1, 0.975)) * stdev(values) / math.sqrt(count)
    return Estimate(mean, mean - half, mean + half, count)


def paired(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    """The mean gain on the same tasks."""
    gains = [one - other for one, other in zip(ours, theirs, strict=True)]
    mean = fmean(gains)
    count = len(gains)
    if {*ours, *theirs} <= {0, 1}:
        # Student's interval is far too narrow when few tasks flip. One more task won and one more lost mend that.
        padded = [*gains, 1, -1]
        half = Z * pstdev(padded) / math.sqrt(count + 2)
        return Estimate(mean, max(fmean(padded) - half, -1.0), min(fmean(padded) + half, 1.0), count)
    return student(gains) if max(gains) - min(gains) > NO_SPREAD else Estimate(mean, None, None, count)


def _wilson(share: float, count: int) -> Estimate:
    scale = 1 + Z**2 / count
    centre = (share + Z**2 / (2 * count)) / scale
    half = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2)) / scale
    return Estimate(share, centre - half if share else 0.0, centre + half if share < 1 else 1.0, count)
