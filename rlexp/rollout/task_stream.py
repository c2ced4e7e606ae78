"""A source of groups: numbered draws of one environment's tasks, which may be consumed in any order."""

import json
from collections import deque
from collections.abc import Iterable
from typing import Any

from rlexp.core.components import Environment
from rlexp.core.errors import UserError
from rlexp.core.records import Group, Task
from rlexp.core.seeds import derive_seed
from rlexp.rollout.adaptive import Stages
from rlexp.rollout.curriculum import Curriculum
from rlexp.rollout.runner import Runs
from rlexp.rollout.tasks import Tasks

# A task that was too hard may come within reach, so it keeps some chance.
MOST_HALVINGS = 3


class TaskStream:
    def __init__(self, tasks: Tasks, seed: int, env: Environment | None = None) -> None:
        self._seed = seed
        self.curriculum = Curriculum(env or Environment(), tasks.is_held_out)
        self._stream = tasks.training()
        self._drawn = 0
        # Drawn and not yet consumed. After a resume these come again, with the same seeds.
        self._pending: dict[int, Task] = {}
        self._again: deque[int] = deque()
        # By task, how many of its latest groups had no signal.
        self._streaks: dict[str, int] = {}
        # A hash of the held-out and the consumed tasks, by which a resume notices changed data.
        self._fingerprint = derive_seed([describe_task(task) for task in tasks.held_out])

    def draw(self) -> int:
        if self._again:
            return self._again.popleft()
        self._pending[self._drawn] = next(self._stream)
        self._drawn += 1
        return self._drawn - 1

    def draw_by_history(self) -> int:
        """Each group without signal in a row halves a task's chance. A draw that is passed over is consumed."""
        if self._again:
            return self._again.popleft()
        while True:
            draw = self.draw()
            if not derive_seed(self._seed, "pass over", draw) % 2 ** self._streaks.get(self._pending[draw].id, 0):
                return draw
            self.consume([draw])

    def note(self, draw: int, group: Group) -> None:
        task = self._pending[draw].id
        if group.rewards_differ:
            self._streaks.pop(task, None)
        elif len(group.rewards) > 1 or group.skipped:  # an error says nothing of the task
            self._streaks[task] = min(self._streaks.get(task, 0) + 1, MOST_HALVINGS)

    async def run(self, runner: Runs, draw: int, size: int, stages: Stages = ()) -> Group:
        task = await self.curriculum.adapt(self._pending[draw])
        return await runner.run(task, "train", draw, size, self._seed, stages)

    def consume(self, draws: Iterable[int]) -> None:
        for draw in draws:
            self._fingerprint ^= derive_seed(draw, describe_task(self._pending.pop(draw)))

    def position(self) -> dict[str, Any]:
        place = {"drawn": self._drawn, "pending": list(self._pending), "fingerprint": f"{self._fingerprint:x}"}
        return place | {"curriculum": self.curriculum.progress, "streaks": dict(self._streaks)}

    def seek(self, position: dict[str, Any] | None) -> None:
        """Moves a new source to where an earlier one stood."""
        if not position or not {"drawn", "pending"} <= position.keys():
            raise UserError("The checkpoint lacks its position in the tasks. Restore it, or start a new run.")
        pending = set(position["pending"])
        self.consume(draw for draw in (self.draw() for _ in range(position["drawn"])) if draw not in pending)
        self._again = deque(self._pending)
        self.curriculum.progress = position.get("curriculum", {})
        self._streaks = dict(position.get("streaks", {}))
        if self.position() != {"curriculum": {}, "streaks": {}} | position:
            raise UserError("The tasks have changed since this run was saved. Restore its data, or start anew.")


def describe_task(task: Task) -> str:
    """Without the `repr` of any object, which may differ between processes."""
    return json.dumps([task.content, task.prompt, task.answer], skipkeys=True, default=lambda _: None)
