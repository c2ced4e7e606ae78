"""verifiers 0.1.7."""

import copy
from collections.abc import Iterator
from typing import Any

from rlexp_verifiers.shared import Json
from rlexp_verifiers.worker.base import is_limit
from rlexp_verifiers.worker.rubrics import RubricAdapter, info_of, result

FIELDS = ("prompt", "completion", "answer", "state", "task", "info", "example_id")


class Old(RubricAdapter):
    def functions(self, rubric: Any) -> Iterator[tuple[Any, float]]:
        return zip(rubric.reward_funcs, rubric.reward_weights, strict=False)

    async def rollout(self, task: Json, url: str, seat: Json | None) -> Json:
        info = info_of(task)
        if self.env.oai_tools:
            info.setdefault("oai_tools", self.env.oai_tools)
        given = {
            "prompt": copy.deepcopy(task["prompt"]),
            "completion": await self.env.init_completion(),
            "answer": task.get("answer", ""),
            "task": task.get("task", "default"),
            "info": info,
            "example_id": task.get("example_id", 0),
        }
        state = await self.env.init_state(**given)  # made here, so that it outlasts a limit
        try:
            completion, state = await self.env.rollout(
                self.client(url), "policy", **given, state=state, sampling_args=self.sampling()
            )
        except Exception as error:
            if not is_limit(error):
                raise
            completion = state["completion"]
        return given | {"completion": completion, "state": state}

    async def score(self, rollouts: list[Json]) -> list[Json]:
        columns = {f"{name}s": [rollout[name] for rollout in rollouts] for name in FIELDS}
        with self.scoring() as raised:
            scores = await self.env.rubric.score_rollouts(**columns, use_tqdm=False)
        return [
            result(reward, {name: values[place] for name, values in scores.metrics.items()}, raised)
            for place, reward in enumerate(scores.reward)
        ]
