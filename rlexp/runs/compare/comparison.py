"""All the figures of a comparison, before they take any form."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from rlexp.core.errors import UserError, suggest
from rlexp.runs.compare.arms import Arm, differing_keys, find_baseline, form_arms
from rlexp.runs.compare.estimates import Difference, Level, difference, level, scored_by_all
from rlexp.runs.compare.reading import Axis, LoggedRun
from rlexp.runs.compare.tracks import Array, Track, held_out_track, logged_track, shared_xs

USUAL_METRICS = ("eval/reward", "reward/mean", "tokens/mean", "entropy/sampled")


@dataclass(kw_only=True)
class ArmResult:
    """Of one arm in one metric."""

    arm: Arm
    # Where each seed with values ends. None for a model that is not being trained.
    ends: list[float | None]
    unscored: int
    final: Level | None = None
    # x, the mean over seeds, the lowest seed and the highest.
    curve: list[tuple[float, float, float, float]] = field(default_factory=list)
    # From the baseline: between their ends, and at each x that both reach.
    gain: Difference | None = None
    gains: dict[float, Difference] = field(default_factory=dict)
    # The xs of `gains` at which a seed of either arm was not evaluated.
    interpolated: set[float] = field(default_factory=set)


@dataclass(frozen=True)
class Measure:
    metric: str
    # None for a logged metric, which has no tasks to pair.
    env: str | None
    results: list[ArmResult]

    @property
    def title(self) -> str:
        return self.metric if self.env is None else f"held-out {self.metric.removeprefix('eval/')} on {self.env}"


@dataclass(frozen=True, kw_only=True)
class Comparison:
    axis: Axis
    keys: list[str]
    arms: list[Arm]
    baseline: Arm
    measures: list[Measure]


def compare_runs(runs: Sequence[LoggedRun], axis: Axis, metrics: Sequence[str], baseline: str | None) -> Comparison:
    keys = differing_keys(runs)
    arms = form_arms(runs, keys)
    base = find_baseline(arms, baseline)
    measures = [_measure(metric, env, arms, base, axis) for metric, env in _chosen(runs, metrics)]
    return Comparison(axis=axis, keys=keys, arms=arms, baseline=base, measures=measures)


def _chosen(runs: Sequence[LoggedRun], names: Sequence[str]) -> list[tuple[str, str | None]]:
    """`eval/reward` is of every environment, and `eval/NAME/reward` of one."""
    evaluations = [(env, one) for run in runs for env, steps in run.held_out.items() for one in steps.values()]
    held_out = dict.fromkeys((metric, env) for env, one in evaluations for metric in ("eval/reward", *one.values))
    logged = {key for run in runs for line in run.metrics.values() for key in line}
    known: dict[str, list[tuple[str, str | None]]] = {key: [(key, None)] for key in logged}
    for metric, env in held_out:
        known[metric] = [pair for pair in held_out if pair[0] == metric]
        known[metric.replace("eval/", f"eval/{env}/", 1)] = [(metric, env)]
    short = ("eval/pass@", "eval/pass^", "eval/maj@")
    known |= {name.removeprefix("eval/"): pairs for name, pairs in known.items() if name.startswith(short)}
    if unknown := [name for name in names if name not in known]:
        raise UserError(f"metric={unknown[0]}: no run has recorded it. {suggest(unknown[0], known)}")
    return list(dict.fromkeys(pair for name in names or USUAL_METRICS for pair in known.get(name, ())))


def _measure(metric: str, env: str | None, arms: Sequence[Arm], base: Arm, axis: Axis) -> Measure:
    runs = [run for arm in arms for run in arm.runs]
    if env is None:
        tracks = {run: logged_track(run, metric, axis) for run in runs}
    else:
        evaluations = (one for run in runs for one in run.held_out.get(env, {}).values())
        tasks = sorted({task for one in evaluations for task in one.values.get(metric, ())})
        tracks = {run: held_out_track(run, env, metric, tasks, axis) for run in runs}
    seeds = {arm: [track for run in arm.runs if (track := tracks[run])] for arm in arms}
    results = []
    for arm in arms:
        lost = [one for run in arm.runs if not tracks[run] for one in run.held_out.get(env or "", {}).values()]
        against = [] if arm is base else seeds[base]
        results.append(_result(arm, seeds[arm], against, sum(one.unscored for one in lost), paired=env is not None))
    return Measure(metric, env, results)


def _result(arm: Arm, tracks: list[Track], baseline: list[Track], lost: int, *, paired: bool) -> ArmResult:
    """`lost` counts the episodes of seeds that have no score at all."""
    ends = [None if track.constant else float(track.xs[-1]) for track in tracks]
    result = ArmResult(arm=arm, ends=ends, unscored=lost + sum(track.unscored for track in tracks))
    if tracks:
        result.final = level(_ends(tracks))
        result.curve = list(_curve(tracks))
    if tracks and baseline:
        result.gain = difference(_ends(tracks), _ends(baseline))
    if tracks and baseline and paired:
        xs = shared_xs(tracks + baseline)
        along = zip(xs.tolist(), map(difference, _along(tracks, xs), _along(baseline, xs)), strict=True)
        result.gains = {x: gain for x, gain in along if gain}
        result.interpolated = {x for x in result.gains if not all(track.measured(x) for track in tracks + baseline)}
    return result


def _curve(tracks: list[Track]) -> Iterator[tuple[float, float, float, float]]:
    xs = shared_xs(tracks)
    for x, values in zip(xs.tolist(), _along(tracks, xs), strict=True):
        if (shared := scored_by_all(values)).any():
            means = values[:, shared].mean(axis=1).tolist()
            yield x, sum(means) / len(means), min(means), max(means)


def _ends(tracks: list[Track]) -> Array:
    return np.array([track.end for track in tracks])


def _along(tracks: list[Track], xs: Array) -> Array:
    """Indexed by x, seed and task."""
    return np.stack([track.at(xs) for track in tracks], axis=1)
