"""What a sweep's jobs came to, ranked, with the mean and the spread over seeds."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

from rlexp.config.grammar import key_of
from rlexp.core.options import AUTO
from rlexp.launch.sweep.halving import rung_steps
from rlexp.launch.sweep.trials import halves
from rlexp.runs.folder import METRICS, read_config, read_lines
from rlexp.runs.summary import LAST_STEPS, Summary
from rlexp.runs.sweeps import Sweep, SweepJob
from rlexp.runs.verdict.history import has_control

CHOOSING = "reward on the half of the held-out tasks that chooses"


@dataclass(frozen=True, kw_only=True)
class JobResult:
    """Of the jobs that differ only in their seed."""

    overrides: list[str]
    jobs: list[int]
    failed: list[int]
    pruned: list[int]
    values: list[float]
    mean: float | None
    std: float | None


def ending(folder: Path, job: SweepJob) -> str | None:
    """`done`, `pruned`, `collapsed` or `no_signal`. None if the job has work left."""
    if (folder / "scores.jsonl").exists():
        return "done" if _mean(folder / "scores.jsonl", "reward") is not None else None
    if not (folder / "summary.json").exists():
        return None
    summary = Summary.read(folder)
    if summary.command != "train":
        return "done" if summary.status == "done" else None
    if summary.status == "no_signal" and "trained" in summary.episodes:
        patience = [config["trainer"]["no_signal_patience"] for config in (read_config(folder), job.config)]
        return None if patience[1] > patience[0] else "no_signal"
    if summary.status == "pruned":
        return "pruned" if summary.steps >= rung_steps(folder)[len(job.passed or ())] else None
    if summary.status == "collapsed":
        return "collapsed" if read_config(folder).get("stop") == job.config.get("stop") else None
    if summary.status == "done" and job.config.get("control") and not has_control(folder):
        return None
    if summary.status == "done" and summary.reason:  # by a rule under `stop`
        return "done" if read_config(folder).get("stop") == job.config.get("stop") else None
    steps = job.config["trainer"]["steps"]
    return "done" if summary.status == "done" and (steps == AUTO or summary.steps >= steps) else None


def measure(sweep: Sweep) -> str:
    if sweep.search:
        return CHOOSING
    if sweep.command != "train":
        return "reward"
    evaluated = all(job.config["eval"]["tasks"] for job in sweep.jobs)
    return "held-out reward" if evaluated else f"training reward of the last {LAST_STEPS} steps"


def ranked(folder: Path, sweep: Sweep) -> list[JobResult]:
    alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for number, job in enumerate(sweep.jobs):
        alike[tuple(word for word in job.varied if key_of(word) != "seed")].append(number)
    folders = sweep.folders(folder)
    results = []
    for overrides, numbers in alike.items():
        endings = {number: ending(folders[number], sweep.jobs[number]) for number in numbers}
        found = [_value(folders[number], sweep) for number in numbers if endings[number] not in (None, "pruned")]
        values = [value for value in found if value is not None]
        result = JobResult(
            overrides=list(overrides),
            jobs=numbers,
            failed=[number for number in numbers if endings[number] not in ("done", "pruned")],
            pruned=[number for number in numbers if endings[number] == "pruned"],
            values=values,
            mean=fmean(values) if values else None,
            std=stdev(values) if len(values) > 1 else None,
        )
        results.append(result)
    return sorted(results, key=lambda result: (result.mean is None, -(result.mean or 0)))


def table(results: list[JobResult], measured: str) -> str:
    def number(value: float | None) -> str:
        return "-" if value is None else f"{value:.3f}"

    rows = [["rank", "mean", "std", "seeds", "jobs", "failed", "settings"]]
    for rank, result in enumerate(results, 1):
        numbers = [",".join(map(str, jobs)) or "-" for jobs in (result.jobs, result.failed)]
        figures = [number(result.mean), number(result.std), str(len(result.values))]
        rows.append(
            [
                str(rank) if result.values else "pruned" if result.pruned else "-",
                *figures,
                *numbers,
                " ".join(result.overrides),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join([f"Ranked by {measured}:", *lines])


def _value(folder: Path, sweep: Sweep) -> float | None:
    if sweep.search:
        evaluations = halves(folder)
        return fmean(evaluations[max(evaluations)].choosing.values()) if evaluations else None
    if sweep.command == "score":
        return _mean(folder / "scores.jsonl", "reward")
    if measure(sweep) in ("reward", "held-out reward"):
        return Summary.read(folder).eval["after"]
    return _mean(folder / METRICS, "reward/mean", LAST_STEPS)


def _mean(file: Path, key: str, last: int = 0) -> float | None:
    values = [line[key] for line in read_lines(file) if line.get(key) is not None][-last:]
    return fmean(values) if values else None
