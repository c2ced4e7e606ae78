"""A training run from its checks to its last line. Nothing is written until every check has passed."""

import gc
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rlexp.core.components import Clock
from rlexp.core.errors import Fault, UserError, describe
from rlexp.core.machine import visible_gpus
from rlexp.core.secrets import redact
from rlexp.jobs.stopping import Interrupted
from rlexp.jobs.train.assembly import assemble
from rlexp.jobs.train.constant_reply import measure_constant
from rlexp.jobs.train.control import run_control
from rlexp.jobs.train.endings import Observer
from rlexp.jobs.train.loop import Collapsed, Loop, NextStage, NoSignal
from rlexp.jobs.train.state import RunState, take_up
from rlexp.jobs.train.warm_start import WarmStart, WarmStartDue
from rlexp.models.chat import ChatFormat
from rlexp.plan.describe import describe_choices, describe_plan, describe_tasks, headline
from rlexp.plan.placement import check_room, place_parts
from rlexp.plan.plan import Plan, make_plan, read_tasks
from rlexp.plan.settings import Settings
from rlexp.plan.siblings import Siblings
from rlexp.rollout.opening import open_sources
from rlexp.runs import checkpoints
from rlexp.runs.folder import RunFolder
from rlexp.runs.summary import Summary
from rlexp.runs.trackers.background import TRACKERS
from rlexp.runs.verdict.findings import step_to_return_to
from rlexp.runs.verdict.history import History, has_control
from rlexp.runs.verdict.wording import as_text
from rlexp.training import custom
from rlexp.training.distill import TEACHER, Distill
from rlexp.training.ranks import LearnerLost
from rlexp.training.teacher import Teacher

log = logging.getLogger(__name__)

MOST_REWINDS = 3


def package_checks(settings: Settings) -> dict[str, Callable[[], None]]:
    """By name, for preflight's report."""
    checks: dict[str, Callable[[], None]] = {
        "package versions": settings.backend.prepare,
        "runtime": settings.runtime.check,
        "trainer's functions": partial(custom.check, settings.trainer),
    }
    return checks | {f"tracker {name}": TRACKERS[name].check for name in settings.run.tracker}


async def train(settings: Settings, summary: Summary | None = None, observer: Observer | None = None) -> Path | None:
    """Returns the run's folder, unless it is a dry run. A sweep passes the summary to start with."""
    for check in package_checks(settings).values():
        check()
    state = await _run_to_its_end(settings, summary, observer or Observer())
    if not state.folder:
        return None
    path = state.folder.path
    if settings.run.control and state.summary.status == "done" and not has_control(path):
        await run_control(settings, path, state.summary, _run_to_its_end)
    if state.summary.verdict:
        print(as_text(state.summary.verdict))
    print(f"Done. {_remarks(state.summary)}See {path / 'report.html'}")
    return path


async def _run_to_its_end(
    settings: Settings, summary: Summary | None, observer: Observer, warm_start: WarmStart | None = None
) -> RunState:
    """Each stage, and each new set of ranks, opens the run again from its last checkpoint."""
    restarts_left = settings.runtime.restarts
    warmed = False
    while True:
        state = RunState(
            summary or Summary(), checkpoints.Progress(), warm_start=warm_start, just_warmed=warmed, observer=observer
        )
        loss = None
        try:
            async with AsyncExitStack() as stack:
                await _attempt(settings, state, stack)
                return state
        except (NextStage, WarmStartDue):
            _stop_if_asked(state)
        except Collapsed:
            if not _rewind(settings, state):
                _say_verdict(state)
                raise
        except NoSignal:
            _say_verdict(state)
            raise
        except LearnerLost as lost:
            if not restarts_left or not state.is_saved or state.stop.asked:
                raise
            loss = str(lost)
        assert state.folder and state.plan
        gc.collect()  # the last learner's memory is needed for the next
        settings = state.plan.settings
        if warmed := state.summary.awaits_warm_start and not loss:
            settings = await _warm_up(WarmStart(state.plan, state.folder.path))
        if loss:
            log.warning("%s. New ranks take up the last checkpoint.", loss.rstrip("."))
            settings = replace(settings, runtime=settings.runtime.after_a_loss())
            restarts_left -= 1
        settings = replace(settings, run=settings.run.model_copy(update={"resume": str(state.folder.path)}), changes={})


