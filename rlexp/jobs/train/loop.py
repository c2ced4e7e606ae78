"""The training loop: sample, score, update, publish."""

import logging
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from rlexp.core.components import Clock
from rlexp.core.errors import Fault, UserError
from rlexp.core.models import Learner, Sampler
from rlexp.core.records import Group
from rlexp.core.waiting import deadline
from rlexp.core.warnings import Once
from rlexp.jobs.stopping import Interrupted, Stop
from rlexp.jobs.train import logprob_gap
from rlexp.jobs.train.display import Display
from rlexp.jobs.train.endings import Ending, Observer, Stopper
from rlexp.jobs.train.held_out import Evaluator
from rlexp.jobs.train.recorder import Recorder
from rlexp.jobs.train.run_sources import RunSources
from rlexp.jobs.train.timing import Stopwatch, speed_metrics
from rlexp.models.settings import SamplerSettings
from rlexp.plan.autos import LIMIT
from rlexp.plan.plan import Plan
from rlexp.rollout import diagnostics
from rlexp.rollout.buffer import Batch
from rlexp.rollout.diagnostics import TokenLimit
from rlexp.rollout.metrics import episodes_of, staleness, train_metrics
from rlexp.runs import trained_on
from rlexp.runs.checkpoints import write_folder
from rlexp.runs.verdict.wording import describe_finding
from rlexp.training.rows import make_rows
from rlexp.training.teacher import Teacher
from rlexp.training.trainer import Trainer
from rlexp.training.updates import Outcome, update

log = logging.getLogger(__name__)

STEPS_TO_END_IN_TIME = 15


class NoSignal(Fault):
    pass


class Collapsed(Fault):
    pass


class NextStage(Interrupted):
    """The run is saved, and starts again with the next stage's settings."""


@dataclass(frozen=True, kw_only=True)
class LoopOptions:
    """The loop's piece of the plan."""

    trainer: Trainer
    sampler: SamplerSettings
    limit: TokenLimit
    # Whether that limit was derived to fit the demonstrations.
    is_limit_derived: bool
    eval_every: int
    checkpoint_every: int
    # The steps after which a new stage starts.
    stage_ends: list[int]
    # Seconds for one call of the learner.
    timeout: float
    stops_on_collapse: bool
    # Whether the next step samples while an evaluation or a checkpoint is under way.
    samples_ahead: bool

    @classmethod
    def of(cls, plan: Plan, derived: Collection[str], is_sampler_apart: bool) -> "LoopOptions":
        settings = plan.now
        return cls(
            trainer=settings.trainer,
            sampler=settings.sampler,
            limit=plan.limit,
            is_limit_derived=LIMIT in derived,
            eval_every=settings.run.eval.every,
            checkpoint_every=settings.run.checkpoint.every,
            stage_ends=[stage.after for stage in settings.run.stages],
            timeout=settings.backend.timeout,
            stops_on_collapse=settings.run.stop.on_collapse != "continue",
            # With staleness, and from services, groups are always under way.
            samples_ahead=is_sampler_apart and not (settings.trainer.max_staleness or settings.serves),
        )


