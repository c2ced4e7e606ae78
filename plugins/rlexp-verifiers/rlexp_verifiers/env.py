"""`env=hub`: an environment of the verifiers library, whose own loop plays against the gateway."""

import asyncio
import itertools
import logging
import math
import os
import uuid
import weakref
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt

import rlexp
from rlexp_verifiers.process import Worker, variables
from rlexp_verifiers.rollout import Rollout
from rlexp_verifiers.rows import EARLIER, TOOL_CALLS, Index
from rlexp_verifiers.shared import Json
from rlexp_verifiers.splits import Splits, place_of, share_out

if TYPE_CHECKING:
    from rlexp_verifiers.install import Installed
    from rlexp_verifiers.stand_in import StandIn

log = logging.getLogger("rlexp.verifiers")

# Each v1 rollout is a process or several.
V1_CONCURRENCY = 32
# The note on an episode that a limit stopped, and that the library gave no score.
STOPPED = f"{__name__}.stopped"
_keys = itertools.count()


@dataclass(frozen=True)
class Ticket:
    """In the notes of an episode that waits for its group. The worker holds the rollout no longer than this lives."""

    key: int


class Hub(rlexp.Environment):
    """Any environment of the verifiers library: from its hub, from PyPI or from a folder."""

    id: str = ""
    """OWNER/NAME[@VERSION] on the hub, a PyPI requirement, or a folder."""
    args: dict[str, Any] = {}
    """For its `load_environment`. For v1, its config, as in {taskset: {split: test}}."""
    install: bool = True
    """Whether it may be installed on first use."""
    generation: Literal["auto", "old", "classic", "v1"] = "auto"
    """Its API: that of verifiers 0.1.7, 0.3.1 or 0.4.0. `auto` finds the release that fits its source."""
    module: str = ""
    """The module to load, if that is not the package's name."""
    extra: list[str] = []
    """More requirements to install with it."""
    pass_env: list[str] = []
    """The secret environment variables that it may see, such as a judge's key."""
    reward_threshold: float | None = None
    """The least reward that counts as correct. With it, `percent_correct` is logged."""
    eval_share: float = Field(default=0.1, gt=0, lt=1)
    """The share of tasks that is held out, unless it has separate sets for training and evaluation."""
    max_tasks: PositiveInt | None = None
    """Only the first so many of each set are used. By default all, or 10,000 of an endless set."""
    solution: str = ""
    """For `rlexp check`: a reply that earns full reward, with {answer} in the place of a task's answer."""
    on_limit: Literal["auto", "zero", "score", "drop"] = "score"
    """An episode that hit a limit is scored as it stands, as in the library; or gets 0; or is left out of training."""
    stuck_seconds: PositiveFloat = 300
    """A worker whose code blocks it for this long after an episode has ended is replaced."""

    verifies_thinking: ClassVar[bool] = True

    _installed: "Installed"
    _worker: Worker | None = None
    _starting: asyncio.Lock
    _splits: Splits
    _stand_in: "StandIn"
    _stack: AsyncExitStack | None = None
    _grouped: bool = False
    _seated: bool = False
    _single_turn: bool = False
    _said: set[str] = set()
    # The worker of each rollout that waits for its group.
    _holders: dict[int, Worker] = {}

    @property
    def offers(self) -> tuple[str, ...]:  # type: ignore[override]
        """Any agent's response can stand for the one reply of a single turn."""
        return () if self._single_turn else ("solve",)

    async def setup(self, resources: rlexp.Resources) -> None:
        from rlexp_verifiers.install import install
        from rlexp_verifiers.stand_in import StandIn

        if not self.id:
            raise rlexp.UserError("env=hub needs env.id: OWNER/NAME on the hub, a name on PyPI, or a folder.")
        if missing := [name for name in self.pass_env if name not in os.environ]:
            raise rlexp.UserError(f"env.pass_env names {', '.join(missing)}. Export it, or take it off the list.")
        self._starting = asyncio.Lock()
        self._installed = await install(
            self.id,
            may_install=self.install,
            generation=self.generation,
            module=self.module,
            extra=self.extra,
            timeout=self.setup_timeout,
        )
        if self._installed.generation == "v1":
            self.concurrency = self.concurrency or V1_CONCURRENCY
        self._splits = share_out(await self._first_load(), self.eval_share)
        self._stand_in = StandIn()
        self._stack = AsyncExitStack()
        await self._stack.enter_async_context(self._stand_in.serving())

    async def _first_load(self) -> dict[str, list[Json]]:
        try:
            async with asyncio.timeout(self.setup_timeout):
                worker = await self._start()
                return await worker.call("tasks")
        except TimeoutError:
            words = f"It took over {self.setup_timeout:g} s (env.setup_timeout)."
        except rlexp.Fault as fault:
            words = str(fault)
        hint = "See env.args, env.module, env.extra, env.generation and env.pass_env."
        raise rlexp.UserError(f"{self._installed.label} cannot be loaded. {words}\n{hint}")

    async def _start(self) -> Worker:
        installed = self._installed
        env = variables(self.pass_env) | installed.variables()
        worker = self._worker = Worker(installed.python, env, self._say, self.stuck_seconds)
        kind = await worker.start(installed.generation, installed.module, self.args, self.max_tasks)
        self._grouped = kind["grouped"]
        self._seated = kind["seated"]
        self._single_turn = kind["single_turn"]
        return worker

    async def _live_worker(self) -> Worker:
        async with self._starting:
            assert self._worker
            if self._worker.alive:
                return self._worker
            log.warning("%s: its worker has ended, and is replaced.", self._installed.label)
            await self._worker.close()
            return await self._start()

    def _say(self, words: str) -> None:
        if words not in self._said:
            self._said.add(words)
            log.warning("%s: %s", self._installed.label, words)

    async def teardown(self) -> None:
        if self._worker:
            await self._worker.close()
        if self._stack:
            await self._stack.aclose()

    def tasks(self, split: str) -> list[rlexp.Task]:
        return self._splits.train if split == "train" else self._splits.held_out

    def all_tasks(self) -> list[rlexp.Task]:
        return self._splits.whole

    @cached_property
    def _index(self) -> Index:
        return Index([*self._splits.whole, *self._splits.train])

    def task_from_row(self, row: dict[str, Any]) -> rlexp.Task:
        return self._index.task(row)

    def prepare_group(self, tasks: list[rlexp.Task]) -> list[rlexp.Task]:
        if not self._seated:
            return tasks
        seat = {"group": uuid.uuid4().hex, "size": len(tasks)}
        return [replace(task, data=task.data | {"seat": seat | {"index": n}}) for n, task in enumerate(tasks)]

    def reference(self, task: rlexp.Task) -> str | None:
        return self.solution.replace("{answer}", str(task.answer)) if self.solution else None

    @asynccontextmanager
    async def open(self, task: rlexp.Task) -> AsyncIterator[Rollout]:
        rollout = Rollout(await self._live_worker(), self._stand_in, place_of(task), next(_keys))
        try:
            yield rollout
        finally:
            rollout.close()
        # rlexp would grade this as the model's doing. But the clock only runs while the environment's code does.
        if rollout.stopped_after >= self.max_seconds:
            raise rlexp.Fault(f"The rollout ran past its time limit of {self.max_seconds:g} s (env.max_seconds).")

    async def verify(self, episode: rlexp.Episode) -> rlexp.Score:
        rollout: Rollout = episode.state
        if rollout.awaits_first_move:
            await _replay(rollout, episode)
        await rollout.finish()
        if rollout.stage == "started":
            return self._score(None, episode)
        if not self._grouped:
            return self._score((await rollout.worker.call("score", [rollout.key]))[0], episode)
        rollout.stage = "awaits_group"
        self._holders[rollout.key] = rollout.worker
        episode.notes[__name__] = ticket = Ticket(rollout.key)
        weakref.finalize(ticket, self._release, rollout.key)
        return rlexp.Score(value=0, reason="it waits for its group")

    async def verify_group(self, group: rlexp.Group) -> list[rlexp.Score | None]:
        """Where rewards are negative, being stopped must not beat a bad reply."""
        scores = await self._compared(group)
        earned = [value for score in scores if score for value in (score.value, *score.roles.values())]
        lowest = min([0.0, *earned])
        return [
            replace(score, value=lowest) if score and STOPPED in episode.notes else score
            for episode, score in zip(group.episodes, scores, strict=True)
        ]

    async def _compared(self, group: rlexp.Group) -> list[rlexp.Score | None]:
        scores = [episode.score for episode in group.episodes]
        tickets = {place: e.notes[__name__] for place, e in enumerate(group.episodes) if __name__ in e.notes}
        if not (keys := [ticket.key for ticket in tickets.values()]):
            return scores
        try:
            worker, *others = {self._holders[key] for key in keys}
            if others:
                raise rlexp.Fault("The environment's worker died, with a part of this group.")
            for place, result in zip(tickets, await worker.call("score", keys), strict=True):
                scores[place] = self._score(result, group.episodes[place])
        finally:
            for key in keys:
                self._release(key)
        return scores

    def _release(self, key: int) -> None:
        if worker := self._holders.pop(key, None):
            worker.free(key)

    def _score(self, result: Json | None, episode: rlexp.Episode) -> rlexp.Score:
        if result is None:  # the library gives no score to a rollout that was stopped
            if not (episode.cut_off or episode.state.left_early):
                raise rlexp.Fault("The rollout ended with no score.")
            episode.notes[STOPPED] = True
            reason = episode.ending or "the replies ended before the episode did"
            return rlexp.Score(value=0, parts=self._share(False), correct=False, reason=reason)
        reward = result["reward"]
        parts = {name: float(v) for name, v in result["parts"].items() if isinstance(v, Real) and math.isfinite(v)}
        reason = ", ".join(f"{name} {value:g}" for name, value in parts.items())
        correct = None if self.reward_threshold is None else reward >= self.reward_threshold
        parts |= self._share(correct)
        return rlexp.Score(value=reward, parts=parts, correct=correct, reason=reason, roles=result["roles"])

    def _share(self, correct: bool | None) -> dict[str, float]:
        return {} if self.reward_threshold is None else {"percent_correct": float(bool(correct))}


async def _replay(rollout: Rollout, episode: rlexp.Episode) -> None:
    """For a response that was made without the environment: by an agent of one turn, or as a row of a file."""
    earlier = episode.task.data.get(EARLIER, [])
    last = {"content": episode.response, "tool_calls": episode.task.data.get(TOOL_CALLS)}
    await rollout.start()
    for count, reply in enumerate([*earlier, last]):
        if rollout.done:
            raise rlexp.Fault(f"The environment ended after {count} of the {len(earlier) + 1} replies.")
        await rollout.move(reply, cut_off=episode.cut_off)
    if not rollout.done and rollout.role != "policy":  # it may be a judge, whose silence would be taken for a verdict
        raise rlexp.Fault(f"The replies ended while the environment waited for the role {rollout.role}.")
