"""Which tasks a model was trained on, by their content. It travels with the weights, and evaluations leave them out."""

import os
from collections.abc import Iterable
from pathlib import Path

from rlexp.core import files
from rlexp.core.models import Model
from rlexp.core.records import Task, asked_mark
from rlexp.models.adapters import holder_of
from rlexp.runs.folder import EPISODES, TRAINED_ON, WARM_FOLDER, read_lines


def run_of(name: str) -> Path | None:
    """The run that a model's folder or a checkpoint belongs to."""
    folder = Path(os.path.abspath(os.path.expanduser(name)))
    near = (folder, *folder.parents[:2]) if os.path.isdir(folder) else ()
    return next((run for run in near if (run / "config.yaml").is_file() and (run / "summary.json").is_file()), None)


def of_model(name: str) -> set[str]:
    """The marks of the tasks. Empty for a model that rlexp did not train."""
    if os.path.isfile(Path(name, TRAINED_ON)) and not os.path.isfile(Path(name, "summary.json")):
        return _read(Path(name))
    if os.path.isdir(name) and (base := holder_of(Model(name=name)).name) != name:  # an adapter
        return of_model(base)
    return of_run(run) if (run := run_of(name)) else set()


def of_start(model: str, parent: Path | None) -> set[str]:
    """Of the weights that a run starts from."""
    return of_run(parent) if parent else of_model(model)


def of_run(run: Path) -> set[str]:
    """What it noted at its start, and whatever else it drew: from a large or endless set, or from a service."""
    marks = _read(run)
    for folder in (run, run / WARM_FOLDER):
        for line in read_lines(folder / EPISODES["train"]):
            marks |= set(line.get("content", "").split() or [asked_mark(line["task_id"], line["prompt"])])
    return marks


def write(folder: Path, marks: Iterable[str]) -> None:
    files.write_json(folder / TRAINED_ON, {"tasks": sorted(marks)})


def unseen(tasks: list[Task], marks: set[str]) -> list[Task]:
    return [task for task in tasks if marks.isdisjoint(task.marks)] if marks else tasks


def _read(folder: Path) -> set[str]:
    return set(files.read_json(folder / TRAINED_ON)["tasks"]) if (folder / TRAINED_ON).exists() else set()
