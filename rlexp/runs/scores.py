"""The scores of an evaluation, for a training run, `rlexp eval` and `rlexp compare` alike."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from math import comb
from statistics import fmean
from typing import Any

from rlexp.core.records import Group, Score
from rlexp.rollout.metrics import episode_means, episodes_of
from rlexp.runs.folder import outcome
from rlexp.runs.stats import estimate


@dataclass(frozen=True, kw_only=True)
class Sample:
    """What the scores need of one episode."""

    reward: float | None
    correct: bool | None = None
    answer: str = ""
    cut_off: bool = False
    parts: tuple[tuple[str, float], ...] = ()

    @classmethod
    def of(cls, line: dict[str, Any], threshold: float | None) -> "Sample":
        """From an episode's line in a log."""
        reward = line["reward"]
        return cls(
            reward=reward,
            correct=None if reward is None else Score(value=reward, correct=line["correct"]).is_right(threshold),
            answer=line.get("canonical") or _spelt_alike(line.get("extracted") or ""),
            cut_off=bool(line.get("ending")),
            parts=tuple(line["parts"].items()),
        )


def _spelt_alike(answer: str) -> str:
    """For a reward that does not say which answers are equal."""
    plain = " ".join(answer.casefold().split()).strip("*$`").removesuffix(".")
    if re.fullmatch(r"-?(\d{1,3}(,\d{3}){1,9}|0|[1-9]\d{0,30})(\.\d{1,30}|/[1-9]\d{0,30})?", plain):
        return str(Fraction(plain.replace(",", "")))
    return plain or answer.strip()


def results(tasks: Iterable[list[Sample]], samples: int) -> dict[str, Any]:
    tasks = list(tasks)
    episodes = [sample for own in tasks for sample in own]
    rewards = [sample.reward for sample in episodes if sample.reward is not None]
    wrong = Sample(reward=min([0.0, *rewards]), correct=False)
    parts: dict[str, list[float]] = defaultdict(list)
    for name, value in (part for sample in episodes for part in sample.parts):
        parts[name].append(value)
    return {
        "tasks": len(tasks),
        "samples": samples,
        "episodes": len(episodes),
        "errors": len(episodes) - len(rewards),
        "cut_off": sum(sample.cut_off for sample in episodes),
        "scores": _scores([[s for s in own if s.reward is not None] for own in tasks], samples),
        "errors_as_wrong": _scores([[wrong if s.reward is None else s for s in own] for own in tasks], samples),
        "parts": {name: fmean(values) for name, values in parts.items()},
    }


def held_out_metrics(groups: list[Group], samples: int, threshold: float | None) -> dict[str, float]:
    """What a training run logs."""
    episodes = episodes_of(groups)
    tasks = [[Sample.of(outcome(e), threshold) for e in group.episodes if e.score] for group in groups if group.rewards]
    metrics = {name.removesuffix("/mean"): value for name, value in episode_means(episodes).items()}
    metrics |= {name: fmean(values) for name, values in task_scores(tasks, samples).items()}
    return metrics | {"tasks": len(tasks), "unscored": sum(episode.score is None for episode in episodes)}


def _scores(tasks: list[list[Sample]], samples: int) -> dict[str, Any]:
    values = task_scores([own for own in tasks if own], samples)
    return {name: asdict(estimate(own)) for name, own in values.items() if own}


def task_scores(tasks: Sequence[list[Sample]], samples: int) -> dict[str, list[float]]:
    """Each score of each task, from its scored episodes. For a task with fewer than k, k is as many as it has."""
    values = {"reward": [fmean(sample.reward or 0 for sample in own) for own in tasks]}
    if all(sample.correct is not None for own in tasks for sample in own):
        counts = [(len(own), sum(bool(sample.correct) for sample in own)) for own in tasks]
        sizes = sorted({samples, *(2**power for power in range(samples.bit_length()))})
        for k in sizes:
            values[f"pass@{k}"] = [1 - _all_among(n - right, n, k) for n, right in counts]
        for k in sizes[1:]:
            values[f"pass^{k}"] = [_all_among(right, n, k) for n, right in counts]
        if samples > 1 and any(sample.answer for own in tasks for sample in own):
            values[f"maj@{samples}"] = list(map(_majority, tasks))
    return values


def _all_among(some: int, total: int, draws: int) -> float:
    return comb(some, min(draws, total)) / comb(total, min(draws, total))


def _majority(samples: list[Sample]) -> float:
    """The chance that the commonest answer is right, if a tie is drawn by lot. No answer is no vote."""
    blocs: dict[str, list[bool]] = defaultdict(list)
    for sample in (sample for sample in samples if sample.answer):
        blocs[sample.answer].append(bool(sample.correct))
    most = max(map(len, blocs.values()), default=0)
    return fmean([fmean(votes) for votes in blocs.values() if len(votes) == most] or [0])
