"""verifiers 0.4.0."""

import copy
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from statistics import fmean
from typing import Any

import verifiers.v1 as vf

from rlexp_verifiers.shared import Json, digest
from rlexp_verifiers.worker.base import Adapter, Failure, Note
from rlexp_verifiers.worker.relay import Relay, Route

LOCAL = ("subprocess", "docker", "podman", "apptainer")
ENDLESS_TASKS = 10_000


class V1(Adapter):
    def __init__(self, module: str, args: Json, most: int | None, note: Note) -> None:
        self.config = _configured(module, args)
        _refuse_unsafe(self.config)
        self.env = vf.load_environment(self.config)
        first, *others = self.config.agent_harnesses()
        self._relay = Relay(first)
        if others:
            note(f"{first} plays as the role policy. To train {', '.join(others)} too, add to trainer.roles.")
        if not most and not self.env.taskset.bounded:
            most = ENDLESS_TASKS
            note(f"Its tasks are endless. The first {most:,} are used (env.max_tasks).")
        self.splits = {"train": list(self.env.taskset.take(most) if most else self.env.taskset)}

    def describe(self, task: Any) -> Json:
        data = task.data.model_dump(mode="json", exclude_none=True, exclude={"idx"})
        prompt = data.get("prompt") or data.get("description") or data.get("name") or ""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        system = [{"role": "system", "content": data["system_prompt"]}] if data.get("system_prompt") else []
        return {"prompt": system + messages, "answer": data.get("answer"), "mark": digest(data)}

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with self._relay.serving() as url, self.env.serving():
            client = vf.EvalClientConfig(base_url=url, api_key_var="RLEXP_VERIFIERS_NO_KEY")
            self._context = vf.ModelContext("policy", client=client)
            yield

    async def rollout(self, task: Any, url: str, seat: Json | None) -> Json | None:
        self._relay.routes.add(route := Route(url))
        try:
            episode = await self.env.run_episode(
                task, self._context, on_trace=lambda trace: route.traces.update({trace.id: trace})
            )
        finally:
            self._relay.routes.remove(route)
        if not episode.ok:
            if route.limited:
                return None
            errors = [*(error for trace in episode.traces if not trace.ok for error in trace.errors), *episode.errors]
            raise Failure("; ".join(f"{error.type}: {error.message}" for error in errors) or "The episode failed.")
        for trace in episode.traces:
            if trace.is_timeout:  # even the agent's time counts waiting for the model, and so depends on load
                raise Failure(f"It ended in {trace.stop_condition}.")
            if unscored := [name for name, reward in trace.rewards.items() if reward is None]:
                raise Failure(f"It gave no score for {', '.join(unscored)}.")
        return self._result([trace for trace in episode.traces if trace.agent.trainable])

    def _result(self, traces: list[Any]) -> Json:
        """A role that ran several times earns the mean."""
        rewards = defaultdict(list)
        parts = defaultdict(list)
        for trace in traces:
            rewards[role := self._relay.role(trace)].append(trace.reward)
            for name, value in (trace.metrics | {name: got.score for name, got in trace.rewards.items()}).items():
                if value is not None:
                    parts[name if role == "policy" else f"{role}/{name}"].append(value)
        if not rewards:
            raise Failure("No agent that can be trained took part in the episode.")
        if not any(trace.rewards for trace in traces):
            raise Failure("It gave no reward at all. It may be written for verifiers 0.2, whose v1 is not supported.")
        roles = {role: fmean(values) for role, values in rewards.items()}
        reward = roles.pop("policy") if "policy" in roles else fmean(roles.values())
        return {"reward": reward, "parts": {name: fmean(values) for name, values in parts.items()}, "roles": roles}

    async def score(self, rollouts: list[Json | None]) -> list[Json | None]:
        return rollouts  # an episode scores itself


def _configured(module: str, args: Json) -> Any:
    """By default the library gives each role a shell in a cloud sandbox. Here it gets a chat on this machine."""
    data = args | {"taskset": {"id": module} | args.get("taskset", {})}
    declared = vf.resolve_env_config(copy.deepcopy(data))
    for role, harness in declared.agent_harnesses().items():
        agent = getattr(declared, role)
        own = dict(data.get(role, {}))
        if "runtime" not in own and agent.runtime.type not in LOCAL:
            own["runtime"] = {"type": "subprocess"}
        on_host = own.get("runtime", {}).get("type", agent.runtime.type) == "subprocess"
        if on_host and agent.harness is None and harness.id == "bash":
            own["harness"] = {"id": "null"}
        data[role] = own
    return vf.resolve_env_config(data)


def _refuse_unsafe(config: Any) -> None:
    for place, kind in _runtimes(config.model_dump(), "env.args"):
        if kind not in LOCAL:
            raise Failure(f"{place} is {kind}, a cloud service. Set {place}.type to one of {', '.join(LOCAL)}.")
    needed = vf.task_type(config.taskset.id).NEEDS_CONTAINER
    for role, chosen in config.agent_harnesses().items():
        agent = getattr(config, role)
        harness = vf.load_harness(chosen)
        if agent.runtime.type == "subprocess" and (needed or harness.EXECUTES_CODE or harness.NEEDS_CONTAINER):
            why = "Its tasks need a container" if needed else f"The harness {chosen.id} runs the model's commands"
            raise Failure(f"{why}. Set env.args.{role}.runtime.type to docker, podman or apptainer.")
        if agent.model and not agent.client:
            raise Failure(
                f"The role {role} names the model {agent.model}, but no endpoint. Set env.args.{role}.client.base_url "
                f"and .api_key_var, or env.args.{role}.model=null for the run's own model."
            )


def _runtimes(node: Any, place: str) -> Iterator[tuple[str, str]]:
    """Tool servers have runtimes too, at any depth."""
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, child in children:
        if key == "runtime" and isinstance(child, dict) and "type" in child:
            yield f"{place}.{key}", child["type"]
        yield from _runtimes(child, f"{place}.{key}")
