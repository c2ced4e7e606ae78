"""From 0.1.8 on, a rollout is a `State`, which the rubric scores in place."""

from collections.abc import Iterator
from typing import Any

import verifiers as vf

from rlexp_verifiers.shared import Json
from rlexp_verifiers.worker.base import Failure, is_limit
from rlexp_verifiers.worker.rubrics import RubricAdapter, result


class StateAdapter(RubricAdapter):
    def datasets(self) -> Json:
        return {"train": self.env.build_dataset(), "eval": self.env.build_eval_dataset()}

    def functions(self, rubric: Any) -> Iterator[tuple[Any, float]]:
        return zip(rubric.funcs, rubric.weights, strict=False)

    async def rollout(self, task: Json, url: str, seat: Json | None) -> Any:
        state = await self.env.rollout(task, self.client(url), "policy", self.sampling())
        if error := _failure(state):
            await self.free(state)
            raise error
        return state

    async def score(self, rollouts: list[Any]) -> list[Json]:
        with self.scoring() as raised:
            await self.env.rubric.score_group(rollouts)
        return [result(state["reward"], state["metrics"] or {}, raised) for state in rollouts]


def _failure(state: Any) -> BaseException | None:
    """The library would score these. Its timeout counts waiting for the model, and any `TimeoutError` too."""
    if state.get("stop_condition") == "timeout_reached":
        return Failure("It timed out in the environment's own code, or passed the environment's timeout_seconds.")
    error = state.get("error")
    return None if not error or is_limit(error) or isinstance(error, vf.ToolParseError) else error
