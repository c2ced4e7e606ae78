"""An environment's `adapt` and `observe`, and the progress that they share."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from rlexp.core.components import Environment
from rlexp.core.errors import Fault, describe
from rlexp.core.records import Group, Task
from rlexp.core.waiting import call, deadline


@dataclass
class Curriculum:
    env: Environment
    is_held_out: Callable[[Task], bool]
    progress: dict[str, Any] = field(default_factory=dict)

    async def adapt(self, task: Task) -> Task:
        if not self.env.defines("adapt"):
            return task
        try:
            async with deadline(self.env.setup_timeout, "it", "env.setup_timeout"):
                adapted = await call(self.env.adapt, task, _as_stored(self.progress))
            return task if self.is_held_out(adapted) else adapted
        except Exception as error:
            raise Fault(f"The environment's adapt failed on {task.label}: {describe(error)}") from error

    def observe(self, groups: Iterable[Group]) -> None:
        try:
            for group in groups:
                self.env.observe(group.as_whole(), self.progress)
            self.progress = _as_stored(self.progress)
        except Exception as error:
            raise Fault(f"The environment's observe failed: {describe(error)}") from error

    def metrics(self) -> dict[str, float]:
        return {f"curriculum/{key}": value for key, value in self.progress.items() if isinstance(value, int | float)}


def _as_stored(progress: dict[str, Any]) -> dict[str, Any]:
    """A copy as a checkpoint would give it back, so that a resumed run sees the same."""
    return json.loads(json.dumps(progress, allow_nan=False))
