"""The base of environments whose tasks are the rows of a file, a folder or a hub data set."""

import logging
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, field_validator

from rlexp.core.components import Environment
from rlexp.core.errors import UserError, at, suggest
from rlexp.core.lazy import Lazy
from rlexp.core.records import Columns, Split, Task
from rlexp.core.seeds import digest
from rlexp.data.fields import first_of, placeholders, unpacked
from rlexp.data.files import is_one_table
from rlexp.data.rows import Hints, matching
from rlexp.data.splits import read_named, read_split
from rlexp.envs.examples import Example, choose_examples, with_examples
from rlexp.envs.templated import Templated

# Up to this many rows all become tasks at the start. Of more, a sample does, and the rest when they are drawn.
READ_AT_ONCE = 20_000

log = logging.getLogger(__name__)


class Sourced(Templated):
    path: str | None = None
    """A file, a folder with a file for each split, or a hub id."""
    eval_path: str | None = None
    """The same, for the held-out tasks, if they are elsewhere."""
    subset: str | None = None
    """A hub data set's config name. `*` joins all of them, and `*_en` those that match."""
    files: list[str] = []
    """Files in the hub data set or the folder, to read in place of a split."""
    answer_files: list[str] = []
    """The same, for answers that are kept apart. They join the rows by `id`."""
    encoding: str | None = None
    """Of text files that are not UTF-8 or UTF-16, as in cp1252."""
    only: dict[str, str] = {}
    """Keeps the rows whose columns match these regular expressions in full, as in {level: "4|5"}."""
    train_split: str | None = "train"
    """The split, or the file in the folder, to train on. Null if the data set has none."""
    eval_split: str | None = "test"
    """The one to hold out. With null, or a single file, `holdout` applies."""
    holdout: float = Field(0.1, ge=0, lt=1)
    """The share to hold out when there is no held-out split, counted among 20,000 rows at most."""
    columns: dict[str, str] = {}
    """Which column holds each field, as in {answer: label}. A dot reaches into an object, and `a|b` is the first
    of the two that a row has."""
    max_bad_rows: float = Field(0, ge=0, lt=1)
    """The share of rows that may be unusable. They are left out, with a warning that counts them."""
    examples: int = Field(default=0, ge=0, le=100)
    """Worked examples from the training rows, put before every task as earlier turns."""

    # The fields that `task_from_row` reads.
    fields: ClassVar[tuple[str, ...]] = ()

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str | None) -> str | None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("must be an encoding such as cp1252, latin-1, shift_jis or gb18030") from None
        return encoding

    def tasks(self, split: Split) -> Sequence[Task]:
        if split == "train" and self.eval_only:
            raise UserError(
                f"{self.path} has no training split, so it is for `rlexp eval`. To train on its test tasks anyway, "
                f"with a share held out, set env.train_split={self.eval_split or 'NAME'} env.eval_split=null."
            )
        return self._after_examples(self._held_out if split == "eval" else self._training)

    def known_fields(self) -> Sequence[str]:
        return (*self.fields, *placeholders(self.prompt))

    def all_tasks(self) -> Sequence[Task]:
        return self._after_examples(self._all) if self.path and self.shares_one_split else self.tasks("eval")

    def spread(self, count: int) -> list[Task]:
        """A fixed sample of the training tasks, without examples. A file may be sorted by its answers."""
        held = {task.content for task in self._held_out}
        places = random.Random(0).sample(range(len(self._training)), min(len(self._training), count))
        return [task for place in places if (task := self._training[place]).content not in held]

    @property
    def has_rows(self) -> bool:
        return bool(self.path)

    @property
    def example_rows(self) -> int:
        return self.examples

    @cached_property
    def _examples(self) -> list[Example]:
        if self.eval_only or not self.has_rows:
            raise UserError("env.examples takes training rows, and there are none. Set env.path or env.train_split.")
        return choose_examples(self, self.spread(20 * self.example_rows), self.example_rows)

    def _after_examples(self, tasks: Sequence[Task]) -> Sequence[Task]:
        if not self.example_rows:
            return tasks
        examples = self._examples
        return Lazy(len(tasks), lambda index: with_examples(replace(task := tasks[index], asked=task.prompt), examples))

    @property
    def eval_only(self) -> bool:
        return not self.train_split and not is_one_table(Path(self.path or ""))

    @property
    def shares_one_split(self) -> bool:
        one_set = not self.eval_split or is_one_table(Path(self.path or "")) or bool(self.files and self.train_split)
        return one_set and not self.eval_path

    @cached_property
    def _held_out(self) -> Sequence[Task]:
        if not self.shares_one_split:
            return self._read(self.eval_path or self.path, self.eval_split or self.train_split)
        # By content, so the seed never moves a task across, nor does the order of a file that is read at once.
        sample = self._sample
        contents = sorted({task.content for task in sample}, key=digest)
        held = set(contents[: min(math.ceil(self.holdout * len(contents)), len(contents) - 1)])
        return [task for task in sample if task.content in held]

    @cached_property
    def _training(self) -> Sequence[Task]:
        if len(self._sample) < len(self._all):
            return self._all  # `Tasks` passes over those that are held out
        held = {task.content for task in self._held_out} if self.shares_one_split else set()
        return [task for task in self._sample if task.content not in held]

    @cached_property
    def _all(self) -> Sequence[Task]:
        return self._read(self.path, self.train_split)

    @cached_property
    def _sample(self) -> list[Task]:
        chosen = random.Random(0).sample(range(len(self._all)), min(len(self._all), READ_AT_ONCE))
        return [self._all[index] for index in sorted(chosen)]

    def _read(self, source: str | None, split: str | None) -> Sequence[Task]:
        if not source:
            raise UserError("This environment has no tasks of its own. Set env.path to a file, a folder or a hub id.")
        hints = hints_of(self)
        if self.files and not Path(source).is_file():
            rows = read_named(source, self.files, self.answer_files, hints)
        else:
            rows = read_split(source, self.subset, split or "train", hints)
        rows = matching(rows, self.only) if self.only else rows
        tasks = Lazy(len(rows), lambda index: read_task(self, *rows[index]))
        return _usable(tasks, self.max_bad_rows) if self.max_bad_rows else tasks

    def column(self, row: dict[str, Any], *names: str) -> str:
        """Which of a field's names to read: one that the user mapped, or else the first that the row has."""
        mapped = {field.lower() for field in self.columns}
        return first_of(row, *sorted(names, key=lambda name: name not in mapped))

    def visible(self, row: dict[str, Any], answers: Sequence[str]) -> dict[str, Any]:
        """What a template may use: no answer field, nor the column that one was mapped from."""
        named = [column.lower() for field, column in self.columns.items() if field.lower() in answers]
        sources = [column for either in named for column in (either, *either.split("|"))]
        hidden = {*answers, *sources, *(column.partition(".")[0] for column in sources)}
        return {name: value for name, value in row.items() if name not in hidden}

    def mapped(self, row: Columns) -> Columns:
        """The row, with each field of `columns` added under its usual name."""
        known = self.known_fields()
        if unknown := [field for field in self.columns if field.lower() not in known]:
            raise UserError(
                f"env.columns.{unknown[0]} is not a field of this environment. {suggest(unknown[0], known)} "
                "Write env.columns.FIELD=YOUR_COLUMN."
            )
        return row.adding({field: _nested(row, field, column) for field, column in self.columns.items()})


