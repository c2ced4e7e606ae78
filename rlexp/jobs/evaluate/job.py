"""One `eval`, `rollout` or `datagen`, from its checks to its last line."""

import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

from rlexp.core.components import Clock
from rlexp.core.errors import Fault, UserError, describe, how_to_resume, printable
from rlexp.core.records import FAILED, Group
from rlexp.core.warnings import Once
from rlexp.jobs.evaluate.model import EvaluatedModel, MakePolicies
from rlexp.jobs.evaluate.printing import describe_evaluation, describe_group, describe_results
from rlexp.jobs.evaluate.recorder import EvalRecorder
from rlexp.jobs.stopping import Interrupted, Stop
from rlexp.plan.resume import changes_scoring
from rlexp.plan.settings import Settings
from rlexp.plan.tasks import RunTasks
from rlexp.rollout import diagnostics
from rlexp.rollout.evaluation import Evaluation
from rlexp.rollout.opening import OpenSource, open_sources
from rlexp.rollout.source_spec import SourceSpec
from rlexp.runs.folder import JOURNAL, SFT, RunFolder, check_free, new_path
from rlexp.runs.report import write_report
from rlexp.runs.summary import RunStatus, Summary

log = logging.getLogger(__name__)

# Between lines of progress, each of which also rewrites summary.json.
TICK_SECONDS = 10


async def evaluate(settings: Settings, summary: Summary | None = None) -> Path | None:
    """Returns the run's folder, unless it is a dry run."""
    run = settings.run
    summary = summary or Summary()
    folder = None
    async with AsyncExitStack() as stack:
        if run.resume:
            folder = stack.enter_context(closing(RunFolder(Path(run.resume), new=False)))
            summary = Summary.read(folder.path)
            if (
                summary.status == "done"
                and not any(map(summary.episodes.get, FAILED))
                and not changes_scoring(settings)
            ):
                print(f"{run.resume} has finished.\n{describe_results(summary)}")
                return folder.path
            if not (folder.path / JOURNAL).exists():
                raise UserError(f"{run.resume} no longer has its replies, in {JOURNAL}. Restore it, or start anew.")
        elif run.output_dir:
            check_free(Path(run.output_dir))
        specs = {spec.name: spec for spec in settings.specs}
        opened = await open_sources(settings.specs, settings.shared(Clock()), stack)
        tasks = RunTasks.for_sampling(settings.specs, run, settings.model.name)
        await tasks.check(settings.specs)
        evaluations = tasks.evaluations(settings.specs)
        evaluated = EvaluatedModel(settings, needed=any(specs[one.name].agent.calls_model for one in evaluations))
        for one in evaluations:
            evaluated.check_prompt(one.tasks[0])
        await tasks.check_agents(settings.specs, opened, may_open=run.dry_run)
        print(evaluated, *(describe_evaluation(one, specs[one.name]) for one in evaluations), sep="\n", flush=True)
        if run.dry_run:
            print("No model was loaded or called, and nothing was written. Leave out dry_run=true to start.")
            return None
        if not folder:
            label = f"{run.command}_{evaluations[0].name}"
            folder = stack.enter_context(closing(RunFolder(Path(run.output_dir or new_path(label)), new=True)))
        recorder = stack.enter_context(closing(EvalRecorder(settings, folder, summary, evaluations, evaluated.usage)))
        folder.keep_warnings()
        print(f"Run folder: {folder.path}", flush=True)
        await _Job(run.command, specs, opened, evaluated, recorder).run(stack.enter_context(Stop()))
    return folder.path


