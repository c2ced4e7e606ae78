"""The checks, in order. One that fails stops only those that need its result."""

import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from rlexp.core.components import Clock
from rlexp.core.errors import UserError, counted, describe
from rlexp.core.machine import visible_gpus
from rlexp.core.options import Options
from rlexp.jobs.train.job import package_checks
from rlexp.jobs.train.run_sources import task_streams
from rlexp.launch.preflight import outside
from rlexp.launch.slurm import scheduler
from rlexp.launch.slurm.job import allocation_of
from rlexp.models.chat import ChatFormat
from rlexp.plan.autos import WARM_START
from rlexp.plan.describe import describe_choices, describe_placement, planned_choices
from rlexp.plan.overrides import load_settings, own_options
from rlexp.plan.placement import Placement, check_room, place_parts
from rlexp.plan.plan import make_plan, read_tasks
from rlexp.plan.settings import Settings
from rlexp.plan.tasks import RunTasks
from rlexp.rollout.opening import OpenSource, open_sources
from rlexp.rollout.tasks import Tasks, held_out_of
from rlexp.runs import checkpoints
from rlexp.runs.folder import check_free


class PreflightOptions(Options):
    fetch: bool = False


class Checklist:
    def __init__(self) -> None:
        self.problems: list[str] = []

    async def check(self, name: str, work: Callable[[], Any]) -> Any:
        """Its result, or None if it failed. A result that is text is shown."""
        try:
            result = await found if inspect.isawaitable(found := work()) else found
        except Exception as error:  # whatever it is, the job would die of it
            self.problems.append(f"{name}: {describe(error)}")
            return self.say("FAILED", name)
        self.say("ok", f"{name}: {result}" if isinstance(result, str) else name)
        return True if result is None else result

    def say(self, verdict: str, text: str) -> None:
        print(f"{verdict:<8}{text}", flush=True)


async def preflight(words: Sequence[str], own_folders: Sequence[Path]) -> None:
    options, overrides = own_options(PreflightOptions, words)
    settings = load_settings(overrides, own_folders)
    report = Checklist()
    for name, check in package_checks(settings).items():
        await report.check(name, check)
    placement = await _placement(settings, report)
    await _endpoints(settings, placement, report)
    async with AsyncExitStack() as stack:
        opened: dict[str, OpenSource] = {}
        tasks = await _tasks(settings, opened, report, stack)
        await _folder(settings, tasks, report)
        await _model(settings, placement, tasks, opened, options.fetch, report)
    if count := len(report.problems):
        raise UserError("\n".join([f"{counted(count, 'problem')}:", *(f"- {text}" for text in report.problems)]))
    print(f"\n{describe_placement(settings, placement) if placement else ''}No problem was found.")


async def _placement(settings: Settings, report: Checklist) -> Placement | None:
    """For the Slurm site if this machine can submit there or its GPUs are described; otherwise for this machine."""
    queued = "SLURM_JOB_ID" not in os.environ and bool(scheduler.installed() or settings.cluster.gpu_gb)
    available = settings.cluster.gpus_per_node if queued else len(visible_gpus())
    if queued:
        print(f"Checking for Slurm nodes of {available} GPUs, as the `cluster` group has them (cluster=cpu has none).")
    if not (
        placement := await report.check("layout", partial(place_parts, settings.backend, settings.sampler, available))
    ):
        return None
    if queued:
        await report.check("Slurm allocation", partial(allocation_of, settings))
        await report.check("MLflow's store", scheduler.check_tracking)
    elif not settings.runtime.spans_nodes:
        await report.check("GPUs", partial(check_room, settings.backend, settings.sampler, available))
    await report.check("sampler", placement.sampler.check)
    return placement


async def _endpoints(settings: Settings, placement: Placement | None, report: Checklist) -> None:
    if placement:
        for url in placement.sampler.outside_urls:
            work = partial(placement.sampler.check_outside, url, settings.model, settings.trainer.lora_rank)
            await report.check(f"{placement.sampler.label} at {url}", work)
    if "mlflow" in settings.run.tracker and (uri := os.environ.get("MLFLOW_TRACKING_URI", "")).startswith("http"):
        await report.check("MLflow server", partial(outside.check_url, uri, "MLFLOW_TRACKING_URI"))
    if (head := settings.runtime.head) not in (None, "auto", "local"):
        await report.check("Ray head", partial(outside.check_port, str(head), "runtime.address"))


async def _tasks(
    settings: Settings, opened: dict[str, OpenSource], report: Checklist, stack: AsyncExitStack
) -> RunTasks | None:
    earlier = len(report.problems)
    for spec in settings.specs:
        opening = partial(open_sources, [spec], settings.shared(Clock()), stack)
        opened |= await report.check(f"programs of {spec.name}", opening) or {}
        read = (lambda env: next(Tasks(env, 0).training())) if spec.share else held_out_of
        await report.check(f"data of {spec.name}", partial(read, spec.env))
    if len(report.problems) > earlier:
        return None
    return await report.check("tasks, against the reward", partial(read_tasks, settings, opened, may_open=True))


async def _folder(settings: Settings, tasks: RunTasks | None, report: Checklist) -> None:
    if not (resume := settings.run.resume):
        return await report.check("output folder", partial(check_free, Path(settings.run.output_dir or "outputs/new")))

    def read() -> str:
        saved, progress = checkpoints.latest(Path(resume))
        if progress.step:
            settings.backend.check_checkpoint(saved)
        if tasks:
            task_streams(settings.local_sources, tasks, progress)
        return f"step {progress.step}"

    await report.check("checkpoint", read)


async def _model(
    settings: Settings,
    placement: Placement | None,
    tasks: RunTasks | None,
    opened: dict[str, OpenSource],
    fetch: bool,
    report: Checklist,
) -> None:
    if not (chat := await report.check("model's tokenizer", partial(ChatFormat, settings.model))):
        return report.say("skipped", "weights, prompts, disk and memory, which need the model")
    hosted = settings.backend.hosted
    if not hosted:
        await report.check("model's weights", partial(outside.check_weights, settings, fetch))
    if tasks and not await report.check("prompts", partial(tasks.check_prompts, chat)):
        tasks = None
    if not placement:
        return report.say("skipped", "derived settings, disk and memory, which need the layout")
    if not (
        plan := await report.check("derived settings", partial(make_plan, settings, placement, chat, tasks, opened))
    ):
        return None
    print(describe_choices(planned_choices(plan)), end="")
    if hosted:
        return report.say("skipped", "weights, disk and memory, which are the service's")
    path = Path(settings.run.resume or settings.run.output_dir or "outputs")
    may_warm = bool(settings.trainer.warm_start) or WARM_START in plan.for_pilot
    await report.check("disk", partial(outside.check_disk, path, plan.disk_needed(may_warm)))
    if not plan.footprint:
        report.say("skipped", "memory, which the back end manages")
    elif plan.footprint.room:
        await report.check("memory", plan.check_memory)
    else:
        report.say("skipped", "memory: set cluster.gpu_gb to the size of the job's GPUs")
