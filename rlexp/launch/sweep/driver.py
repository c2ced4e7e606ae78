"""A sweep from its plan to its table."""

import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from rlexp.config.build import validate
from rlexp.config.grammar import quoted
from rlexp.config.tree import Tree
from rlexp.core import files
from rlexp.core.errors import Fault, UserError, how_to_resume
from rlexp.jobs.compare import compare
from rlexp.launch.slurm import scheduler
from rlexp.launch.sweep import planning, results, search, submitit
from rlexp.launch.sweep.launcher import run_jobs
from rlexp.launch.sweep.request import Request
from rlexp.launch.sweep.slots import slots
from rlexp.plan.options import Command
from rlexp.plan.overrides import resumed_folder
from rlexp.plan.paths import freeze_code
from rlexp.plan.settings import Settings
from rlexp.plan.sweep_options import Grid
from rlexp.runs import sweeps
from rlexp.runs.folder import METRICS, RunFolder, check_free, new_path, read_lines
from rlexp.runs.summary import store_for
from rlexp.runs.sweeps import Sweep
from rlexp.runs.trackers.background import TRACKERS, Trackers
from rlexp.runs.trackers.base import Subject

STOPS = {"no_signal": "it stopped for lack of signal", "collapsed": "its model collapsed"}


def is_sweep(folder: Path | None) -> bool:
    return bool(folder and (folder / sweeps.FILE).is_file())


def run_sweep(command: Command, request: Request) -> Path | None:
    """Returns its folder, unless it is a dry run."""
    resumed = resumed_folder(request.overrides)
    if resumed and not is_sweep(resumed):
        raise UserError(f"resume={resumed} holds no sweep. To resume a single run, leave out -m.")
    if resumed:
        sweep, settings = planning.plan_resume(resumed, request.overrides)
        search.take_up(sweep, request)
    elif request.sweeper == "basic":
        validate(Grid, request.sweeper_options, "hydra.sweeper")
        sweep, settings = planning.plan(command, request.grid(), request.own_folders)
    else:
        sweep, settings = search.begin(command, request)
    if launcher := request.launcher:
        sweep.parallel = launcher.parallel
        sweep.submitit = launcher.submitit
    run = settings[0].run
    queue = None
    if sweep.submitit is not None:
        queue = submitit.launcher_options(sweep.submitit, settings)
        scheduler.check_tracking()
    for tracker in run.tracker:
        TRACKERS[tracker].check()
    if not resumed and run.output_dir:
        for folder in (Path(run.output_dir), *sweep.folders(Path(run.output_dir))):
            check_free(folder)
    if run.dry_run:
        with tempfile.TemporaryDirectory() as scratch:
            sweep.write(Path(scratch))
            _raise_failures(sweep, _launch(Path(scratch), sweep, range(len(sweep.jobs)), [], None))
        return None
    if queue:
        scheduler.check_ready()
        if not resumed and run.output_dir and Path(run.output_dir, "slurm").exists():
            raise UserError(f"output_dir={run.output_dir} already holds slurm. Choose another output_dir.")
    path = resumed or (Path(run.output_dir) if run.output_dir else new_path("sweep"))
    with closing(RunFolder(path, new=not resumed)):
        sweep.mlflow_store = store_for(path, sweep.mlflow_store)
        if queue and not resumed:
            sweep.workdir = str(freeze_code([job.config for job in sweep.jobs], path / "slurm"))
        sweep.write(path)
        _run(path, sweep, settings[0], queue)
    return path