def _say_verdict(state: RunState) -> None:
    if state.summary.verdict and state.progress.step and state.gives_verdict:
        print(as_text(state.summary.verdict), flush=True)


def _rewind(settings: Settings, state: RunState) -> bool:
    """Whether the run is to go on from its best checkpoint, which is then its latest."""
    summary = state.summary
    if settings.run.stop.on_collapse != "rewind" or len(summary.rewinds) >= MOST_REWINDS:
        return False
    assert state.folder and state.plan
    with closing(RunFolder(state.folder.path, new=False)) as folder:
        step = step_to_return_to(History.read(folder.path))
        if not checkpoints.is_saved(folder.path, step):  # the rule came with a resume
            log.warning("The run cannot go back, as it has not kept step %d. Begin a new one with the rule.", step)
            return False
        summary.rewinds.append({"from": state.progress.step, "to": step})
        summary.status = "running"
        summary.save(folder.path)
        checkpoints.rewind(folder.path, step)
    rate = state.plan.now.trainer.lr * checkpoints.rate_factor(len(summary.rewinds))
    log.warning(
        "The model collapsed by step %d. It goes back to step %d, at a rate of %.2g.", state.progress.step, step, rate
    )
    return True


def _stop_if_asked(state: RunState) -> None:
    if state.stop.asked:
        raise _stopped(state) from None


def _stopped(state: RunState) -> Fault:
    stage = " of the warm start" if state.warm_start else ""
    return Fault(f"Stopped and saved at step {state.progress.step}{stage}. {state.hint}")


async def _warm_up(warm_start: WarmStart) -> Settings:
    """Returns the settings that RL goes on with."""
    with closing(RunFolder(warm_start.run, new=False)) as folder:
        try:
            warm_start.report("running")
            if not warm_start.is_done and not warm_start.copy_from_sibling():
                _stop_if_asked(await _run_to_its_end(warm_start.settings(), None, Observer(), warm_start))
        except BaseException as error:
            with suppress(OSError):  # as on a full disk
                warm_start.report_end(redact(describe(error)))
            raise
        settings = warm_start.finish(folder)
    gc.collect()
    print(f"The warm start took {settings.trainer.warm_start} steps. RL goes on from its model.", flush=True)
    return settings


async def _attempt(given: Settings, state: RunState, stack: AsyncExitStack) -> None:
    if not take_up(given, state, stack):
        return
    clock = Clock(state.progress.step, given.trainer.steps)
    settings = given.at(clock.step)
    if given.run.sources:  # each may install or start programs
        print(f"Setting up {', '.join(spec.name for spec in settings.sources)}…", flush=True)
    opened = await open_sources(settings.specs, settings.shared(clock), stack)
    tasks = await read_tasks(settings, opened, may_open=given.run.dry_run)

    cluster = None if given.run.dry_run else await stack.enter_async_context(settings.runtime.open())
    if cluster and not settings.runtime.spans_nodes:  # Ray may still gain nodes, and has a deadline for each worker
        check_room(settings.backend, settings.sampler, cluster.gpus)
    placement = place_parts(settings.backend, settings.sampler, cluster.gpus if cluster else len(visible_gpus()))

    siblings = Siblings.of(given.run, in_sweep=bool(state.summary.sweep and cluster))
    plan = state.plan = await make_plan(given, placement, ChatFormat(given.model), tasks, opened, siblings, clock.step)
    clock.steps = plan.now.trainer.steps
    if state.fork:
        state.fork.check_steps(clock.steps)
    tasks.check_prompts(plan.chat)
    teacher = _teacher(plan.now, plan.chat, stack)
    if not cluster:
        print(f"{headline(plan)}\n{describe_plan(plan)}", end="", flush=True)
    elif state.summary.awaits_warm_start:
        raise WarmStartDue
    else:
        _introduce(plan, state)
    _check_memory(plan, state)
    plan.placement.sampler.check()  # last, so that a machine without vLLM still shows the placement
    if not cluster:
        return print("No weights were loaded and nothing was written. Leave out dry_run=true to train.")

    print("Loading the model…", flush=True)
    loop, obstacle = await assemble(plan, opened, cluster, teacher, clock, state, stack)
    await _run(loop, state, obstacle, partial(measure_constant, state.plan, opened))


