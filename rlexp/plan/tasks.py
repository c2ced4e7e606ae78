"""Which tasks a command trains on and evaluates, and their checks before any weights are loaded."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from math import inf
from pathlib import Path

from rlexp.core.errors import UserError, at
from rlexp.core.records import Task
from rlexp.models.chat import ChatFormat
from rlexp.plan.autos import LIMIT
from rlexp.plan.options import RunOptions
from rlexp.rollout.diagnostics import TokenLimit
from rlexp.rollout.evaluation import Evaluation
from rlexp.rollout.opening import OpenSource
from rlexp.rollout.source_spec import SourceSpec
from rlexp.rollout.tasks import MAX_HELD_OUT, Tasks, held_out_of, in_fair_order, training_size
from rlexp.runs import trained_on

log = logging.getLogger(__name__)

# Of each split. A later task that is unsound becomes an error when it is drawn.
MAX_CHECKED = 2000
# A training set up to this size counts as trained on in full, so that all seeds and steps are scored alike.
MAX_NOTED = 20_000
# Whatever the run's seed, so that all seeds derive the same settings.
FIXED_SEED = 0


@dataclass
class RunTasks:
    """By source. Each method takes the specs anew, since deriving settings changes how many tasks they use."""

    seed: int
    # What the model is known to have been trained on.
    seen: set[str]
    # A training run evaluates only held-out tasks.
    is_training: bool = True
    training: dict[str, Tasks] = field(default_factory=dict)
    # What an evaluation takes its tasks from, before those in `seen` are left out.
    evaluable: dict[str, list[Task]] = field(default_factory=dict)
    # What no source may train on, besides its own held-out tasks.
    reserved: list[Task] = field(default_factory=list)
    _checked: dict[tuple[str, str, str], Task] = field(default_factory=dict)

    @classmethod
    def for_training(cls, specs: Sequence[SourceSpec], run: RunOptions, model: str) -> "RunTasks":
        # Once a fork has started, its own record holds its parent's.
        parent = Path(run.resume or run.fork.rpartition(":")[0]) if run.fork else None
        tasks = cls(run.seed, set() if run.eval.include_trained else trained_on.of_start(model, parent))
        for spec in specs:
            with spec.naming_it():
                tasks.evaluable[spec.name] = held_out_of(spec.env)
            if not spec.share or len(run.sources) > 1:
                tasks.reserved += tasks.evaluable[spec.name]
        if run.eval.include_trained:
            tasks.reserved = [replace(task, aliases=()) for task in tasks.reserved]
        for spec in (spec for spec in specs if spec.share):
            with spec.naming_it():
                if not spec.agent.calls_model:
                    raise UserError(
                        "This agent calls no model, so there is nothing to train. Use it with `rlexp eval`."
                    )
                tasks.training[spec.name] = spec.training_tasks(run.seed, tasks.evaluable[spec.name], tasks.reserved)
        for one in (one for one in tasks.evaluations(specs) if one.trained_on):
            words = f"The model was trained on {one.trained_on:,} of the {one.trained_on + one.available:,} held-out"
            log.warning("%s tasks of %s. They are left out of its evaluations.", words, one.name)
        return tasks

    @classmethod
    def for_sampling(cls, specs: Sequence[SourceSpec], run: RunOptions, model: str) -> "RunTasks":
        """For `eval`, `rollout` and `datagen`."""
        is_blind = run.command == "datagen" or run.eval.include_trained
        models = () if is_blind else filter(None, (model, run.against))  # two that are compared get the same tasks
        tasks = cls(run.seed, {mark for name in models for mark in trained_on.of_model(name)}, is_training=False)
        for spec in (spec for spec in specs if spec.eval_options.tasks):
            with spec.naming_it():
                tasks.evaluable[spec.name] = _of_split(spec, run)
        return tasks

    def to_look_at(self, spec: SourceSpec) -> Tasks:
        """The environment's own training tasks, for deriving settings."""
        return Tasks(spec.env, FIXED_SEED, self.reserved, self.evaluable[spec.name])

    def evaluations(self, specs: Sequence[SourceSpec]) -> list[Evaluation]:
        return [self._evaluation(spec) for spec in specs if spec.eval_options.tasks]

    def _evaluation(self, spec: SourceSpec) -> Evaluation:
        offered = self.evaluable[spec.name]
        is_train = spec.eval_options.split == "train" and not self.is_training
        unseen = offered if is_train else trained_on.unseen(offered, self.seen)
        with spec.naming_it():
            if not offered:
                fix = "eval.tasks=0" if self.is_training else "eval.split=train"
                raise UserError(f"env={spec.name} has no held-out tasks. Give it some, or set {fix}.")
            if not unseen:
                raise UserError(
                    f"The model was trained on all {len(offered)} tasks of {spec.name}. Name other tasks, or set "
                    "eval.include_trained=true."
                )
        return Evaluation(
            name=spec.name,
            tasks=unseen[: spec.eval_options.count],
            samples=spec.eval_options.samples,
            seed=self.seed,
            limit=TokenLimit(spec.eval_sampler.max_tokens, _limit_key(spec)),
            split="train" if is_train else "eval",
            available=len(unseen),
            trained_on=len(offered) - len(unseen),
        )

    async def check(self, specs: Sequence[SourceSpec], draws: int = 0) -> None:
        """The evaluated tasks and the first so many training draws, against the reward. None is checked twice."""
        for spec in specs:
            if spec.eval_options.tasks:
                await spec.check(self._unchecked(spec, self._evaluation(spec).tasks))
            with spec.naming_it():
                drawn = self._unchecked(spec, self._first_drawn(spec, draws))
            await spec.check(drawn if spec.is_sampled else [])

    def _first_drawn(self, spec: SourceSpec, draws: int) -> list[Task]:
        tasks = self.training.get(spec.name)
        return list(islice(tasks.training(), min(draws, MAX_CHECKED))) if tasks else []

    def _unchecked(self, spec: SourceSpec, tasks: list[Task]) -> list[Task]:
        by_key = {(spec.name, task.id, task.origin): task for task in tasks[:MAX_CHECKED]}
        new = [task for key, task in by_key.items() if key not in self._checked]
        self._checked |= by_key
        return new

    async def check_agents(self, specs: Sequence[SourceSpec], opened: dict[str, OpenSource], may_open: bool) -> None:
        """`may_open` opens an episode of each environment, where none will run to show a misfit."""
        for spec in specs:
            played = self._first_drawn(spec, 1) if spec.is_sampled else []
            if played := played or (self._evaluation(spec).tasks if spec.eval_options.tasks else []):
                with spec.naming_it():
                    await opened[spec.name].check_agent(played[0], may_open)

    def check_prompts(self, chat: ChatFormat) -> None:
        """Of the tasks that `check` has seen."""
        long = []
        for task in self._checked.values():
            with at(task.origin or task.label):
                if not chat.fits(task.messages):
                    long.append(task)
        if not long:
            return
        count = f"{len(long)} of the {len(self._checked)} prompts checked fill the context of {chat.context} tokens"
        if len(long) == len(self._checked):
            raise UserError(f"{count}, such as {long[0].label}. Shorten them, or choose another model.")
        log.warning("%s, such as %s. They are never cut: each is left out, and counted.", count, long[0].label)

    def to_be_trained_on(self) -> set[str]:
        """The episode log adds the tasks that are drawn from larger sets."""
        marks: set[str] = set()
        for tasks in self.training.values():
            if tasks.size() <= MAX_NOTED:
                with suppress(UserError):  # a bad row stops the run when it is drawn
                    marks.update(mark for task in tasks.epoch(0) for mark in (task.content, *task.aliases))
        return marks


def _limit_key(spec: SourceSpec) -> str:
    """The setting that limits its replies in an evaluation."""
    if not spec.place:
        return "eval.max_tokens" if spec.eval_options.max_tokens else LIMIT
    own = f"{spec.place}.max_tokens" if spec.share else f"{spec.name}'s max_tokens"
    return f"{own} or eval.max_tokens"


def _of_split(spec: SourceSpec, run: RunOptions) -> list[Task]:
    if spec.eval_options.split == "all":
        return in_fair_order(spec.env.all_tasks())
    if spec.eval_options.split == "held_out":
        return held_out_of(spec.env)
    count = spec.eval_options.count
    key = "datagen.tasks" if run.command == "datagen" else "eval.tasks"
    size = count if count and count <= MAX_HELD_OUT else min(count or inf, training_size(spec.env))
    if size == inf:
        raise UserError(f"The training tasks of env={spec.name} may be endless. Set {key} to a number.")
    if size > MAX_HELD_OUT:
        raise UserError(f"That is {size:,} tasks, and one run samples {MAX_HELD_OUT:,} at most. Lower {key}.")
    return list(islice(Tasks(spec.env, run.seed).epoch(0), count))