@dataclass(kw_only=True)
class Loop:
    options: LoopOptions
    sources: RunSources
    evaluator: Evaluator
    teacher: Teacher | None
    clock: Clock
    sampler: Sampler
    learner: Learner
    recorder: Recorder
    display: Display
    stop: Stop
    stopper: Stopper
    observer: Observer
    # Of a warm start: whether so many steps are enough. The run that follows evaluates its end.
    goal: Callable[[int], Awaitable[bool]] | None = None
    # Whether the weights, the position in the tasks and the logs all belong to one step, and so can be saved.
    _between_steps: bool = True
    _watch: Stopwatch = field(default_factory=Stopwatch)
    _once: Once = field(default_factory=Once)

    async def run(self) -> Ending:
        progress = self.recorder.progress
        trainer = self.options.trainer
        await self.checkpoint()
        try:
            # Before training, or where a stop cut an evaluation short.
            if progress.step == self.recorder.summary.start or self._evaluation_is_due:
                await self._evaluate_between_steps()
            self._watch.lap()
            ending = self._by_the_rules()
            while not ending and not await self._has_reached_goal() and progress.step < trainer.steps:
                metrics = await self.step()
                self.stopper.count(metrics)
                ending = await self.observer.after_step(progress.step, metrics) or self._by_the_rules()
                if self._due(self.options.checkpoint_every) or self.recorder.best_step() == progress.step:
                    await self.checkpoint()
                if not ending and progress.step < trainer.steps and progress.step in self.options.stage_ends:
                    raise NextStage
            if ending and progress.step < trainer.steps:
                await self._wind_down()
                await self._evaluate_between_steps()
            else:
                ending = Ending("done", "")
        except (Interrupted, Fault, UserError) as error:
            if self._between_steps:
                await self._wind_down()
                await self.checkpoint()
            if isinstance(error, NoSignal) and progress.fates.get("trained"):  # the tasks may simply be mastered
                await self.export()
            raise
        await self.sources.finish()
        if ending.status == "done":
            await self.export()
        return ending

    def _by_the_rules(self) -> Ending | None:
        return self.stopper.ending(list(self.recorder.progress.curve("eval/reward").values()))

    async def _evaluate_between_steps(self) -> None:
        self.recorder.metrics(await self.evaluate(), own_line=False)
        if self.recorder.progress.step:
            await self.checkpoint()

    async def _has_reached_goal(self) -> bool:
        if not self.goal:
            return False
        with self._phase("eval"):
            return await self.stop.or_finish(self.goal(self.recorder.progress.step))

    async def export(self) -> None:
        async def write(folder: Path) -> None:
            await self.learner.export(folder)
            trained_on.write(folder, trained_on.of_run(self.recorder.path))

        if self.observer.is_control:
            return
        async with self._deadline("Saving the model"):
            await write_folder(self.recorder.path / "model", write)

    async def step(self) -> dict[str, float]:
        progress = self.recorder.progress
        trainer = self.options.trainer
        version = self.recorder.summary.weights_version
        with self._phase("sample"):
            batch = await self.stop.or_finish(self.sources.buffer.take(version))
            self._between_steps = False
            taught = await self.teacher.grade(batch.groups) if self.teacher else {}
        outcome = await self._update(batch)
        self.clock.step = progress.step = progress.step + 1
        with self._phase("record"):
            metrics = self._record(batch, outcome) | taught
        self.display.step(progress.step, metrics | self._watch.metrics())
        stalled = self._watch_signal(batch.groups, outcome.signal)
        try:
            if trainer.max_staleness and progress.step.bit_count() == 1:  # steps 1, 2, 4, 8…: it holds up the loop
                metrics |= await self._probe(batch)
            self._once.warn_of(logprob_gap.gap_warning(metrics))
            if progress.step == trainer.steps:
                await self._wind_down()
            elif not stalled:
                self._sample_ahead()
            if self._evaluation_is_due or (stalled and progress.fates.get("trained")):
                metrics |= await self.evaluate()
        finally:
            metrics |= speed_metrics(batch.all, self._watch.lap())
            self.recorder.metrics(metrics)
            self._between_steps = True
        await self._act_on_findings(is_over=bool(stalled))
        if stalled:
            raise stalled
        return metrics

    def _sample_ahead(self) -> None:
        """The weights are those that the next step would sample from, and a resume draws its groups again."""
        options = self.options
        pauses = self._evaluation_is_due or self._due(options.checkpoint_every)
        if options.samples_ahead and pauses and self.recorder.progress.step not in options.stage_ends:
            self.sources.buffer.start_ahead(self.recorder.summary.weights_version)

    async def _act_on_findings(self, is_over: bool) -> None:
        """Those of the last step are left to the verdict."""
        if self.recorder.progress.step == self.options.trainer.steps:
            return
        if self.recorder.has_collapsed and self.options.stops_on_collapse:
            self.recorder.metrics(await self.evaluate(), own_line=False)
            if self.recorder.has_collapsed:  # by the held-out tasks too
                raise Collapsed(f"Stopped at step {self.recorder.progress.step}, as the model has collapsed.")
        if not (is_over or self.observer.is_control):  # advice for a control would mislead
            self._once.warn_of({finding["kind"]: describe_finding(finding) for finding in self.recorder.findings})

    async def _update(self, batch: Batch) -> Outcome:
        trainer = self.options.trainer
        summary = self.recorder.summary
        rows = make_rows(batch.groups, trainer, self.options.sampler.max_tokens)
        with self._phase("publish"):
            async with self._deadline("Pausing the sampler"):
                await self.sampler.pause()
        with self._phase("update"):
            async with self._deadline("The update"):
                outcome = await update(self.learner, rows, trainer)
        summary.weights_version += 1
        self.sources.advance(self.recorder.progress.step + 1)
        with self._phase("publish"):
            async with self._deadline("Publishing the weights"):
                await self.sampler.resume(await self.learner.publish(summary.weights_version))
        return outcome

    def _record(self, batch: Batch, outcome: Outcome) -> dict[str, float]:
        for place, episode in enumerate(episodes_of(batch.groups)):
            if episode.fate == "trained" and place not in outcome.trained:
                episode.fate = "non_finite"
        self.recorder.episodes(batch.all)
        self.recorder.progress.saved_groups = self.sources.buffer.saved_groups
        self.recorder.progress.skipped_updates += int(outcome.metrics["non_finite_gradient"])
        metrics = train_metrics(batch.all) | staleness(batch) | outcome.metrics
        if self.options.trainer.is_supervised:  # a demonstration was neither sampled nor scored
            metrics = {k: v for k, v in metrics.items() if not k.startswith(("reward/", "groups/", "entropy/sampled"))}
        self._warn_of(diagnostics.warnings(batch.all, self.options.limit))
        return metrics | self.sources.observe(batch)

    def _warn_of(self, found: dict[str, str]) -> None:
        """Under a limit that was derived to fit the demonstrations, a model gets some steps to learn to end in time."""
        if self.goal or (self.options.is_limit_derived and self.clock.step < STEPS_TO_END_IN_TIME):
            found.pop(diagnostics.RUNS_ON, None)
        self._once.warn_of(found)

    async def _probe(self, batch: Batch) -> dict[str, float]:
        with self._phase("publish"):
            async with self._deadline("Comparing the sampler with the learner"):
                return await logprob_gap.probe(
                    self.sampler, self.learner, batch.groups, self.options.sampler.temperature
                )

    async def _wind_down(self) -> None:
        if unused := await self.sources.buffer.close():
            self.recorder.episodes(unused)

    async def evaluate(self) -> dict[str, float]:
        progress = self.recorder.progress
        if any(entry["step"] == progress.step for entry in progress.evaluations):
            return {}
        # All are sampled before any is recorded, so that a stop leaves no half of an evaluation.
        with self._phase("eval"):
            results = await self.stop.or_finish(self.evaluator.sample(not progress.evaluations))
        for result in (result for result in results if result.groups):
            self.recorder.episodes(result.groups)
        metrics, followed = self.evaluator.report(results, progress.step)
        for result in (result for result in results if not result.fault):
            self._warn_of(diagnostics.warnings(result.groups, result.evaluation.limit))
        if followed:
            progress.evaluations.append({"step": progress.step} | followed)
        return metrics

    async def checkpoint(self) -> None:
        with self._phase("save"):
            async with self._deadline("Saving a checkpoint"):
                await self.recorder.checkpoint(self.sources.positions(), self.learner)
            self.sources.saved(self.recorder.progress.step)

    def _watch_signal(self, groups: list[Group], signal: bool) -> NoSignal | None:
        """Warns halfway through the patience, and gives the reason to stop at its end."""
        progress = self.recorder.progress
        trainer = self.options.trainer
        progress.steps_without_signal = streak = 0 if signal else progress.steps_without_signal + 1
        if signal:
            return None
        why = diagnostics.why_no_signal(groups, self.options.limit)
        if streak >= trainer.no_signal_patience:
            return NoSignal(f"Stopped after {streak} steps without signal (trainer.no_signal_patience). {why}")
        if streak == trainer.steps and not any(group.rewards for group in groups):
            return NoSignal(f"The run ended with nothing to learn from. {why}")
        if streak == min(trainer.no_signal_patience // 2, trainer.steps) or streak == progress.step == 3:
            self._once.warn("no_signal", why)
        return None

    @property
    def _evaluation_is_due(self) -> bool:
        return not self.goal and self._due(self.options.eval_every)

    def _due(self, every: int) -> bool:
        step = self.recorder.progress.step
        return step == self.options.trainer.steps or (every > 0 and step % every == 0)

    def _deadline(self, what: str) -> AbstractAsyncContextManager[None]:
        return deadline(self.options.timeout, what, "backend.timeout")

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        self.display.phase(name)
        with self._watch.timing(name):
            yield
