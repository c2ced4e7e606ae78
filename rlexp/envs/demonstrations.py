"""What `trainer=sft` trains on: tasks whose answer is the rest of their conversation."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rlexp.core.components import Environment
from rlexp.core.errors import UserError, at, shorten
from rlexp.core.lazy import Lazy
from rlexp.core.records import Columns, Message, Split, Task, asked_mark, content_text
from rlexp.core.seeds import digest
from rlexp.data.fields import text
from rlexp.data.messages import messages_in
from rlexp.data.splits import read_split
from rlexp.envs.sourced import hints_of

FIELDS = {"prompt", "completion", "messages"}


class Demonstrations:
    """A task's `answer` is a list of messages, and `data["tools"]` has the tools that they may call."""

    def __init__(self, env: Environment, source: str | None, held_out: list[Task], elsewhere: Iterable[Task]) -> None:
        self._env = env
        self._source = source
        self._own = held_out
        self._held_out = [*held_out, *elsewhere]

    def tasks(self, split: Split) -> Iterable[Task]:
        if split == "eval":  # by these, `Tasks` knows the rows to leave out
            return [replace(task, content=mark) for task in self._held_out for mark in self._marks(task)]
        if self._source:
            return Lazy(len(self._rows), lambda index: _from_row(*self._rows[index]))
        tasks = self._env.tasks("train")
        if isinstance(tasks, Sequence):
            return Lazy(len(tasks), lambda index: self._solved(tasks[index]))
        return map(self._solved, tasks)

    def _marks(self, task: Task) -> tuple[str, ...]:
        if not self._source:
            return (task.content,)
        asked = () if digest(task.messages) in self._openings else (_asked(task.messages),)
        return (task.id, task.content, *asked, *task.aliases)

    @cached_property
    def _openings(self) -> set[str]:
        """The prompts that several held-out tasks start with, as a game's do. Such a prompt gives none of them away."""
        # Only its own, as another environment may hold out the same problem under other content.
        prompts = Counter({task.content: digest(task.messages) for task in self._own}.values())
        return {prompt for prompt, count in prompts.items() if count > 1}

    @cached_property
    def _rows(self) -> Sequence[tuple[str, Columns]]:
        generated = Path(str(self._source), "sft.jsonl")  # in the folder of `rlexp datagen`
        return read_split(
            str(generated if generated.is_file() else self._source),
            None,
            "train",
            hints_of(self._env)._replace(columns=FIELDS),
        )

    def _solved(self, task: Task) -> Task:
        with at(task.origin or task.label):
            if "document" in (self._env.offers or ()):
                raise UserError("its prompt lacks the document, which would teach guessing. Set trainer.data=FILE.")
            if "completion" in task.columns:
                return replace(task, answer=_completion(task.columns), data={"tools": _tools(task.columns)})
            if not isinstance(solution := self._env.reference(task), str):
                raise UserError("the environment has no one reply to show. Set trainer.data=FILE; see `rlexp datagen`.")
            return replace(task, answer=[{"role": "assistant", "content": solution}], data={"tools": []})


def _from_row(place: str, row: Columns) -> Task:
    with at(place):
        if row.get("messages") is not None:
            whole = messages_in(row["messages"], is_prompt=False) or []
            start = next((n for n, message in enumerate(whole) if n and message["role"] == "assistant"), 0)
            prompt = whole[:start]
            rest = whole[start:]
        elif {"prompt", "completion"} <= row.keys():
            prompt = messages_in(row["prompt"]) or [{"role": "user", "content": text(row, "prompt")}]
            rest = _completion(row)
        elif "rejected" in row:
            raise UserError("these are preference pairs, for TRL's DPOTrainer. Set trainer.data to sft.jsonl.")
        else:
            raise UserError(
                f"trainer.data needs `prompt` and `completion`, or `messages`. It has {shorten(', '.join(row))}."
            )
        if not prompt or all(message["role"] != "assistant" for message in rest):
            raise UserError("there is no reply to learn. Give a prompt, then an assistant message.")
        name = str(row.get("task_id") or "")
        content = name or _asked(prompt)
        words = " ".join(content_text(message) for message in prompt if message["role"] != "system").casefold().split()
        data = {"tools": _tools(row)}
        return Task(
            id=name,
            prompt=prompt,
            answer=rest,
            data=data,
            content=content,
            aliases=(digest(words), _asked(prompt), asked_mark(name, prompt)),
            origin=place,
        )


def _asked(messages: list[Message]) -> str:
    return digest([content_text(message).casefold().split() for message in messages if message["role"] != "system"])


def _completion(row: Columns) -> list[Message]:
    messages = messages_in(row["completion"], is_prompt=False)
    return messages or [{"role": "assistant", "content": text(row, "completion")}]


def _tools(row: Columns) -> Any:
    try:
        given = row.get("tools") or []
        tools = json.loads(given) if isinstance(given, str) else given
        if all("name" in tool["function"] for tool in tools):
            return tools
    except (ValueError, TypeError, KeyError):
        pass
    raise UserError("`tools` is not a list of tools in OpenAI's form. Mend it, or leave it out.")
