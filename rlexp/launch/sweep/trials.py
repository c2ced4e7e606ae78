"""A search's jobs, as it sees them. Half of the held-out tasks choose the winner, and the other half score it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple, Protocol

from rlexp.core.seeds import derive_seed
from rlexp.runs.compare.reading import read_run

# By environment and task.
Rewards = Mapping[tuple[str, str], float]


class Halves(NamedTuple):
    choosing: Rewards
    scoring: Rewards


def halves(run: Path) -> dict[int, Halves]:
    """By step. A training run is judged on the environments that it trains on."""
    if not (run / "config.yaml").exists():
        return {}
    logged = read_run(run, [])
    found: dict[int, tuple[dict[Any, float], dict[Any, float]]] = {}
    for env in logged.own_envs:
        for step, scores in logged.held_out[env].items():
            for task, reward in scores.values.get("eval/reward", {}).items():
                found.setdefault(step, ({}, {}))[derive_seed("half", task) % 2][env, task] = reward
    return {step: Halves(*pair) for step, pair in found.items() if all(pair)}


@dataclass(frozen=True, kw_only=True)
class Trial:
    number: int
    varied: Sequence[str]
    state: Literal["finished", "pruned", "failed"]
    evaluations: Mapping[int, Halves]
    params: Mapping[str, Any] = field(default_factory=dict)
    # That it has trained.
    steps: int = 0
    # Its value at each rung of successive halving that it has reached.
    at_rungs: Sequence[float] = ()

    @property
    def last(self) -> Halves:
        return self.evaluations[max(self.evaluations)]

    @property
    def value(self) -> float:
        return fmean(self.last.choosing.values())


class Proposal(NamedTuple):
    varied: list[str]
    params: dict[str, Any] = {}


class Search(Protocol):
    """It keeps no state: all that it knows is in its trials, so it goes on after any stop."""

    def propose(self, trials: Sequence[Trial]) -> list[Proposal]:
        """The jobs to run next. None ends the search."""

    def conclude(self, trials: Sequence[Trial], folder: Path) -> tuple[dict[str, Any], str]:
        """For results.json, and for the terminal. It may write files of its own."""