class _Job:
    def __init__(
        self,
        command: str,
        specs: dict[str, SourceSpec],
        opened: dict[str, OpenSource],
        evaluated: EvaluatedModel,
        recorder: EvalRecorder,
    ) -> None:
        self._command = command
        self._specs = specs
        self._opened = opened
        self._evaluated = evaluated
        self._recorder = recorder
        self._resume = how_to_resume(recorder.path)
        self._ticked = time.monotonic()
        self._first_error = ""
        self._once = Once()

    async def run(self, stop: Stop) -> None:
        recorder = self._recorder
        try:
            async with AsyncExitStack() as stack:  # closing it waits for the replies that are under way
                policies = await self._evaluated.open(recorder.path, recorder.summary.id, recorder.journal, stack)
                for evaluation in recorder.evaluations:
                    await stop.or_finish(self._sample(evaluation, policies))
        except Interrupted:
            self._close("interrupted")
            raise Fault(f"Stopped, with every reply saved. {self._resume}") from None
        except BaseException as error:
            error.add_note(self._resume)
            with suppress(OSError):  # as on a full disk
                self._close("failed", describe(error))
            raise
        self._finish()

    async def _sample(self, evaluation: Evaluation, policies: MakePolicies) -> None:
        runner = self._opened[evaluation.name].runner(policies(self._specs[evaluation.name].eval_sampler))
        left = self._recorder.left(evaluation)
        lanes = self._evaluated.lanes(evaluation.samples)
        tick = self._ticker(evaluation, len(left), lanes)

        def record(draw: int, group: Group) -> None:
            self._recorder.add(group)
            self._show(group, evaluation)
            tick()

        await evaluation.run(runner, record, left, lanes)

    def _ticker(self, evaluation: Evaluation, left: int, lanes: int) -> Callable[[], None]:
        started = time.monotonic()
        done = 0

        def tick() -> None:
            nonlocal done
            done += 1
            if (now := time.monotonic()) - self._ticked > TICK_SECONDS and done < left:
                self._ticked = now
                self._recorder.save("running")
                found = self._recorder.summary.results[evaluation.name]
                reward = f"{found['scores']['reward']['mean']:.3f}" if found["scores"] else "-"
                # Until each lane has finished a task, most of the work done is still under way.
                eta = f"  ETA {(now - started) / done * (left - done) / 60:.1f} min" if done >= lanes else ""
                counts = f"{found['tasks']}/{len(evaluation.tasks)} tasks"
                print(f"{evaluation.name}: {counts}  reward {reward}  errors {found['errors']}{eta}", flush=True)

        return tick

    def _show(self, group: Group, evaluation: Evaluation) -> None:
        self._first_error = self._first_error or next((e.error for e in group.episodes if e.error), "")
        if self._command == "rollout":
            return print(describe_group(group), flush=True)
        for kind, words in diagnostics.warnings([group], evaluation.limit).items():
            if kind in (*FAILED, "too_long", "crashed"):
                self._once.warn(kind, printable(words))

    def _close(self, status: RunStatus, reason: str = "") -> None:
        self._recorder.save(status, reason)
        write_report(self._recorder.path)

    def _finish(self) -> None:
        recorder = self._recorder
        failure = ""
        recorder.save("running")
        print(describe_results(recorder.summary))
        for evaluation in recorder.evaluations:
            found = recorder.summary.results[evaluation.name]
            if not found["scores"]:
                failure = f"No episode of {evaluation.name} could be scored. {printable(self._first_error)}"
            elif found["cut_off"] > found["episodes"] / 10:
                limit = f"sampler.max_tokens is {evaluation.limit.tokens}"
                log.warning(
                    "%d episodes of %s were cut off, by a limit or a crash; %s.",
                    found["cut_off"],
                    evaluation.name,
                    limit,
                )
        if self._command == "datagen" and not failure:
            rows = recorder.write_data()
            for name, count in rows.items():
                print(f"{count} rows in {recorder.path / name}" if count else f"No rows for {name}.")
            if not rows[SFT]:
                lower = f"{self._resume} datagen.threshold=LESS"
                failure = f"No episode that ended in time was good enough. Use another model, or: {lower}"
        self._close("failed" if failure else "done", failure)
        if any(map(recorder.summary.episodes.get, FAILED)):
            print(f"A resume tries the errors again. {self._resume}")
        print(f"See {recorder.path / 'report.html'}")
        if failure:
            raise Fault(failure)
