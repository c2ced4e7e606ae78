"""What may end a run before its last step: the rules under `stop`, and whoever observes it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rlexp.plan.options import StopRules
from rlexp.runs.summary import RunStatus


class Ending(NamedTuple):
    status: RunStatus
    reason: str


class Observer:
    """A search, or a caller in Python. It sees no step of a warm start."""

    # A control is there only for its score: it keeps no weights, and gives no advice.
    is_control = False

    async def after_step(self, step: int, metrics: dict[str, float]) -> Ending | None:
        return None


class Stopper:
    def __init__(self, rules: StopRules, earlier: Iterable[Mapping[str, float]]) -> None:
        """`earlier` has the metrics of the steps before a resume."""
        self._rules = rules
        self._seconds = 0.0
        self._tokens = 0
        for metrics in earlier:
            self.count(metrics)

    def count(self, metrics: Mapping[str, float]) -> None:
        self._seconds += sum(metrics[f"time/{part}"] for part in ("step", "eval", "save"))
        self._tokens += round(metrics["tokens/per_second"] * metrics["time/step"])

    def ending(self, held_out: list[float]) -> Ending | None:
        rules = self._rules
        if rules.target is not None and held_out[1:] and held_out[-1] >= rules.target:
            return Ending("done", f"The held-out reward has reached stop.target={rules.target:g}.")
        if rules.plateau and _since_last_gain(held_out, rules.min_gain) >= rules.plateau:
            return Ending("done", f"The held-out reward has not risen in stop.plateau={rules.plateau} evaluations.")
        if rules.minutes and self._seconds >= 60 * rules.minutes:
            return Ending("done", f"It has spent its stop.minutes={rules.minutes:g}.")
        if rules.tokens and self._tokens >= rules.tokens:
            return Ending("done", f"It has sampled its stop.tokens={rules.tokens}.")
        return None


def _since_last_gain(values: list[float], min_gain: float) -> int:
    best = 0
    for place, value in enumerate(values):
        if value > values[best] + min_gain:
            best = place
    return len(values) - 1 - best
