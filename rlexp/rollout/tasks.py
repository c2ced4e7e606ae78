"""Which task each draw gets, and which tasks are held out."""

import copy
import itertools
import math
import random
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Protocol

from rlexp.core.errors import UserError, describe, shorten
from rlexp.core.records import Split, Task
from rlexp.core.seeds import derive_seed, digest

MAX_HELD_OUT = 1_000_000
MAX_HELD_OUT_IN_A_ROW = 100_000


class HasTasks(Protocol):
    def tasks(self, split: Split) -> Iterable[Task]: ...


def held_out_of(env: HasTasks) -> list[Task]:
    with _reading("eval"):
        return in_fair_order(env.tasks("eval"))


@contextmanager
def _reading(split: Split) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, NameError, NotImplementedError) as error:
        words = f"The environment's tasks({split!r}) raised {describe(error)}. It must take 'train' and 'eval'."
        raise UserError(words) from error


def training_of(env: HasTasks, seed: int, epoch: int) -> Iterator[Task]:
    with _reading("train"):
        yield from shuffled(env.tasks("train"), seed, epoch)


def training_size(env: HasTasks) -> float:
    """Infinite for an iterator, which may never end."""
    with _reading("train"):
        tasks = env.tasks("train")
        return len(tasks) if isinstance(tasks, Sequence) else math.inf


def in_fair_order(tasks: Iterable[Task]) -> list[Task]:
    """The first N are a fair sample, and the same for every seed."""
    if not isinstance(tasks, Sequence):
        tasks = list(itertools.islice(tasks, MAX_HELD_OUT + 1))
    if len(tasks) > MAX_HELD_OUT:
        raise UserError(f"The environment's eval split has over {MAX_HELD_OUT:,} tasks. Make it smaller.")
    return sorted(map(_checked, tasks), key=lambda task: digest(task.id))


def _checked(task: object) -> Task:
    if not isinstance(task, Task):
        raise UserError(f"The environment's tasks() gave {shorten(repr(task), 60)}. Give rlexp.Task(prompt=…) objects.")
    return task


@lru_cache(maxsize=1)  # the checks before training and the run itself both need the first
def _order(count: int, seed: int) -> array:
    order = array("q", range(count))
    random.Random(seed).shuffle(order)
    return order


def shuffled(tasks: Iterable[Task], seed: int, epoch: int) -> Iterator[Task]:
    """An iterator keeps its order."""
    if isinstance(tasks, Sequence):
        tasks = map(tasks.__getitem__, _order(len(tasks), derive_seed(seed, epoch)))
    return map(_checked, tasks)


class Tasks:
    """An environment's tasks. Whatever it puts in its training split, held-out content is never drawn."""

    def __init__(
        self, env: HasTasks, seed: int, held_out_elsewhere: Iterable[Task] = (), held_out: list[Task] | None = None
    ) -> None:
        """`held_out` is the environment's own, if that has been read already."""
        self._env = env
        self._seed = seed
        self.held_out = held_out_of(env) if held_out is None else held_out
        self._reserved = {task.content for task in self.held_out}
        self._reserved |= {content for task in held_out_elsewhere for content in (task.content, *task.aliases)}

    def without(self, contents: Iterable[str]) -> "Tasks":
        other = copy.copy(self)
        other._reserved = self._reserved | set(contents)
        return other

    def seeded(self, seed: int) -> "Tasks":
        """The same tasks, in another order."""
        other = copy.copy(self)
        other._seed = seed
        return other

    def size(self) -> float:
        return training_size(self._env)

    def is_held_out(self, task: Task) -> bool:
        return not self._reserved.isdisjoint((_checked(task).content, *task.aliases))

    def training(self) -> Iterator[Task]:
        """Endless, and the same for one seed: a position in it is all that a resume needs."""
        return itertools.chain.from_iterable(map(self.epoch, itertools.count()))

    def epoch(self, number: int) -> Iterator[Task]:
        drawn = passed_over = 0
        for task in training_of(self._env, self._seed, number):
            if not self.is_held_out(task):
                drawn = drawn + 1
                passed_over = 0
                yield task
            elif (passed_over := passed_over + 1) > MAX_HELD_OUT_IN_A_ROW and self.size() == math.inf:
                break
        if not drawn:
            raise UserError("There is no training task that is not also held out. Add others.")