def hints_of(env: Environment, *also: str) -> Hints:
    if not isinstance(env, Sourced):
        return Hints(also)
    return Hints({*also, *env.known_fields(), *(name.lower() for name in env.columns.values())}, env.encoding)


def read_task(env: Environment, place: str, row: Columns) -> Task:
    with at(place):
        if isinstance(env, Sourced) and env.columns:
            row = env.mapped(row)
        return replace(env.task_from_row(row), origin=place, columns=row)


def _usable(tasks: Sequence[Task], share: float) -> list[Task]:
    kept = []
    errors = []
    for index in range(len(tasks)):
        try:
            kept.append(tasks[index])
        except UserError as error:
            errors.append(str(error))
            if len(errors) > share * len(tasks):
                raise UserError(f"{errors[0]}\nMore rows are unusable than env.max_bad_rows={share} allows.") from None
    if errors:
        log.warning("%d of %d rows are left out (env.max_bad_rows). The first: %s", len(errors), len(tasks), errors[0])
    return kept


def _nested(row: Columns, field: str, column: str) -> Any:
    if column.lower() in row:
        return row[column]
    paths = [either.split(".") for either in column.split("|")]
    top, *keys = next((path for path in paths if path[0].lower() in row), paths[0])
    try:
        value = row[top]
        for key in keys:
            value = unpacked(value)
            value = value[int(key) if isinstance(value, list) and key.isdecimal() else key]
    except (LookupError, TypeError):
        raise UserError(f"env.columns.{field}={column} names no column. {suggest(column.lower(), row)}") from None
    return value
