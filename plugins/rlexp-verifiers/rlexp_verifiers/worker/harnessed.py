"""The `verifiers.v1` of 0.1.14: a taskset and a harness, which set up, score and clean up whole groups."""

import asyncio
import uuid
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from verifiers.v1.runtime import Runtime

from rlexp_verifiers.shared import Json
from rlexp_verifiers.worker.base import LIMITS, Failure, Note, in_words
from rlexp_verifiers.worker.classic import Classic
from rlexp_verifiers.worker.rubrics import result

_outages: ContextVar[list[Exception]] = ContextVar("outages")
_lease = Runtime.resolve_tool_sandbox


async def _watched_lease(*args: Any) -> Any:
    """The library shows the model this error as the tool's output, and scores the rollout."""
    try:
        return await _lease(*args)
    except Exception as error:
        _outages.get([]).append(error)
        raise


Runtime.resolve_tool_sandbox = _watched_lease


@dataclass(eq=False)
class Table:
    """A group, from its first rollout until none is under way or held."""

    name: str
    dealt: asyncio.Task[tuple[list[Any], list[Any]]]
    started: list[int] = field(default_factory=list)
    freed: int = 0


@dataclass(frozen=True)
class Played:
    table: Table
    task: Any
    state: Any


class Harnessed(Classic):
    def __init__(self, env: Any, most: int | None, note: Note) -> None:
        super().__init__(env, most, note)
        self.grouped = self.seated = env.requires_group_rollouts
        self._tables: dict[str, Table] = {}

    async def rollout(self, task: Json, url: str, seat: Json | None) -> Played:
        seat = seat or {"group": uuid.uuid4().hex, "index": 0, "size": 1}
        name = seat["group"]
        if name not in self._tables:
            dealing = self.env.taskset.init_group(self.env.taskset.to_task(task), seat["size"])
            self._tables[name] = Table(name, asyncio.create_task(dealing))
        table = self._tables[name]
        table.started.append(seat["index"])
        try:
            tasks, states = await asyncio.shield(table.dealt)
            if not len(tasks) == len(states) == seat["size"]:
                raise Failure("Its init_group must return one task and one state for each rollout.")
            own = tasks[seat["index"]]
            return Played(table, own, await self._run(own, states[seat["index"]], name, url))
        except BaseException:
            await self._leave(table)
            raise

    async def _run(self, task: Any, state: Any, group: str, url: str) -> Any:
        state.setdefault("runtime", {})["group_key"] = group
        controls = {"client": self.client(url), "model": "policy", "sampling_args": self.sampling()}
        self.env.apply_controls([state], controls | {"score_rollout": True})
        outages: list[Exception] = []
        _outages.set(outages)
        state = await self.env.harness.run(task, state)
        if outages:
            raise Failure(f"A tool got no sandbox. {in_words(outages[0])}")
        error = state.get("error")
        if error and not any(sign in error["error_chain_repr"] for sign in (*LIMITS, "ToolParseError")):
            raise Failure(error["error_chain_repr"])  # the library has scored it all the same
        return state

    async def score(self, rollouts: list[Played]) -> list[Json]:
        states = [played.state for played in rollouts]
        await self.env.harness.score_group([played.task for played in rollouts], states)
        return [result(state["reward"], state["metrics"] or {}, {}) for state in states]

    async def free(self, rollout: Played) -> None:
        await self._leave(rollout.table)

    async def _leave(self, table: Table) -> None:
        table.freed += 1
        if table.freed == len(table.started):
            del self._tables[table.name]
            tasks, states = await table.dealt
            await self.env.harness.cleanup_group(*([dealt[n] for n in table.started] for dealt in (tasks, states)))
