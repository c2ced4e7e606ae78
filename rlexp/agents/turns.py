"""The default agent: one call, or the environment's turn loop."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from numbers import Real
from typing import Any, Protocol

from rlexp.agents.toolbox import clipped, open_tools
from rlexp.core.components import Agent, Environment, Policy, Resources
from rlexp.core.errors import Fault, describe, shorten
from rlexp.core.records import Message, Step, Task, split_thought
from rlexp.core.state import Offers
from rlexp.core.waiting import call, deadline


class Dialogue(Protocol):
    """An episode's state that keeps the conversation itself, and takes whole messages."""

    messages: list[Message]
    schemas: list[Message]
    done: bool

    async def move(self, message: Message) -> None: ...


class Turns(Agent):
    """Asks the policy once, or for as long as it calls the environment's tools or its `step` goes on."""

    _env: Environment

    async def setup(self, resources: Resources) -> None:
        self._env = resources.env
        async with open_tools(self._env, ()):  # a mistake in them shows before the model loads
            pass

    async def solve(self, task: Task, policy: Policy, state: Any) -> str | None:
        if own_loop := Offers.of(state).solve:
            return await own_loop(policy)
        tools = Offers.of(state).tools
        step = Offers.of(state).step
        if not (tools or step or self._env.tools or self._env.mcp):
            return (await policy.chat(task.messages))["content"]
        return await run_turns(self._env, policy, task.messages, tools, step)


def briefed(messages: list[Message], instructions: str) -> list[Message]:
    """An agent's instructions follow the task's own system message."""
    own = [messages[0]["content"]] if messages[0]["role"] == "system" else []
    system = "\n\n".join(filter(None, [*own, instructions]))
    rest = messages[len(own) :]
    return [{"role": "system", "content": system}, *rest] if system else rest


async def run_turns(
    env: Environment,
    policy: Policy,
    messages: list[Message],
    tools: Iterable[Any] = (),
    step: Callable[[str], Any] | None = None,
) -> str:
    """Returns the last reply. The policy raises when a limit is used up."""
    async with open_tools(env, tools) as toolbox:
        while True:
            reply = await policy.chat(messages, tools=toolbox.schemas)
            made = policy.calls[-1]
            if made.finish == "length" and env.on_limit != "score":
                return reply["content"]
            done = False
            if not (answers := await toolbox.answer(reply)) and step:
                result = await _step(env, step, split_thought(made.text, made.starts_in_thought)[1])
                policy.credit(float(result.reward))
                done = result.done
                answers = (
                    _last(result.observation, env.max_output) if done else _observed(result.observation, env.max_output)
                )
            policy.observe(answers)
            if done or not answers:
                return reply["content"]
            messages = [*messages, reply, *answers]


async def _step(env: Environment, step: Callable[[str], Any], response: str) -> Step:
    try:
        async with deadline(env.tool_timeout, "The environment's step", "env.tool_timeout"):
            result = await call(step, response)
    except Fault:
        raise
    except Exception as error:
        raise Fault(f"The environment's step failed: {describe(error)}") from error
    if not (isinstance(result, Step) and isinstance(result.reward, Real) and math.isfinite(result.reward)):
        raise Fault(f"step must return an rlexp.Step with a finite reward, not {shorten(repr(result))}")
    return result


def _last(observation: str | list[Message], limit: int) -> list[Message]:
    """It is only logged, so it may be anything."""
    with suppress(Fault):
        return _observed(observation, limit) if observation else []
    return _observed(str(observation), limit)


def _observed(observation: str | list[Message], limit: int) -> list[Message]:
    messages = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
    try:
        if messages:
            return [{**message, "content": clipped(message["content"], limit)} for message in messages]
    except (TypeError, KeyError):
        pass
    raise Fault(f"The observation of a step is text or a list of messages, not {shorten(repr(observation))}")
