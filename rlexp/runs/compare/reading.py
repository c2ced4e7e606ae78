"""From folders to runs. Nothing is locked or written, so a run may still be going."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from rlexp.config.tree import flatten
from rlexp.core import files
from rlexp.core.errors import UserError, describe
from rlexp.runs import sweeps
from rlexp.runs.folder import EPISODES, METRICS, read_config, read_lines
from rlexp.runs.scores import Sample, task_scores

Axis = Literal["steps", "tokens", "time"]
FINISHED = ("done", "no_signal", "collapsed")
ONLY_IN_TRAINING = ("trainer.", "backend.")


@dataclass
class HeldOutScores:
    """Of one environment at one step."""

    # metric → task → its value
    values: dict[str, dict[str, float]]
    unscored: int

    @classmethod
    def of(cls, tasks: dict[str, list[tuple[Sample, Any]]]) -> "HeldOutScores":
        """Each episode comes with its number of tokens."""
        samples = {task: [sample for sample, _ in own if sample.reward is not None] for task, own in tasks.items()}
        scored = {task: own for task, own in samples.items() if own}
        found = task_scores(list(scored.values()), max(map(len, tasks.values()))) if scored else {}
        values = {f"eval/{name}": dict(zip(scored, own, strict=True)) for name, own in found.items()}
        if "eval/pass@1" in values:
            values["eval/correct"] = values["eval/pass@1"]
        for task, own in tasks.items():
            others = defaultdict(list)
            for sample, tokens in (pair for pair in own if pair[0].reward is not None):
                parts = {f"eval/reward/parts/{name}": value for name, value in sample.parts}
                for metric, value in _numbers(parts | {"eval/tokens": tokens}).items():
                    others[metric].append(value)
            for metric, numbers in others.items():
                values.setdefault(metric, {})[task] = fmean(numbers)
        return cls(values, sum(map(len, tasks.values())) - sum(map(len, scored.values())))


@dataclass(kw_only=True, eq=False)
class LoggedRun:
    path: Path
    # With dotted keys, and `command`.
    config: dict[str, Any]
    # A sweep's overrides for this job.
    varied: list[str]
    status: str = "not started"
    reason: str = ""
    # Of its verdict, if it has stored one.
    outcome: str = ""
    # step → metric → value
    metrics: dict[int, dict[str, float]] = field(default_factory=dict)
    # environment → step → evaluation
    held_out: dict[str, dict[int, HeldOutScores]] = field(default_factory=dict)

    @property
    def trains(self) -> bool:
        return bool(self.config["command"] == "train")

    @property
    def own_envs(self) -> list[str]:
        """Those with an evaluation, without a training run's eval.envs."""
        return [env for env in self.held_out if not (self.trains and f"eval.envs.{env}.name" in self.config)]

    @property
    def comparable(self) -> bool:
        """`datagen` and `rollout` may sample only training tasks, which gives neither a curve nor a held-out score."""
        only_training_tasks = self.config["command"] == "datagen" or (self.path / EPISODES["train"]).exists()
        return self.trains or bool(self.held_out) or not only_training_tasks

    def positions(self, axis: Axis) -> dict[int, float]:
        """What training had spent by each step. Evaluations and checkpoints do not count."""
        costs = (_cost(line, axis) for line in self.metrics.values())
        try:
            start = min(self.metrics, default=1) - 1  # a fork's parent has spent the rest
            return dict(
                zip([start, *self.metrics], accumulate(costs, initial=start if axis == "steps" else 0), strict=True)
            )
        except KeyError as error:
            raise UserError(f"{self.path / METRICS} has a step without {error}. Use x=steps.") from None


def read_runs(paths: Sequence[Path]) -> tuple[list[LoggedRun], list[Path]]:
    """Each run once, and the paths that hold none: `outputs/*` names other things too."""
    runs: dict[Path, LoggedRun] = {}
    others = []
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Name the folders of runs or sweeps.")
        if not (found := list(_runs_in(path))):
            others.append(path)
        for run in found:
            runs.setdefault(run.path.resolve(), run)
    if not runs:
        raise UserError(f"{paths[0]} is neither a run nor a sweep. For the runs inside it, name {paths[0] / '*'}.")
    return list(runs.values()), others


def _runs_in(path: Path) -> Iterator[LoggedRun]:
    if (path / sweeps.FILE).is_file():
        sweep = sweeps.Sweep.read(path)
        for own, job in zip(sweep.folders(path), sweep.jobs, strict=True):
            if (own / "config.yaml").is_file():
                yield read_run(own, job.varied)
            else:
                yield LoggedRun(path=own, config=_flat(job.config, sweep.command), varied=job.varied)
    elif (path / "config.yaml").is_file() and any((path / name).exists() for name in ("summary.json", "scores.jsonl")):
        yield read_run(path, [])


def read_run(path: Path, varied: list[str]) -> LoggedRun:
    tree = read_config(path)
    scores = path / "scores.jsonl"
    if (path / "summary.json").exists():
        summary = files.read_json(path / "summary.json")
    else:
        summary = {"command": "score", "status": "done" if scores.exists() else "running"}
    try:
        env = str(tree["env"].get("alias") or tree["env"]["type"]).rpartition(":")[2]
        graded = ({"env": env, "step": 0} | line for line in read_lines(scores))
        # `score` does not apply it.
        threshold = None if summary["command"] == "score" else tree["eval"].get("threshold")
        return LoggedRun(
            path=path,
            config=_flat(tree, summary["command"]),
            varied=varied,
            status=summary["status"],
            reason=summary.get("reason", ""),
            outcome=(summary.get("verdict") or {}).get("outcome", ""),
            metrics={line["step"]: _numbers(line) for line in read_lines(path / METRICS)},
            held_out=_evaluations(graded if scores.exists() else read_lines(path / EPISODES["eval"]), threshold),
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"A file in {path} is damaged ({describe(error)}). Restore it, or leave it out.") from error


def _evaluations(episodes: Iterable[dict[str, Any]], threshold: float | None) -> dict[str, dict[int, HeldOutScores]]:
    found: dict[str, dict[int, dict[str, list[Any]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for line in episodes:
        found[line["env"]][line["step"]][line["task_id"]].append((Sample.of(line, threshold), line.get("tokens")))
    return {env: {step: HeldOutScores.of(steps[step]) for step in sorted(steps)} for env, steps in found.items()}


def _flat(tree: dict[str, Any], command: str) -> dict[str, Any]:
    others = {entry["name"]: entry for entry in tree["eval"]["envs"]}
    flat = flatten({"command": command} | tree | {"eval": tree["eval"] | {"envs": others}})
    return {key: value for key, value in flat if command == "train" or not key.startswith(ONLY_IN_TRAINING)}


def _numbers(line: dict[str, Any]) -> dict[str, float]:
    numbers = {key: float(value) for key, value in line.items() if isinstance(value, int | float)}
    return {key: value for key, value in numbers.items() if math.isfinite(value) and key not in ("step", "format")}


def _cost(line: dict[str, float], axis: Axis) -> float:
    if axis == "steps":
        return 1
    # The rate is over all that the step sampled, so this spares reading every training episode.
    return round(line["tokens/per_second"] * line["time/step"]) if axis == "tokens" else line["time/step"]
