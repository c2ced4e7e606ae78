"""`hydra/sweeper=optuna`. Optuna proposes the trials."""

import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml
from hydra.core.override_parser.types import IntervalSweep
from hydra.utils import instantiate

from rlexp.config.grammar import explained, parse, swept
from rlexp.core import files
from rlexp.core.errors import UserError
from rlexp.launch.sweep.trials import Proposal, Trial
from rlexp.plan.sweep_options import MAX_JOBS, Optuna
from rlexp.runs.stats import estimate

# A space that gives no new point in so many draws has been gone through.
DRAWS = 50
DIGITS = 3


def _optuna() -> Any:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna


def _distribution(override: str, options: Callable[[str], list[str]]) -> Any:
    kinds = _optuna().distributions
    parsed = parse(override)
    assert parsed
    sweep: Any = parsed.value()
    try:
        if isinstance(sweep, IntervalSweep):
            kind = kinds.IntDistribution if isinstance(sweep.start, int) else kinds.FloatDistribution
            return kind(sweep.start, sweep.end, log="log" in sweep.tags)
        if parsed.is_range_sweep() and sweep.step > 0 and not sweep.shuffle:
            last = sweep.start + (math.ceil(round((sweep.stop - sweep.start) / sweep.step, 9)) - 1) * sweep.step
            if isinstance(last, int):
                return kinds.IntDistribution(sweep.start, last, step=sweep.step)
            return kinds.FloatDistribution(sweep.start, float(f"{last:.12g}"), step=sweep.step)
    except ValueError as error:
        raise UserError(f"{override} is no space to search: {error}") from None
    return kinds.CategoricalDistribution(sorted(word.partition("=")[2] for word in swept(override, MAX_JOBS, options)))


class OptunaSearch:
    def __init__(self, options: Optuna, space: Sequence[str], names: Callable[[str], list[str]]) -> None:
        if not space:
            raise UserError("hydra/sweeper=optuna needs a space, as in 'trainer.lr=tag(log,interval(1e-6,1e-4))'.")
        self._options = options
        self._space = {word.partition("=")[0]: _distribution(word, names) for word in space}

    def corners(self) -> list[list[str]]:
        """Overrides that hold each end and each choice, so that a bad one is refused before any trial."""
        axes = {key: getattr(own, "choices", None) or (own.low, own.high) for key, own in self._space.items()}
        count = max(map(len, axes.values()))
        return [[f"{key}={values[place % len(values)]}" for key, values in axes.items()] for place in range(count)]

    def propose(self, trials: Sequence[Trial]) -> list[Proposal]:
        options = self._options
        if sum(trial.state == "failed" for trial in trials) > options.max_failure_rate * options.n_trials:
            return []
        study = self._study(trials)
        wanted = min(options.n_jobs, options.n_trials - len(trials))
        tried = [dict(trial.params) for trial in trials]
        for _ in range(DRAWS * wanted):
            drawn = study.ask(self._space).params
            params = {key: self._rounded(key, value) for key, value in drawn.items()}
            if params not in tried:
                tried.append(params)
            if len(tried) == len(trials) + wanted:
                break
        return [Proposal([f"{key}={value}" for key, value in own.items()], own) for own in tried[len(trials) :]]

    def _rounded(self, key: str, value: Any) -> Any:
        """To a number that one would type, of which the interval still has hundreds."""
        if not isinstance(value, float):
            return value
        own = self._space[key]
        narrowness = math.ceil(math.log10(max(abs(own.low), abs(own.high)) / ((own.high - own.low) or 1) or 1))
        digits = 12 if own.step else DIGITS + max(0, narrowness - 1)
        return min(max(float(f"{value:.{digits}g}"), own.low), own.high)

    def _study(self, trials: Sequence[Trial], storage: str | None = None) -> Any:
        optuna = _optuna()
        node = self._options.sampler
        if "_target_" not in node or not isinstance(node.get("seed") or 0, int):
            raise UserError("hydra.sweeper.sampler needs a `_target_`, and a whole number as its `seed`.")
        with explained():  # a seed for each round, as the study is built anew for it
            sampler = instantiate(node | {"seed": (node.get("seed") or 0) * MAX_JOBS + len(trials)})
        name = self._options.study_name or "rlexp"
        study = optuna.create_study(direction="maximize", sampler=sampler, storage=storage, study_name=name)
        states = optuna.trial.TrialState
        for trial in trials:
            is_judged = trial.state != "failed"
            # TPE puts any complete trial, even one that collapsed, above all pruned ones. So it sees the first rung's.
            state = "finished" if is_judged and not storage else trial.state
            value = trial.at_rungs[0] if trial.at_rungs and not storage else trial.value if is_judged else None
            curve = {step: fmean(own.choosing.values()) for step, own in trial.evaluations.items()}
            study.add_trial(
                optuna.trial.create_trial(
                    state={"finished": states.COMPLETE, "pruned": states.PRUNED, "failed": states.FAIL}[state],
                    value=value,
                    params=dict(trial.params),
                    distributions=self._space,
                    intermediate_values=curve,
                )
            )
        return study

    def conclude(self, trials: Sequence[Trial], folder: Path) -> tuple[dict[str, Any], str]:
        (folder / "optuna.db").unlink(missing_ok=True)
        self._study(trials, f"sqlite:///{folder.absolute() / 'optuna.db'}")
        if not (finished := [trial for trial in trials if trial.state == "finished"]):
            return {"best": None}, "No trial ran to its end."
        best = max(finished, key=lambda trial: trial.value)
        score = estimate(list(best.last.scoring.values()))
        as_hydra = {"name": "optuna", "best_params": dict(best.params), "best_value": best.value}
        files.write_text(folder / "optimization_results.yaml", yaml.safe_dump(as_hydra, sort_keys=False))
        steps = sum(trial.steps for trial in trials)
        pruned = sum(trial.state == "pruned" for trial in trials)
        words = (
            f"The best is job {best.number}, {shlex.join(best.varied)}. On the {score.tasks} held-out tasks that "
            f"had no part in the choice, its model scores {score}."
        )
        if pruned:
            words += f"\n{pruned} of {len(trials)} trials were stopped early, and the search took {steps} steps in all."
        return {"best": best.number, "overrides": list(best.varied), "score": asdict(score), "steps": steps}, words
