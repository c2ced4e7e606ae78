"""A sweep's jobs as a Slurm array, with the options and the executor of Hydra's submitit launcher.

The launcher's own `launch` stops waiting at the first job that dies, and cannot cancel the rest.
"""

import importlib.util
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from rlexp.core.errors import Fault, UserError, shorten, suggest
from rlexp.launch.slurm import scheduler
from rlexp.launch.slurm.script import allocate, gres, preamble, with_memory
from rlexp.launch.sweep.launcher import Output, start_job
from rlexp.plan.placement import gpus_needed
from rlexp.plan.settings import Settings

POLL_SECONDS = 10
# How long squeue may fail before the sweep stops watching.
SILENCE_SECONDS = 900
# A job that runs out of time saves and is requeued, this often.
REQUEUES = 20
GPU_OPTIONS = {"gres", "gpus_per_node", "gpus_per_task"}


def launcher_options(given: dict[str, Any], jobs: Sequence[Settings]) -> dict[str, Any]:
    """The `cluster` group's settings for the largest job, under the launcher's own."""
    if not importlib.util.find_spec("submitit") or not importlib.util.find_spec(
        "hydra_plugins.hydra_submitit_launcher"
    ):
        raise UserError("hydra/launcher=submitit_slurm needs its package. Run: pip install hydra-submitit-launcher")
    from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    known = {field.name for field in fields(SlurmQueueConf)} - {
        "_target_",
        "submitit_folder",
        "nodes",
        "tasks_per_node",
    }
    if unknown := given.keys() - known:
        raise UserError(f"hydra.launcher.{min(unknown)} cannot be set. {suggest(min(unknown), known)}")
    site = jobs[0].cluster
    if any(job.cluster != site for job in jobs):
        raise UserError("The jobs of a sweep share one Slurm array. Give each cluster.* option one value.")
    allocation = allocate(site, max(gpus_needed(job.backend, job.sampler, site.gpus_per_node) for job in jobs))
    if allocation.nodes > 1:
        raise UserError("A sweep's job has one node. Submit each larger run with `rlexp slurm`.")
    ours = site.model_dump(include={"partition", "account", "qos", "constraint"}) | {
        "name": "rlexp-sweep",
        "timeout_min": site.minutes,
        "cpus_per_task": None if "cpus_per_gpu" in given else allocation.cpus,
        "gres": None if GPU_OPTIONS & given.keys() else gres(site, allocation),
        "mem_gb": None if any(name.startswith("mem") for name in given) else with_memory(allocation, jobs).memory_gb,
        "signal_delay_s": site.warning_seconds,
        "max_num_timeout": REQUEUES,
        "additional_parameters": site.sbatch,
        "setup": preamble(site),
    }
    try:
        merged: Any = OmegaConf.to_container(OmegaConf.merge(OmegaConf.structured(SlurmQueueConf), ours, given))
    except OmegaConfBaseException as error:
        raise UserError(f"hydra.launcher.{error.full_key}: {str(error).splitlines()[0]}.") from error
    return {name: value for name, value in merged.items() if name in known and value is not None}


class ArrayJob:
    """What submitit runs on a node. It calls `checkpoint` before it requeues the job."""

    def __call__(self, folder: Path, number: int, workdir: str) -> int:
        earlier = signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm sends submitit's signal to every process
        self._process = start_job(folder, number, {}, workdir)
        signal.signal(signal.SIGUSR2, earlier)
        while (status := self._process.poll()) is None:  # Slurm has the deadline
            time.sleep(0.2)
        return status

    def checkpoint(self, *arguments: Any) -> Any:
        from submitit.helpers import DelayedSubmission

        self._process.communicate()
        return DelayedSubmission(ArrayJob(), *arguments)


def run_jobs(
    folder: Path, numbers: Sequence[int], options: dict[str, Any], workdir: str
) -> Iterator[tuple[int, int, str]]:
    """Yields each job's number, exit status and last words as it ends. Ctrl-C cancels the jobs, which save."""
    if not numbers:
        return
    outputs = {number: Output(folder, number) for number in numbers}
    jobs = dict(zip(numbers, _submit(folder, numbers, options, workdir), strict=True))
    array = next((job.job_id.partition("_")[0] for job in jobs.values()), "")
    heard = time.monotonic()
    if jobs:
        print(f"Submitted as Slurm job {array}. They go on if this command is killed.", flush=True)
    try:
        while jobs:
            time.sleep(POLL_SECONDS)
            queued = {job.job_id for job in jobs.values()}
            try:
                queued = scheduler.unfinished(array)
                heard = time.monotonic()
            except Fault:
                if time.monotonic() - heard > SILENCE_SECONDS:
                    raise
            for number, job in list(jobs.items()):
                outputs[number].show()
                if job.job_id not in queued:
                    del jobs[number]
                    yield number, *_ending(job, outputs[number])
    except KeyboardInterrupt:
        scheduler.cancel(array)
        raise


def _submit(folder: Path, numbers: Sequence[int], options: dict[str, Any], workdir: str) -> list[Any]:
    import submitit
    from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf

    plain = {field.name for field in fields(BaseQueueConf)}
    named = {name if name in plain else f"slurm_{name}": value for name, value in options.items()}
    requeues = named.pop("slurm_max_num_timeout")
    executor = submitit.AutoExecutor(folder.absolute() / "slurm/%j", cluster="slurm", slurm_max_num_timeout=requeues)
    executor.update_parameters(**named)
    try:
        with executor.batch():
            return [executor.submit(ArrayJob(), folder.absolute(), number, workdir) for number in numbers]
    except submitit.core.utils.FailedJobError as error:
        raise UserError(
            f"Slurm refused the jobs: {shorten(str(error), 500)}\nCheck cluster.* and hydra.launcher.*"
        ) from error


def _ending(job: Any, output: Output) -> tuple[int, str]:
    if job.paths.result_pickle.exists():
        with suppress(RuntimeError):  # submitit's own failures
            return job.result(), output.last_words
    return 1, f"Slurm ended it; see {job.paths.stderr}"
