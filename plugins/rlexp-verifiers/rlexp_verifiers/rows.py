"""Finds the task that a row of `rlexp score` is about. Only the environment knows all that a task holds."""

import json
from collections import defaultdict
from dataclasses import replace

import rlexp
from rlexp_verifiers.rollout import as_message
from rlexp_verifiers.shared import Json

EARLIER = "earlier_replies"
TOOL_CALLS = "tool_calls"


class Index:
    def __init__(self, tasks: list[rlexp.Task]) -> None:
        self._by_id = {task.id: task for task in tasks}
        self._by_question: dict[str, list[rlexp.Task]] = defaultdict(list)
        for task in self._by_id.values():
            self._by_question[_question(task.prompt)].append(task)

    def task(self, row: Json) -> rlexp.Task:
        return replace(self._find(row), data={EARLIER: _earlier(row), TOOL_CALLS: _last_tool_calls(row)})

    def _find(self, row: Json) -> rlexp.Task:
        if name := row.get("task_id"):
            found = [self._by_id[name]] if str(name) in self._by_id else []
        elif prompt := row.get("prompt") or row.get("question"):
            found = self._by_question.get(_question(prompt), [])
            if row.get("answer") not in (None, ""):
                found = [task for task in found if str(task.answer) == str(row["answer"])]
        else:
            raise rlexp.UserError("It names no task. Give it a task_id, as in a run's episodes, or the task's prompt.")
        if not found:
            raise rlexp.UserError(
                "The environment has no task with this task_id, or with this prompt and answer. "
                "Use the env.id, env.args and env.max_tasks that the response was made with."
            )
        if len({task.id.rpartition("-")[2] for task in found}) > 1:
            raise rlexp.UserError(f"{len(found)} tasks have this prompt. Give the row its answer or its task_id.")
        return found[0]


def _question(prompt: object) -> str:
    last = prompt[-1] if isinstance(prompt, list) and prompt else prompt
    return str(last.get("content") if isinstance(last, dict) else last).strip()


def _earlier(row: Json) -> list[Json]:
    if EARLIER not in row and isinstance(row.get("calls"), list) and len(row["calls"]) > 1:
        raise rlexp.UserError(f"Its episode had several replies. List those before the response in {EARLIER}.")
    given = row.get(EARLIER) or []
    try:
        replies = json.loads(given) if isinstance(given, str) else given
        if isinstance(replies, list):
            return [as_message(reply) for reply in replies]
    except (ValueError, rlexp.Fault):
        pass
    raise rlexp.UserError(f"{EARLIER} is {given!r:.100}. Make it a JSON list of texts or messages.")


def _last_tool_calls(row: Json) -> list[Json]:
    """A run saves them apart from the response."""
    if not (isinstance(calls := row.get("calls"), list) and calls):
        return []
    try:
        functions = json.loads(calls[-1].get(TOOL_CALLS) or "[]")
        return [{"id": f"call_{n}", "type": "function", "function": dict(one)} for n, one in enumerate(functions)]
    except (AttributeError, TypeError, ValueError):
        raise rlexp.UserError("Its calls are not as a run writes them. Take that column out.") from None
