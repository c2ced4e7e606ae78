"""The reward behind `reward=FILE.py:fn`."""

import pickle
import re
from dataclasses import replace
from functools import cached_property, partial
from numbers import Real
from typing import Any

from pydantic import Field

from rlexp.config.code import Function
from rlexp.config.live import is_live
from rlexp.core.components import Clock, Resources, Reward, Verdict
from rlexp.core.errors import Fault, UserError, describe, shorten
from rlexp.core.options import OptionalProcesses
from rlexp.core.records import Episode, Group, Score, Task
from rlexp.core.waiting import call, gather
from rlexp.rewards.calling import as_score
from rlexp.rewards.function import styles
from rlexp.runtime.channel import WorkerEnded, WorkerProcess
from rlexp.runtime.pool import WorkerPool

WORKER = "rlexp.rewards.function.worker:RewardWorker"
START_SECONDS = 600
# They hold live objects, which cannot go to another process.
LIVE = {"episode", "group", "state"}
# What Python says of `completion[0]["content"]` when the completion is text.
TEXT_INDEXED = re.compile("string indices must be integers|'str' object has no attribute 'get'")


class FunctionReward(Reward):
    """Your own function. `reward=FILE.py:fn` is short for this."""

    function: str = Field(examples=["FILE.py:NAME"])
    """FILE.py:NAME or MODULE:NAME."""
    kwargs: dict[str, Any] = {}
    """Further arguments for it."""
    workers: OptionalProcesses = 1
    """Processes that call a sync function. With 0 it runs in threads of this process."""
    form: styles.Form = "auto"
    """How a TRL reward gets prompts and completions. `auto` is the form of the task's prompt."""
    if_none: float | None = None
    """The value for a result of None. By default such an episode is unscored."""

    _clock: Clock = Clock()

    @cached_property
    def _function(self) -> Function:
        return Function(self.function)

    @cached_property
    def _style(self) -> styles.Style:
        return styles.style_of(self._function)

    @cached_property
    def _pool(self) -> WorkerPool[WorkerProcess]:
        return WorkerPool([WorkerProcess(WORKER, self.function, echo=True) for _ in range(self.workers)])

    @property
    def label(self) -> str:
        return self._function.name

    @property
    def grades_cut_off(self) -> bool:
        return self._style != "own"  # as in TRL and verl

    @property
    def can_be_negative(self) -> bool:
        return not self.defines("score_group")  # which gets no episode that was cut off

    def defines(self, method: str) -> bool:
        by_group = self._style in ("trl", "verl_batch") or "group" in self._function.parameters
        return by_group == (method == "score_group")

    async def setup(self, resources: Resources) -> None:
        self._clock = resources.clock
        self._function.check_kwargs("reward", self.kwargs)

    async def teardown(self) -> None:
        await gather(worker.close() for worker in self._pool.workers)

    async def check_task(self, task: Task) -> None:
        self._function.check(self._offered(Group(episodes=[Episode(task=task)]), styles.Notes({}, {})))
        if self._style == "own" and (name := styles.hidden_column(self._function, task)):
            raise UserError(
                f"{self.function} asks for {name!r}, which is both a column and a name of rlexp's. Rename the column, "
                f"or ask for `episode` alone and read episode.task.columns[{name!r}]."
            )

    async def score(self, episode: Episode) -> Verdict:
        if self.defines("score_group"):
            return 0.0
        result, _ = await self._call(Group(episodes=[episode]))
        return as_score(self._verdict(result))

    async def score_group(self, group: Group) -> list[Verdict | None]:
        try:
            results, notes = await self._call(group)
        except (Fault, TypeError, AttributeError) as error:
            got_text = self._style == "trl" and styles.as_text(group.episodes[0].task, self.form)
            if got_text and TEXT_INDEXED.search(cause := describe(error)):
                fix = "If it reads messages, set reward.form=messages, or for a term reward.terms.NAME.form=messages."
                raise Fault(f"{cause}. It got text. {fix}") from error
            raise
        if isinstance(results, str | dict) or not hasattr(results, "__len__"):
            raise Fault(f"it returned {shorten(repr(results))}, not a list with a score for each completion")
        return [_noted(self._verdict(result), notes, index) for index, result in enumerate(results)]

    def _offered(self, group: Group, notes: styles.Notes) -> dict[str, Any]:
        first = group.episodes[0]
        if self._style == "trl":
            return styles.trl(group.episodes, self.form, self._clock, notes) | self.kwargs
        if self._style != "own":
            return (styles.verl(first) if self._style == "verl" else styles.verl_batch(group.episodes)) | self.kwargs
        live = {"episode": first, "group": group, "state": first.state}
        live |= {} if "task" in first.task.columns else {"task": first.task}
        asked = {name: live[name] for name in self._function.parameters if name in live}
        return styles.own(first) | asked | self.kwargs

    async def _call(self, group: Group) -> tuple[Any, styles.Notes]:
        function = self._function
        notes = styles.Notes({}, {})
        arguments = function.arguments(self._offered(group, notes))
        if function.is_async:
            return await function.call(**arguments), notes
        if not self.workers or is_live(self.function) or (self._style == "own" and LIVE & set(function.parameters)):
            return await call(partial(function.call, **arguments)), notes
        async with self._pool.borrow() as worker:
            try:
                if not worker.alive:
                    await worker.call("ready", seconds=START_SECONDS)
                return pickle.loads(await worker.call("call", pickle.dumps((arguments, notes)), seconds=self.timeout))
            except WorkerEnded as ended:
                raise Fault(f"its process {ended} (reward.timeout={self.timeout:g})") from ended

    def _verdict(self, result: Any) -> Any:
        if not isinstance(result, dict):
            return self.if_none if result is None else result
        if "score" not in result:
            raise Fault(f"it returned {shorten(repr(result))}, which has no 'score'")
        parts = {name: value for name, value in result.items() if name != "score" and isinstance(value, Real)}
        words = [f"{name}: {value}" for name, value in result.items() if name != "score" and name not in parts]
        return Score(value=result["score"], parts=parts, reason=shorten("; ".join(words), 1000))  # type: ignore[arg-type]


def _noted(verdict: Any, notes: styles.Notes, index: int) -> Any:
    if verdict is None or not (notes.metrics or notes.extras):
        return verdict
    words = "; ".join(f"{name}: {values[index]}" for name, values in notes.extras.items())
    score = verdict if isinstance(verdict, Score) else Score(value=verdict)
    return replace(score, parts=score.parts | notes.metrics, reason=score.reason or shorten(words, 1000))
