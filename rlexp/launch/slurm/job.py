"""`rlexp slurm`: a run as a Slurm job."""

import copy
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from rlexp.core import files
from rlexp.core.errors import UserError
from rlexp.core.options import Options
from rlexp.jobs.run import run_job
from rlexp.launch.slurm import scheduler
from rlexp.launch.slurm.script import Allocation, allocate, script, with_memory
from rlexp.plan import paths
from rlexp.plan.overrides import load_settings, own_options, resumed_folder
from rlexp.plan.placement import gpus_needed
from rlexp.plan.resume import start_or_resume
from rlexp.plan.settings import Settings
from rlexp.runs import provenance
from rlexp.runs.folder import check_free, new_path

# It keeps the layout and the batch, so that it meets the same limits on memory as the full run.
DEBUG = ("trainer.steps=2", "eval.tasks=8", "checkpoint.every=1")
JOB = "slurm/job.json"


class SlurmOptions(Options):
    profile: Literal["full", "debug"] = "full"
    submit: bool = False


def allocation_of(settings: Settings) -> Allocation:
    allocation = allocate(
        settings.cluster, gpus_needed(settings.backend, settings.sampler, settings.cluster.gpus_per_node)
    )
    if allocation.nodes == 1:
        return allocation
    if not settings.runtime.spans_nodes or settings.tree["runtime"].get("address"):
        raise UserError(
            f"The job takes {allocation.nodes} nodes of {allocation.gpus} GPUs, and starts a Ray of its own on them. "
            "Set runtime=ray, with no address."
        )
    if allocation.gpus % settings.sampler.gpus_together:
        raise UserError(
            f"A server cannot span nodes. Make sampler.tensor_parallel divide a node's {allocation.gpus} GPUs."
        )
    return allocation


def slurm_job(words: Sequence[str], own_folders: Sequence[Path]) -> None:
    options, overrides = own_options(SlurmOptions, words)
    resumed = resumed_folder(overrides)
    debug = options.profile == "debug"
    if debug and resumed:
        raise UserError("profile=debug starts a run of two steps, and cannot resume one. Leave one of the two out.")
    settings = load_settings([*overrides, *(DEBUG if debug else ())], own_folders)
    allocation = with_memory(allocation_of(settings), [settings])
    run = settings.run
    for env in (owner["env"] for owner in (settings.tree, *settings.tree["sources"].values())):
        if env["type"] in ("dataset", "harbor") and not (env["path"] or env.get("repo")):  # the job would die of it
            raise UserError(f"env={env['type']} has no tasks of its own. Set env.path.")
    if "mlflow" in run.tracker:
        scheduler.check_tracking()
    if options.submit:
        scheduler.check_ready()
    path = resumed or (Path(run.output_dir) if run.output_dir else None)
    if path:
        _check_folder(path, bool(resumed))

    def text(folder: Path, workdir: Path) -> str:
        return script(settings.cluster, allocation, f"rlexp-{settings.name}", folder, workdir, debug)

    preview = text((path or Path("outputs/RUN")).absolute(), Path.cwd())
    if run.dry_run:
        return print(preview, end="")
    folder = (path or new_path(settings.name)).absolute()
    file = folder / "slurm/job.sh"
    workdir = _write_job(settings, allocation, folder, bool(resumed))
    files.write_text(file, text(folder, workdir))
    if not options.submit:
        print(file.read_text(), end="")
        return print(f"The job is in {file.parent}. Submit it with: sbatch {shlex.quote(str(file))}", file=sys.stderr)
    files.write_text(folder / "slurm/id", job := scheduler.submit(file))
    print(f"Submitted job {job}. Its run folder is {folder}, and its output goes to {folder}/slurm/{job}.log")


def _check_folder(path: Path, resumed: bool) -> None:
    if not resumed:
        check_free(path)
    if (path / "slurm").exists() and not (path / JOB).exists():
        raise UserError(f"{path} already holds a slurm/ that is not rlexp's. Move it, or choose another output_dir.")
    if (
        (marker := path / "slurm/id").exists()
        and scheduler.installed()
        and scheduler.unfinished(job := marker.read_text())
    ):
        raise UserError(
            f"{path} belongs to job {job}, which has not ended. Run `scancel {job}`, or use another folder."
        )


def _write_job(settings: Settings, allocation: Allocation, folder: Path, resumed: bool) -> Path:
    """Returns the directory to run in."""
    tree = copy.deepcopy(settings.tree)
    if allocation.nodes > 1:
        tree["runtime"]["nodes"] = allocation.nodes
    (folder / "slurm").mkdir(parents=True, exist_ok=True)
    files.write_json(folder / JOB, {"config": tree})  # first, as it marks the folder as ours
    if resumed:  # its config already says where its code is
        workdir = folder / "slurm/code" if (folder / "slurm/code").is_dir() else Path.cwd()
    else:
        for earlier in folder.glob("slurm/code*"):
            shutil.rmtree(earlier)
        provenance.store(folder / "slurm/provenance", ())
        workdir = paths.freeze_code([tree], folder / "slurm")
    files.write_json(folder / JOB, {"config": tree})
    return workdir


def run_slurm_job(folder: Path) -> None:
    settings = start_or_resume(files.read_json(folder / JOB)["config"], folder)
    if settings.run.command != "train":
        raise UserError(f"This is a run of `rlexp {settings.run.command}`. Continue it with `rlexp resume=DIR`.")
    run_job(settings)