def _check_memory(plan: Plan, state: RunState) -> None:
    """A run that has trained is never refused on an estimate."""
    try:
        plan.check_memory()
    except UserError as problem:
        if state.progress.step == state.summary.start:
            raise
        log.warning("By its estimate, %s", problem)


def _introduce(plan: Plan, state: RunState) -> None:
    trainer = plan.now.trainer
    if state.warm_start:
        until = "" if state.warm_start.is_fixed else " at most, until groups have signal"
        batch = f"{trainer.tasks_per_step} demonstrations at a rate of {trainer.lr:g}"
        return print(f"Warm start: {trainer.steps} supervised steps{until}, each of {batch}", flush=True)
    print(headline(plan), flush=True)
    settled = {key: choice for key, choice in plan.choices.items() if key not in plan.for_pilot}
    print(describe_choices(settled), describe_tasks(plan) if state.is_new else "", sep="", end="")


def _teacher(settings: Settings, chat: ChatFormat, stack: AsyncExitStack) -> Teacher | None:
    stack.push_async_callback(settings.models.close)
    if not isinstance(trainer := settings.trainer, Distill):
        return None
    settings.models.check()
    if {settings.sampler.temperature, settings.run.eval.temperature} - {1, None}:
        log.warning("The teacher's logprobs are at temperature 1, so the KL is to be read with care at any other.")
    return Teacher(model := settings.models[TEACHER], model.text_side, chat, trainer.top_k, trainer.roles)


async def _run(loop: Loop, state: RunState, obstacle: str, constant: Callable[[History], Awaitable[Any]]) -> None:
    recorder = loop.recorder
    try:
        with loop.display.bar:
            if obstacle:
                await loop.checkpoint()
                raise NoSignal(f"{obstacle}\nA resume trains all the same. {state.hint}")
            if recorder.summary.awaits_warm_start:
                await loop.checkpoint()
                raise WarmStartDue
            ending = await loop.run()
        if ending.status == "done" and state.gives_verdict:
            with suppress(Interrupted):  # the run itself is complete
                recorder.summary.constant = await state.stop.or_finish(constant(recorder.history))
        recorder.close(*ending)
    except WarmStartDue:
        raise
    except Interrupted as stop:
        recorder.close("interrupted")
        if isinstance(stop, NextStage):
            print(f"A new stage starts after step {recorder.progress.step}.", flush=True)
            raise
        raise _stopped(state) from None
    except (NoSignal, Collapsed) as error:
        recorder.close("no_signal" if isinstance(error, NoSignal) else "collapsed", str(error))
        raise
    except BaseException as error:
        error.add_note(state.hint)
        with suppress(OSError):  # as on a full disk
            recorder.close("failed", describe(error))
        raise
    finally:
        if state.observer.is_control and has_control(recorder.path.parent):
            await checkpoints.delete_all(recorder.path, loop.learner.forget)
    if ending.reason:
        print(f"Stopped at step {recorder.progress.step}. {ending.reason}")


def _remarks(summary: Summary) -> str:
    sentences = []
    if None not in (kl := summary.eval.get("teacher", {}).get("kl_per_byte", {"": None})).values():
        sentences.append(f"Held-out KL to the teacher {kl['before']:.4f} → {kl['after']:.4f} a byte.")
    if not summary.episodes.get("trained"):
        sentences.append(
            f"No step had signal, so the model is {'that of the warm start' if summary.warm_start else 'unchanged'}."
        )
    for fate, cause in (
        ("too_long", "had a prompt that fills the context"),
        ("error", "could not be scored"),
        ("unavailable", "lost another model or the retriever"),
        ("stale", "were too stale to train on"),
    ):
        if count := summary.episodes.get(fate):
            sentences.append(f"{count} episodes {cause}.")
    if summary.skipped_updates:
        sentences.append(f"{summary.skipped_updates} updates were skipped for a gradient that was not finite.")
    return "".join(f"{sentence} " for sentence in sentences)
