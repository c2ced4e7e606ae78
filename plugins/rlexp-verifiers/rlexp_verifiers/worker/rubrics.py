"""What both classic generations share: data sets of rows, and rubrics that hide the errors of their functions."""

import copy
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import verifiers as vf
from openai import AsyncOpenAI

from rlexp_verifiers.shared import NO_KEY, Json, digest
from rlexp_verifiers.worker.base import Adapter, Failure, Note

RAISED = re.compile(r"Error calling (?:group )?reward function (.+?): (.*)", re.DOTALL)
# With one of its own, an environment may ask something other than the task's prompt.
LOOP = ("rollout", "setup_state", "get_prompt_messages", "get_model_response")
OLD_LOOP = ("is_completed", "env_response", "get_context_messages")
_raised: ContextVar[dict[str, str]] = ContextVar("raised")


class RubricAdapter(Adapter):
    def __init__(self, env: Any, most: int | None, note: Note) -> None:
        self.env = env
        self._note = note
        if _needs_sandbox(env) and os.environ.get("PRIME_API_KEY") == NO_KEY:
            raise Failure("It runs in Prime's cloud sandboxes. To allow that, set env.pass_env=[PRIME_API_KEY].")
        self.splits = {name: _head(rows, most) for name, rows in self.datasets().items() if rows is not None}
        self._rubrics = list(_rubrics(self.env.rubric))
        self.grouped = any(map(_compares, self._rubrics))
        self.single_turn = _is_single_turn(self.env)
        # Copies share its connections. The driver keeps the time.
        self._client = AsyncOpenAI(base_url="http://127.0.0.1", api_key=NO_KEY, timeout=None)
        _watch_log()

    def datasets(self) -> Json:
        """Not `get_eval_dataset`, which falls back to the training set."""
        return {"train": self.env.dataset, "eval": self.env.eval_dataset}

    def describe(self, task: Json) -> Json:
        mark = digest({name: value for name, value in task.items() if name != "example_id"})
        return {"prompt": task["prompt"], "answer": task.get("answer") or None, "mark": mark}

    def client(self, url: str) -> Any:
        return self._client.with_options(base_url=url)

    def sampling(self) -> Json:
        """Such as stop texts. A single rollout would ignore them."""
        return copy.deepcopy(self.env.sampling_args)

    @contextmanager
    def scoring(self) -> Iterator[dict[str, str]]:
        """Yields the functions that raise, by name. Only one that has no weight may: it changes no reward."""
        for rubric in self._rubrics:
            rubric.logger.setLevel(logging.ERROR)  # whatever the environment has made of it
        raised: dict[str, str] = {}
        _raised.set(raised)
        yield raised
        for name, words in raised.items():
            if not (weights := self._weights(name)) or any(weights):
                raise Failure(f"The reward function {name} raised: {words}")
            self._note(f"The metric {name} raised, and is left out. It has no weight in the reward.")

    def _weights(self, name: str) -> list[float]:
        pairs = (pair for rubric in self._rubrics for pair in self.functions(rubric))
        return [weight for function, weight in pairs if getattr(function, "__name__", "") == name]

    def functions(self, rubric: Any) -> Iterator[tuple[Any, float]]:
        raise NotImplementedError


def result(reward: float, metrics: Json, raised: dict[str, str]) -> Json:
    return {"reward": reward, "parts": {name: metrics[name] for name in metrics if name not in raised}, "roles": {}}


def info_of(row: Json) -> Json:
    info = row.get("info") or {}
    return json.loads(info) if isinstance(info, str) else copy.deepcopy(info)


def _needs_sandbox(env: Any) -> bool:
    harness = getattr(env, "harness", None)
    toolsets = getattr(getattr(harness, "runtime", None), "toolsets", ())
    in_harness = any(getattr(owner, "sandbox", None) for owner in (harness, *toolsets))
    return in_harness or any(kind.__name__ == "SandboxEnv" for kind in type(env).__mro__)


def _head(rows: Any, most: int | None) -> Any:
    return rows.select(range(most)) if most and most < len(rows) else rows


def _rubrics(rubric: Any) -> Iterator[Any]:
    yield rubric
    for inner in (*getattr(rubric, "rubrics", ()), *(env.rubric for env in getattr(rubric, "env_map", {}).values())):
        yield from _rubrics(inner)


def _compares(rubric: Any) -> bool:
    for_groups = getattr(rubric, "has_group_rewards", False) or getattr(rubric, "_get_group_reward_funcs", list)()
    return bool(for_groups) or _overrides(rubric, "score_group", "score_rollouts")


def _is_single_turn(env: Any) -> bool:
    has_tools = getattr(env, "tool_defs", None) or getattr(env, "oai_tools", None)
    is_chat = getattr(env, "message_type", "chat") == "chat"
    return isinstance(env, vf.SingleTurnEnv) and is_chat and not has_tools and not _overrides(env, *LOOP, *OLD_LOOP)


def _overrides(thing: Any, *names: str) -> bool:
    methods = (getattr(thing, name) for name in names if hasattr(thing, name))
    return any(not method.__module__.startswith("verifiers.") for method in methods)


def _watch_log() -> None:
    """A log line is the only sign that a function raised. This sees it whichever handlers are set."""
    make = logging.getLogRecordFactory()

    def watched(*args: Any, **options: Any) -> logging.LogRecord:
        record = make(*args, **options)
        if found := RAISED.match(str(record.msg)):
            _raised.get({})[found[1]] = found[2]
        return record

    logging.setLogRecordFactory(watched)