def _run(path: Path, sweep: Sweep, first: Settings, queue: Tree | None) -> None:
    endings = list(map(results.ending, sweep.folders(path), sweep.jobs))
    left = [number for number, ending in enumerate(endings) if not ending]
    more = ", and then those that the search adds" if sweep.search else ""
    print(f"Sweep folder: {path}\n{len(left)} of {len(sweep.jobs)} jobs to run{more}", flush=True)
    tracked = ["mlflow"] if "mlflow" in first.run.tracker and sweep.command == "train" else []
    config = {"jobs": len(sweep.jobs), "varied": sorted({word for job in sweep.jobs for word in job.varied})}
    subject = Subject(id=sweep.id, name=path.resolve().name, folder=path, config=config, store=Path(sweep.mlflow_store))
    parent = Trackers(tracked, subject)
    resume = how_to_resume(path)
    try:
        parent.wait_until_open()  # so that the jobs find it
        failures = _launch(path, sweep, left, tracked, queue)
        while added := _more_jobs(path, sweep):
            failures |= _launch(path, sweep, added, tracked, queue)
    except KeyboardInterrupt:
        parent.close("interrupted")
        raise Fault(f"The sweep stopped. {resume}") from None
    except (UserError, Fault):
        parent.close("failed")
        raise
    failures |= {number: STOPS[ending] for number, ending in enumerate(endings) if ending in STOPS}
    if sweep.search:  # it is there to find such settings out
        failures = {n: why for n, why in failures.items() if not results.ending(sweep.folders(path)[n], sweep.jobs[n])}
    ranked = results.ranked(path, sweep)
    found: Tree = {"measure": results.measure(sweep), "ranked": list(map(asdict, ranked))}
    print(f"\n{results.table(ranked, results.measure(sweep))}", flush=True)
    if sweep.search:
        found["search"], words = search.search_of(sweep).conclude(search.trials_of(path, sweep), path)
        print(f"\n{words}", flush=True)
    files.write_json(path / "results.json", found)
    parent.log(0, {"jobs/failed": len(failures)} | ({} if ranked[0].mean is None else {"best/mean": ranked[0].mean}))
    parent.close("failed" if failures else "done")
    _raise_failures(sweep, failures, f"Their output is in {path}/N.log. {resume}")
    if first.run.against:
        print()
        compare([str(path), f"output_dir={quoted(str(path / 'compare'))}"])


def _more_jobs(path: Path, sweep: Sweep) -> Sequence[int]:
    """The numbers of those that a search adds, or else of those that it lets go on."""
    if not sweep.search:
        return []
    count = len(sweep.jobs)
    search.add_jobs(sweep, search.search_of(sweep).propose(search.trials_of(path, sweep)))
    for folder in sweep.folders(path)[count:]:
        check_free(folder)
    numbers = range(count, len(sweep.jobs)) or search.promote(path, sweep)
    sweep.write(path)
    return numbers


def _launch(path: Path, sweep: Sweep, numbers: Sequence[int], tracked: list[str], queue: Tree | None) -> dict[int, str]:
    """Why each job that failed did."""
    for number in numbers:
        print(f"[{number}] {shlex.join(sweep.jobs[number].varied)}", flush=True)
    if queue:
        endings = submitit.run_jobs(path, numbers, queue, sweep.workdir)
    else:
        gpus = max(
            (job.config["backend"].get("gpus") or 1) + job.config["sampler"].get("gpus", 0) for job in sweep.jobs
        )
        endings = run_jobs(path, numbers, slots(sweep.parallel, len(numbers), gpus), sweep.workdir)
    failures = {}
    copies = bool(queue) and not os.environ.get("MLFLOW_TRACKING_URI")  # each job had a store of its own
    for number, status, words in endings:
        if status:
            failures[number] = words if status > 0 else f"it was killed by signal {-status}"
            print(_failure(sweep, number, failures[number]), file=sys.stderr, flush=True)
        if status or copies:  # a job may die before it opens its tracker run, or without closing it
            trackers = Trackers(tracked, job_subject(path, sweep, number))
            for line in read_lines(sweep.folders(path)[number] / METRICS) if copies else ():
                trackers.log(line["step"], {key: line[key] for key in line.keys() - {"step", "format"}})
            ending = results.ending(sweep.folders(path)[number], sweep.jobs[number])
            trackers.close(ending or ("failed" if status else "done"))
    return failures


def job_subject(path: Path, sweep: Sweep, number: int) -> Subject:
    job = sweep.jobs[number]
    folder = sweep.folders(path.absolute())[number]
    config = job.config | {"output_dir": str(folder), "resume": None}
    name = job.config.get("name") or " ".join(job.varied) or folder.name
    return Subject(id=job.id, name=name, folder=folder, config=config, store=Path(sweep.mlflow_store), sweep=sweep.id)


def _failure(sweep: Sweep, number: int, why: str) -> str:
    return f"Job {number} ({shlex.join(sweep.jobs[number].varied)}) failed: {why}"


def _raise_failures(sweep: Sweep, failures: dict[int, str], *advice: str) -> None:
    if failures:
        lines = [_failure(sweep, number, why) for number, why in sorted(failures.items())]
        raise Fault("\n".join([f"{len(failures)} of {len(sweep.jobs)} jobs failed:", *lines, *advice]))
