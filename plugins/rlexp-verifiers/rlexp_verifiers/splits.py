"""From the rows that a worker lists to training and held-out tasks."""

from dataclasses import dataclass

import rlexp
from rlexp_verifiers.shared import Json, digest


@dataclass(frozen=True)
class Splits:
    train: list[rlexp.Task]
    held_out: list[rlexp.Task]
    # What an evaluation scores: the environment's own evaluation set, or else all that it has.
    whole: list[rlexp.Task]


def share_out(rows: dict[str, list[Json]], share: float) -> Splits:
    by_prompt = _prompts_tell_apart(rows)
    train, held_out = (_tasks(name, rows.get(name, []), by_prompt) for name in ("train", "eval"))
    reserved = {task.content for task in held_out}
    if held_out and (rest := [task for task in train if task.content not in reserved]):
        return Splits(rest, held_out, held_out)
    sides: dict[str, list[rlexp.Task]] = {"train": [], "eval": []}
    for task in (whole := held_out or train):
        sides[rlexp.split_of(task.content, share)].append(task)
    return Splits(sides["train"], sides["eval"], whole)


def place_of(task: rlexp.Task) -> Json:
    """Where a worker finds it, and the mark by which it knows that it has the same one."""
    split, index, mark = task.id.split("-")
    return {"split": split, "index": int(index), "mark": mark, "seat": task.data.get("seat")}


def _prompts_tell_apart(rows: dict[str, list[Json]]) -> bool:
    """In a game, tasks start alike and differ in what is hidden."""
    every = [row for listed in rows.values() for row in listed]
    return 2 * len({digest(row["prompt"]) for row in every}) > len({row["mark"] for row in every})


def _tasks(split: str, rows: list[Json], by_prompt: bool) -> list[rlexp.Task]:
    return [
        rlexp.Task(
            prompt=row["prompt"],
            answer=row["answer"],
            id=f"{split}-{index}-{row['mark']}",
            content="" if by_prompt else row["mark"],
        )
        for index, row in enumerate(rows)
    ]
