"""The change between two evaluations of the same tasks, and what it is made of."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import product
from statistics import fmean
from typing import Any

from rlexp.runs.stats import paired
from rlexp.runs.verdict.history import VERIFYING, Evaluation, History, Reply

# What a reply must get past, in order.
STAGES = ("finishing", "form", "right")
# So many tasks that all move alike are no accident: one in 32 would be, by a sign test.
ALIKE = 6
# Answers are labels if each is right for so many tasks on average.
TASKS_A_LABEL = 10


@dataclass(frozen=True)
class Change:
    before: float
    after: float
    change: float
    interval: tuple[float, float] | None
    tasks: int

    @property
    def rose(self) -> bool:
        return bool(self.interval and self.interval[0] > 0)

    @property
    def fell(self) -> bool:
        return bool(self.interval and self.interval[1] < 0)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"interval": self.interval and list(self.interval)}


def between(
    before: Evaluation,
    after: Evaluation,
    history: History,
    value: Callable[[Reply], float] = lambda reply: reply.reward,
) -> Change | None:
    """On the tasks that both have scored."""
    if not (tasks := [task for task in before if task in after]):
        return None
    weights = dict(zip(tasks, history.weights(tasks), strict=True))
    old, new = ([weights[task] * fmean(map(value, side[task])) for task in tasks] for side in (before, after))
    found = paired(new, old)
    interval = None if found.low is None or found.high is None else (found.low, found.high)
    if not interval and len(tasks) >= ALIKE:
        interval = (found.mean, found.mean)
    return Change(fmean(old), fmean(new), found.mean, interval, len(tasks))


def replies(evaluation: Evaluation) -> Iterator[Reply]:
    return (reply for own in evaluation.values() for reply in own)


def cut_off(evaluation: Evaluation) -> float:
    return fmean(reply.cut_off for reply in replies(evaluation))


def split(before: Evaluation, after: Evaluation, history: History) -> dict[str, float]:
    """Each pair of replies to a task gives its change to the first stage that only the worse of the two fails."""
    is_in_form = _form_check(history)
    terms = history.config.get("reward", {}).get("terms", {})
    verifying = {name: term.get("weight", 1) for name, term in terms.items() if name in VERIFYING}

    def standing(reply: Reply) -> tuple[float, bool, bool, float]:
        """Its reward, the stages that it passes, and what it earns apart from its verifier."""
        verified = sum(weight * reply.parts.get(name, 0) for name, weight in verifying.items())
        return reply.reward, not reply.cut_off, is_in_form(reply), reply.reward - verified if verifying else 0

    tasks = [task for task in before if task in after]
    parts: dict[str, list[float]] = {stage: [] for stage in (*STAGES, "other_terms")}
    for task, weight in zip(tasks, history.weights(tasks), strict=True):
        share = weight / (len(tasks) * len(before[task]) * len(after[task]))
        olds, news = (Counter(map(standing, side[task])) for side in (before, after))
        for old, new in product(olds, news):
            worse, better = sorted((old, new))
            stage = "finishing" if better[1] and not worse[1] else "form" if better[2] and not worse[2] else "right"
            pairs = share * olds[old] * news[new]
            other = new[3] - old[3] if stage == "right" else 0
            parts[stage].append(pairs * (new[0] - old[0] - other))
            parts["other_terms"].append(pairs * other)
    return {stage: math.fsum(values) for stage, values in parts.items()}


def _form_check(history: History) -> Callable[[Reply], bool]:
    seen = [reply for one in (history.warm_start, *history.evaluations.values()) for reply in replies(one)]
    extracting = {reply.task[0] for reply in seen if reply.answer}
    # An exact match takes any text for an answer. Where the answers are a few labels, other text has the wrong form.
    right = {reply.task: reply.answer for reply in seen if reply.verified}
    labels = set(right.values())
    has_labels = history.config["env"].get("verifier") == "exact" and 1 < len(labels) <= len(right) / TASKS_A_LABEL

    def is_in_form(reply: Reply) -> bool:
        has_answer = bool(reply.answer or reply.verified) or reply.task[0] not in extracting
        return has_answer and reply.parts.get("format") != 0 and (reply.answer in labels or not has_labels)

    return is_in_form


def known_constant(history: History) -> dict[str, Any] | None:
    """The least that the best constant reply earns, by the tasks that the logs show it on."""
    earned: dict[str, dict[tuple[str, str], float]] = defaultdict(dict)
    for reply in (reply for one in (history.warm_start, *history.evaluations.values()) for reply in replies(one)):
        if reply.reward < 0:  # it might then lose on the other tasks
            return None
        if reply.is_whole and reply.reward and reply.task in history.last:
            earned[reply.text][reply.task] = reply.reward
    weights = dict(zip(history.last, history.weights(list(history.last)), strict=True))
    means = {
        text: sum(weights[task] * value for task, value in own.items()) / len(weights) for text, own in earned.items()
    }
    best = max(means, key=means.__getitem__, default=None)
    return None if best is None else {"reply": best, "reward": means[best], "measured": False}
