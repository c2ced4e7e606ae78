"""A sweep that adds jobs as it goes, by what the earlier ones came to."""

from collections.abc import Sequence
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

from rlexp.config.build import validate
from rlexp.config.grammar import is_sweep, key_of, sweep
from rlexp.config.tree import merge
from rlexp.core.errors import UserError
from rlexp.launch.sweep import planning, results
from rlexp.launch.sweep.halving import promoted
from rlexp.launch.sweep.optuna_search import OptunaSearch
from rlexp.launch.sweep.request import Request, is_for_the_sweep
from rlexp.launch.sweep.seed_search import SeedSearch
from rlexp.launch.sweep.trials import Proposal, Search, Trial, halves
from rlexp.plan.loader import Configs
from rlexp.plan.options import Command
from rlexp.plan.settings import Settings
from rlexp.plan.sweep_options import MAX_JOBS, SWEEPERS, Optuna, Seeds
from rlexp.runs.summary import Summary
from rlexp.runs.sweeps import Sweep


def begin(command: Command, request: Request) -> tuple[Sweep, list[Settings]]:
    """With its first jobs."""
    overrides = [word for word in request.overrides if not is_for_the_sweep(word)]
    fixed = [word for word in overrides if not is_sweep(word)]
    options = validate(SWEEPERS[request.sweeper], request.sweeper_options, "hydra.sweeper").model_dump()
    planned = Sweep(command=command, jobs=[], parallel=options.get("n_jobs", 1))
    planned.search = {
        "sweeper": request.sweeper,
        "options": options,
        "space": [word for word in overrides if is_sweep(word)],
        "overrides": fixed,
        "folders": [str(folder.absolute()) for folder in request.own_folders],
    }
    search = search_of(planned)
    first = search.propose([])
    tried = search.corners() if isinstance(search, OptunaSearch) else [proposal.varied for proposal in first]
    for own in tried:
        settings = planning.add_job(
            Sweep(command=command, jobs=[], parallel=1), [*fixed, *own], [], request.own_folders
        )
        if command not in ("train", "eval") or not settings.run.eval.tasks or settings.run.against:
            raise UserError(f"hydra/sweeper={request.sweeper} goes by one model's held-out reward. Use a plain sweep.")
    return planned, add_jobs(planned, first)


def take_up(sweep: Sweep, request: Request) -> None:
    """A resume may change the search's options, such as its budget."""
    given = {key: value for key, value in request.sweeper_options.items() if key != "params"}
    typed = {key_of(word).split(".")[2] for word in request.overrides if key_of(word).startswith("hydra.sweeper.")}
    if "params" in typed or (typed and not sweep.search):
        raise UserError("A resumed sweep keeps its sweeper and what it sweeps. Leave out hydra.sweeper.*.")
    if sweep.search:
        sweep.search["options"] = merge(sweep.search["options"], {key: given[key] for key in typed})
        if "n_jobs" in typed:
            sweep.parallel = given["n_jobs"]
        search_of(sweep)


def search_of(planned: Sweep) -> Search:
    saved = planned.search
    assert saved
    with chdir(_workdir(planned)):
        names = Configs.of(saved["overrides"], list(map(Path, saved["folders"]))).options
    if saved["sweeper"] == "optuna":
        return OptunaSearch(validate(Optuna, saved["options"], "hydra.sweeper"), saved["space"], names)
    budget = validate(Seeds, saved["options"], "hydra.sweeper").n_trials
    seed = next((word.partition("=")[2] for word in reversed(saved["overrides"]) if key_of(word) == "seed"), "0")
    if not seed.isdecimal():
        raise UserError(f"seed={seed} is the first of the seeds here. Give a number.")
    return SeedSearch(sweep(saved["space"], MAX_JOBS, names), int(seed), budget)


def add_jobs(sweep: Sweep, proposals: Sequence[Proposal]) -> list[Settings]:
    assert sweep.search
    added = []
    with chdir(_workdir(sweep)):  # the overrides may name files
        for varied, params in proposals:
            folders = list(map(Path, sweep.search["folders"]))
            added.append(planning.add_job(sweep, [*sweep.search["overrides"], *varied], varied, folders))
            sweep.jobs[-1].params = dict(params)
            if sweep.command == "train" and sweep.search["options"].get("prune"):
                sweep.jobs[-1].passed = []
    return added


def promote(path: Path, sweep: Sweep) -> list[int]:
    """The numbers of the trials that now have steps to train. A short trial's rungs may fall on one step."""
    folders = sweep.folders(path)
    while going_on := promoted(trials_of(path, sweep)):
        for trial in going_on:
            sweep.jobs[trial.number].passed = list(trial.at_rungs)
        numbers = [trial.number for trial in going_on]
        if left := [number for number in numbers if not results.ending(folders[number], sweep.jobs[number])]:
            return left
    return []


def _workdir(sweep: Sweep) -> Path:
    return Path(sweep.workdir) if Path(sweep.workdir).is_dir() else Path.cwd()


def trials_of(path: Path, sweep: Sweep) -> list[Trial]:
    trials = []
    for number, (folder, job) in enumerate(zip(sweep.folders(path), sweep.jobs, strict=True)):
        ending = results.ending(folder, job)
        evaluations = halves(folder) if ending else {}
        if ending and not evaluations and Summary.read(folder).eval["after"] is not None:
            raise UserError(
                f"Job {number} has too few held-out tasks to split in two. Raise eval.tasks in a new sweep."
            )
        summary = Summary.read(folder) if evaluations else Summary()
        trial = Trial(
            number=number,
            varied=job.varied,
            params=job.params,
            state="failed" if not evaluations else "pruned" if ending == "pruned" else "finished",
            evaluations=evaluations,
            steps=summary.steps - summary.start,
        )
        if evaluations and ending != "collapsed":  # its place goes to the next best
            trial = replace(trial, at_rungs=[*(job.passed or ()), *([trial.value] if ending == "pruned" else [])])
        trials.append(trial)
    return trials
