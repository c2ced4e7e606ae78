"""Opens the parts of a run as its plan says, runs the pilot between them, and joins them into the loop."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rlexp.core import files
from rlexp.core.components import Clock
from rlexp.core.models import Learner, Sampler, Weights
from rlexp.core.placement import Cluster
from rlexp.core.waiting import deadline
from rlexp.jobs.gateway import open_gateway
from rlexp.jobs.train.display import Display
from rlexp.jobs.train.endings import Stopper
from rlexp.jobs.train.held_out import Evaluator
from rlexp.jobs.train.loop import Loop, LoopOptions
from rlexp.jobs.train.pilot import PilotOutcome, run_pilot
from rlexp.jobs.train.pilot_tasks import PilotTasks
from rlexp.jobs.train.recorder import Recorder
from rlexp.jobs.train.run_sources import RunSources, task_streams
from rlexp.jobs.train.state import RunState
from rlexp.jobs.train.warm_start import WarmStart
from rlexp.jobs.train.workers import in_workers
from rlexp.models.chat import ChatFormat
from rlexp.models.settings import LocalOptions, Site
from rlexp.plan.describe import describe_choices, describe_pilot
from rlexp.plan.plan import Plan
from rlexp.plan.settings import Settings
from rlexp.rollout.opening import OpenSource, Runners, make_runners
from rlexp.rollout.runner import Runs
from rlexp.rollout.token_policy import TokenPolicies
from rlexp.runs import trained_on
from rlexp.runs.checkpoints import rate_factor
from rlexp.runs.folder import METRICS, WARM_FOLDER, RunFolder, new_path, starting_model
from rlexp.training.teacher import Teacher

if TYPE_CHECKING:
    from rlexp.jobs.train.hosting import Hosting


async def assemble(
    plan: Plan,
    opened: dict[str, OpenSource],
    cluster: Cluster,
    teacher: Teacher | None,
    clock: Clock,
    state: RunState,
    stack: AsyncExitStack,
) -> tuple[Loop, str]:
    """Also returns why the pilot found that the run cannot learn, if it did."""
    summary = state.summary
    progress = state.progress
    run = plan.now.run

    # What may still be refused comes first, since a new run has no folder until then.
    streams = task_streams(plan.now.local_sources, plan.tasks, progress if state.checkpoint else None, bool(state.fork))
    hosting = await _hosting(plan, stack)
    learner, weights = await _open_learner(plan, cluster, state, stack)
    if not state.folder:
        path = Path(run.output_dir or new_path(plan.now.name))
        state.folder = stack.enter_context(closing(RunFolder(path, new=True)))
    folder = state.folder
    if state.is_new:
        earlier = trained_on.of_start(plan.now.model.name, state.fork.run if state.fork else None)
        trained_on.write(folder.path, earlier | plan.tasks.to_be_trained_on())
    if state.fork and plan.now.trainer.warm_start:  # so that it outlives its parent
        files.link_tree(state.fork.run / WARM_FOLDER / "model", folder.path / WARM_FOLDER / "model")

    sampler = await plan.placement.sampler.open(weights, Site(cluster=cluster, folder=folder.path, run_id=summary.id))
    stack.push_async_callback(sampler.close)
    plan.chat.limit_context(sampler.context)
    rollouts = _Rollouts(opened, cluster, sampler, plan.chat, clock)
    piloted = await _pilot(plan, rollouts, learner, state)
    plan = state.plan = piloted.plan
    settings = plan.now

    runners = await rollouts.open(settings, stack)
    goal = state.warm_start.goal(plan, opened, runners[settings.name, "train"]) if state.warm_start else None
    training = {
        spec.name: spec.training_runner(runners[spec.name, "train"], plan.chat) for spec in settings.local_sources
    }
    if hosting:
        await hosting.open(folder.path, progress.step, summary.weights_version, sampler, plan.chat)
    sources = RunSources(
        settings.local_sources,
        settings.trainer,
        run.mix,
        streams,
        training,
        hosting,
        progress.credits,
        progress.saved_groups,
    )
    stack.push_async_callback(sources.buffer.close)

    stop = stack.enter_context(state.stop)
    resumed = not (state.is_new or state.just_warmed)
    if resumed:
        print(f"Resuming at step {progress.step} in {folder.path}", flush=True)
    elif state.is_new and not state.warm_start:
        origin = f", from step {state.fork.step} of {state.fork.run}" if state.fork else ""
        print(f"Run folder: {folder.path}{origin}", flush=True)
    display = Display(
        settings.trainer.steps, progress.step, warming=bool(goal), warmed=bool(settings.trainer.warm_start)
    )
    evaluations = [(one, runners[one.name, "eval"]) for one in plan.evaluations]
    recorder = Recorder(settings, folder, summary, progress, resumed)
    is_apart = not (weights.handle and isinstance(plan.placement.sampler, LocalOptions))
    loop = Loop(
        options=LoopOptions.of(plan, summary.derived, is_apart),
        sources=sources,
        evaluator=Evaluator(evaluations, run.eval.threshold, sources, teacher, display),
        teacher=teacher,
        clock=clock,
        sampler=sampler,
        learner=learner,
        recorder=recorder,
        display=display,
        stop=stop,
        stopper=Stopper(run.stop, folder.read(METRICS)),
        observer=state.observer,
        goal=goal,
    )
    return loop, piloted.obstacle


async def _hosting(plan: Plan, stack: AsyncExitStack) -> "Hosting | None":
    if not plan.now.serves:
        return None
    from rlexp.jobs.train.hosting import Hosting  # aiohttp is slow to import

    hosting = Hosting(plan.now, [task for tasks in plan.tasks.evaluable.values() for task in tasks], stack)
    await hosting.install()
    return hosting


async def _open_learner(
    plan: Plan, cluster: Cluster, state: RunState, stack: AsyncExitStack
) -> tuple[Learner, Weights]:
    backend = plan.now.backend
    job = plan.job
    if rewinds := len(state.summary.rewinds):  # the config keeps the rate that it was given
        job = replace(job, trainer=job.trainer.model_copy(update={"lr": job.trainer.lr * rate_factor(rewinds)}))
    if state.fork:
        job = replace(job, updates_done=state.fork.step * job.trainer.updates)
    if origin := state.folder.path if state.folder else state.fork and state.fork.run:
        job = replace(job, model=starting_model(job.model, origin, job.trainer.warm_start))
    async with deadline(backend.timeout, "Loading the model", "backend.timeout"):
        learner = await backend.open(job, cluster)
        stack.push_async_callback(learner.close)
        if state.checkpoint and state.progress.step:
            await learner.load(state.checkpoint)
        return learner, await learner.publish(state.summary.weights_version)


@dataclass(frozen=True)
class _Rollouts:
    """What episodes need besides their settings, which a pilot may change."""

    opened: dict[str, OpenSource]
    cluster: Cluster
    sampler: Sampler
    chat: ChatFormat
    clock: Clock

    async def open(self, settings: Settings, stack: AsyncExitStack) -> Runners:
        gateway = open_gateway(settings.run.gateway, stack)
        policies = TokenPolicies(self.sampler, self.chat, settings.sampler, settings.trainer.roles, gateway)
        runners = make_runners(settings.specs, self.opened, policies)
        return await in_workers(settings, runners, self.cluster, self.sampler, self.chat, self.clock, stack)

    @asynccontextmanager
    async def training_runner(self, settings: Settings) -> AsyncIterator[Runs]:
        async with AsyncExitStack() as stack:
            yield (await self.open(settings, stack))[settings.name, "train"]


async def _pilot(plan: Plan, rollouts: _Rollouts, learner: Learner, state: RunState) -> PilotOutcome:
    """Settles what is left to derive, and enters all of it in the summary."""
    assert state.folder
    summary = state.summary
    trainer = plan.settings.trainer
    outcome = PilotOutcome(plan=plan, warms=bool(trainer.warm_start) and not (state.checkpoint or state.fork))
    if plan.pilot_groups:
        outcome = await run_pilot(plan, PilotTasks(plan, rollouts.opened, trainer), rollouts.training_runner, learner)
        state.folder.add_pilot(outcome.groups)
        summary.pilot = outcome.figures
        print(describe_pilot(outcome.figures, outcome.warms), flush=True)
        settled = {key: choice for key, choice in outcome.plan.choices.items() if key in plan.for_pilot}
        print(describe_choices(settled, "Derived from it"), end="", flush=True)
    summary.derived |= {key: choice._asdict() for key, choice in outcome.plan.choices.items()}
    if outcome.warms:
        WarmStart(outcome.plan, state.folder.path).write_demonstrations()
        summary.warm_start = {"steps": None, "before": None, "after": None, "envs_before": {}}
    return outcome
