"""The checks that need only the tasks."""

import json
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from statistics import fmean

from rlexp.config.tree import Tree
from rlexp.core.components import Clock, Environment
from rlexp.core.errors import UserError, shorten
from rlexp.core.records import Task, content_text
from rlexp.core.scripted import known_replies
from rlexp.core.seeds import digest
from rlexp.core.waiting import deadline
from rlexp.envs.sourced import Sourced
from rlexp.jobs.check.report import Line, surely_above
from rlexp.plan.settings import Settings, build
from rlexp.rollout.opening import open_source
from rlexp.rollout.task_stream import describe_task
from rlexp.rollout.tasks import held_out_of, in_fair_order, training_of
from rlexp.runtime.local import LocalCluster

# Training tasks that are read for each one that is tried.
READ_FOR_EACH = 16
# How much more often than in other prompts an answer may be in its own.
LEAK = 0.1
OTHER_PROMPTS = 20


@dataclass(frozen=True)
class Drawn:
    """The first training tasks, with none passed over, and all that are held out."""

    train: list[Task]
    held_out: list[Task]
    seconds: float
    eval_only: bool

    @classmethod
    def of(cls, settings: Settings) -> "Drawn":
        env = settings.env
        started = time.perf_counter()
        eval_only = isinstance(env, Sourced) and env.eval_only
        train = () if eval_only else training_of(env, settings.run.seed, 0)
        first = list(islice(train, READ_FOR_EACH * settings.run.check.tasks))
        held_out = in_fair_order(env.all_tasks()) if eval_only else held_out_of(env)
        if not first and not held_out:
            raise UserError(f"env={settings.name} has no tasks. Make its tasks(split) give some.")
        return cls(first, held_out, time.perf_counter() - started, eval_only)

    def sample(self, count: int) -> list[Task]:
        """Of both splits in turn."""
        tasks = filter(None, chain.from_iterable(zip_longest(self.train, self.held_out)))
        return list(islice({(task.id, task.content): task for task in tasks}.values(), count))

    @property
    def marks(self) -> list[list[str]]:
        return [[digest(t.id, t.system, describe_task(t)) for t in tasks] for tasks in (self.train, self.held_out)]


@dataclass
class _Elsewhere:
    found: list[list[str]]

    @classmethod
    async def create(cls, tree: Tree) -> "_Elsewhere":
        settings = build(tree)
        async with AsyncExitStack() as stack:
            await open_source(settings.sources[0], settings.shared(Clock()), stack, with_agent=False)
            return cls(Drawn.of(settings).marks)

    async def marks(self) -> list[list[str]]:
        return self.found


async def stability(settings: Settings, drawn: Drawn) -> Line:
    """Only another process shows tasks that are cached, or that follow the order of a set."""
    async with AsyncExitStack() as stack, deadline(settings.env.setup_timeout, "Its tasks", "env.setup_timeout"):
        worker = LocalCluster().worker("a second process")
        stack.push_async_callback(worker.kill)
        await worker.start(_Elsewhere.create, settings.tree)
        again = {"on a second call": Drawn.of(settings).marks, "in another process": await worker.call("marks")}
    for where, marks in again.items():
        if marks != drawn.marks:
            split = "training" if marks[0] != drawn.marks[0] else "held-out"
            fix = "Seed a random.Random of your own inside tasks(). Use no clock, hash() or order of a set."
            return Line("stable", "FAIL", f"the {split} tasks differ {where}, so no run could resume", fix)
    return Line("stable", "ok", "the same tasks on a second call, and in another process")


def splits(env: Environment, drawn: Drawn) -> Line:
    if drawn.eval_only:
        return Line("splits", "skip", "it is for evaluation only")
    if not drawn.train or not drawn.held_out:
        return _empty_split(drawn)
    # A large file is split as it is drawn, by passing over the held-out content.
    filtered = isinstance(env, Sourced) and env.shares_one_split
    contents = {task.content for task in drawn.held_out}
    posed = set(map(_posed, drawn.held_out))
    train = [task for task in drawn.train if not (filtered and task.content in contents)]
    if both := [task for task in train if task.content in contents or _posed(task) in posed]:
        words = f"{len(both)} of {len(train)} training tasks are also held out, such as {both[0].label}"
        fix = "Give tasks that are one problem the same `content`, and choose their split with rlexp.split_of."
        return Line("splits", "FAIL", words, fix)
    return Line("splits", "ok", f"none of {len(train)} training tasks is among the {len(drawn.held_out)} held out")


def _empty_split(drawn: Drawn) -> Line:
    tasks = drawn.train or drawn.held_out
    words = f"there are no {'training' if drawn.held_out else 'held-out'} tasks"
    if (contents := len({task.content for task in tasks})) < (different := len(set(map(_posed, tasks)))):
        words += f", and {different} different tasks have only {contents} different `content`"
        fix = "It is the prompt by default. Give each problem its own `id` and `content`, and use rlexp.split_of."
        return Line("splits", "FAIL", words, fix)
    return Line("splits", "FAIL", words, "Add tasks or set env.eval_path. In code, share them out with rlexp.split_of.")


def _posed(task: Task) -> str:
    answer = json.dumps([task.answer, task.data], skipkeys=True, default=str)
    return digest([content_text(message).casefold().split() for message in task.messages], answer)


def leaks(env: Environment, tasks: Sequence[Task]) -> Line:
    """A short answer is in many prompts by chance, so its own is compared with those of other tasks."""
    if env.answer_in_prompt:
        return Line("leak", "skip", "env.answer_in_prompt says that the answer belongs there")
    seen = list(map(_visible, tasks))
    keys = [set(_keys(env, task)) for task in tasks]
    excess: dict[int, float] = {}
    for place, own in enumerate(keys):
        others = list(islice((text for text, theirs in zip(seen, keys, strict=True) if theirs != own), OTHER_PROMPTS))
        if own:
            excess[place] = _holds(seen[place], own) - fmean([_holds(text, own) for text in others] or [0])
    if not excess:
        return Line("leak", "skip", "no task has an answer or a reference that is one text")
    if surely_above(list(excess.values()), LEAK):
        worst = max(excess, key=excess.__getitem__)
        count = sum(value > 0 for value in excess.values())
        key = next(key for key in sorted(keys[worst]) if _holds(seen[worst], {key}))
        words = f"{count} of {len(excess)} tasks show their answer, such as {tasks[worst].label}: {shorten(key, 60)!r}"
        fix = "Keep it out of the prompt and of `data`. If it belongs there, set env.answer_in_prompt=true."
        return Line("leak", "FAIL", words, fix)
    return Line("leak", "ok", f"the answers of {len(excess)} tasks do not stand out in their own prompts")


def _keys(env: Environment, task: Task) -> Iterator[str]:
    replies = known_replies(env, task)
    for key in (task.answer, *replies[: len(replies) == 1]):
        if isinstance(key, str | int | float) and (plain := _plain(str(key))):
            yield plain


def _visible(task: Task) -> str:
    return _plain(" ".join([*map(content_text, task.messages), *map(str, task.data.values())]))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _holds(text: str, keys: set[str]) -> bool:
    return any(key in text and re.search(rf"(?<!\w){re.escape(key)}(?!\w)", text) for key in keys)
