"""From a command's arguments to a sweep's jobs. A mistake in the last job stops the first."""

import copy
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rlexp.config import registry
from rlexp.config.grammar import apply, is_sweep, key_of, quoted
from rlexp.config.tree import Tree
from rlexp.core.errors import UserError
from rlexp.core.options import AUTO
from rlexp.launch.sweep.request import is_for_the_sweep
from rlexp.plan.options import Command
from rlexp.plan.overrides import load_settings
from rlexp.plan.resume import continuing
from rlexp.plan.settings import Settings, build
from rlexp.runs.folder import read_config, upgraded
from rlexp.runs.sweeps import Sweep, SweepJob
from rlexp.runs.trained_on import run_of

# The sweep's own files are in these.
RESERVED = ("slurm", "derived", "compare")


def plan(command: Command, jobs: list[list[str]], own_folders: Sequence[Path]) -> tuple[Sweep, list[Settings]]:
    planned = Sweep(command=command, jobs=[], parallel=1)
    settings = [add_job(planned, job, _varied(job, jobs), own_folders) for job in jobs]
    return planned, settings


def add_job(sweep: Sweep, overrides: Sequence[str], varied: list[str], own_folders: Sequence[Path]) -> Settings:
    number = len(sweep.jobs)
    own = ["hydra.mode=MULTIRUN", f"hydra.job.num={number}", f"hydra.job.id={number}"]
    if sweep.output_dir:  # it may hold the time
        own.append(f"hydra.sweep.dir={quoted(sweep.output_dir)}")
    settings = load_settings([*overrides, *own], own_folders, sweep.command)  # type: ignore[arg-type]
    if not sweep.jobs:
        sweep.output_dir = settings.run.output_dir
    elif (settings.run.output_dir, settings.run.dry_run) != (sweep.output_dir, sweep.jobs[0].config["dry_run"]):
        raise UserError("output_dir and dry_run are the same for all jobs of a sweep. Give each one value.")
    subdir = settings.tree["hydra"].pop("subdir", "")
    for tree, more in _with_its_rival(settings):
        job = SweepJob(varied=varied + more, config=tree, subdir=subdir and os.path.normpath(Path(subdir, *more)))
        _check_subdir(sweep, job)
        sweep.jobs.append(job)
    return settings


def _with_its_rival(settings: Settings) -> list[tuple[Tree, list[str]]]:
    """An evaluation `against` another model is two jobs, the other model's first."""
    if not (name := settings.run.against):
        return [(settings.tree, [])]
    model = settings.tree["model"] | {"name": name, "revision": None}
    if name == "start":
        if not (run := run_of(settings.model.name)):
            raise UserError(
                f"against=start needs a run in model.name, and {settings.model.name} is none. Name a model."
            )
        model = read_config(run)["model"]
        model |= {key: settings.tree["model"][key] for key in ("chat_template_kwargs", "tool_format")}
    rival = build(settings.tree | {"model": model, "against": settings.model.name}).tree
    pair = (rival, settings.tree | {"against": rival["model"]["name"]})
    return [(tree, [f"model.name={tree['model']['name']}"]) for tree in pair]


def _check_subdir(sweep: Sweep, job: SweepJob) -> None:
    if not job.subdir:
        return
    path = Path(job.subdir)
    if path.is_absolute() or not path.parts or path.parts[0] in ("..", *RESERVED):
        raise UserError(f"hydra.sweep.subdir gives {job.subdir!r}. Name a new folder inside the sweep's.")
    if any(len(os.fsencode(part)) > 255 for part in path.parts):
        raise UserError(f"hydra.sweep.subdir gives {job.subdir!r}, which is too long for a folder. Shorten it.")
    if any(path.is_relative_to(other) or other.is_relative_to(path) for other in sweep.folders(Path())):
        raise UserError(f"hydra.sweep.subdir gives two jobs the folder {path}. Add ${{hydra.job.num}} to it.")


def _varied(job: list[str], combinations: list[list[str]]) -> list[str]:
    """As the user typed them, without the escapes that Hydra adds."""
    swept = [word for place, word in enumerate(job) if any(other[place] != word for other in combinations)]
    return [re.sub(r"\\(\W)", r"\1", word) for word in swept]


def plan_resume(folder: Path, overrides: Sequence[str]) -> tuple[Sweep, list[Settings]]:
    """The overrides apply to every job."""
    saved = Sweep.read(folder)
    changes = [override for override in overrides if key_of(override) != "resume" and not is_for_the_sweep(override)]
    if any(key_of(override) in registry.GROUPS or is_sweep(override) for override in changes):
        raise UserError(f"A resumed sweep keeps its jobs. Run `rlexp resume={folder}`, or start a new sweep.")
    settings = []
    for own, job in zip(saved.folders(folder), saved.jobs, strict=True):
        # A job may have been resumed by itself, with more steps.
        tree = read_config(own) if (own / "config.yaml").exists() else upgraded(job.config)
        steps = [one["trainer"]["steps"] for one in (tree, job.config) if one["trainer"]["steps"] != AUTO]
        tree = tree | {"trainer": tree["trainer"] | {"steps": max(steps, default=AUTO)}}
        settings.append(continuing(tree, build(apply(copy.deepcopy(tree), changes)), folder))
    jobs = [replace(job, config=one.tree) for job, one in zip(saved.jobs, settings, strict=True)]
    if saved.search:
        saved.search["overrides"] += changes
    return replace(saved, jobs=jobs), settings
