"""An environment that is set up, a scripted model to play it, and the library alone to compare with."""

import asyncio
import json
import subprocess
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

from helpers import Writer, open_runner, wait_for
from rlexp_verifiers.process import variables
from rlexp_verifiers.splits import place_of

import rlexp
from rlexp.models.chat import ChatFormat
from rlexp.plan.overrides import load_settings

HERE = Path(__file__).parent
CLASSIC, DICTS, HARNESS, OLD, V1 = (f"env.id={toy}" for toy in sorted(HERE.glob("envs/toy-*")))


class Mover(rlexp.Agent):
    """The README's agent."""

    async def solve(self, task, policy, state):
        await state.start()
        while not state.done:
            await state.move(await policy.chat(state.messages, tools=state.schemas, role=state.role))


class Table:
    def __init__(self, loop, stack, model, overrides):
        settings = load_settings(["env=hub", f"model.name={model}", *overrides])
        self.run, self.env, self.sampler = loop.run, settings.env, Writer(model, None)
        self.chat = ChatFormat(settings.model)
        self.chat.context = None
        self.runner = loop.run(open_runner(settings, self.sampler, self.chat, stack))
        self.task = self.env.tasks("train")[0]

    def group(self, *replies, size=1, task=None, agent=None):
        """The replies go to the calls in the order that those arrive, and the last repeats."""
        left = list(replies)
        self.sampler.write = lambda _: left.pop(0) if len(left) > 1 else left[0]
        return self.runner.play([agent or self.runner._agent] * size, task or self.task, "train", 0, 0)

    def play(self, *replies, task=None, agent=None):
        return self.run(self.group(*replies, task=task, agent=agent)).episodes[0]

    def job(self, groups, **more):
        """For `alone`: the replies that these groups got."""
        installed = self.env._installed
        cases = [
            place_of(group[0].task) | {"size": len(group), "replies": [c.reply for e in group for c in e.calls]}
            for group in groups
        ]
        return {
            "generation": installed.generation,
            "module": installed.module,
            "args": self.env.args,
            "cases": cases,
        } | more

    def alone(self, *jobs):
        installed = self.env._installed
        command = [installed.python, "-I", HERE / "library_alone.py", "alone.json"]
        env = variables([]) | installed.variables()
        done = subprocess.run(command, input=json.dumps(jobs), env=env, capture_output=True, text=True, timeout=500)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(Path("alone.json").read_text())

    def until(self, condition):
        self.run(asyncio.to_thread(wait_for, condition))

    def until_freed(self, *replies):
        """Exactly the rollouts that ended with these have been cleaned up since the last time."""
        freed = Path("freed")
        self.until(lambda: freed.exists() and len(freed.read_text().splitlines()) >= len(replies))
        assert sorted(freed.read_text().splitlines()) == sorted(repr(reply)[:20] for reply in replies)
        freed.unlink()


def tables(tiny):
    """The body of a fixture."""

    @contextmanager
    def opened(*overrides):
        with asyncio.Runner() as loop:
            stack = AsyncExitStack()
            try:
                yield Table(loop, stack, tiny, overrides)
            finally:
                loop.run(stack.aclose())

    return opened


def outcome(episode):
    return episode.status, episode.score and episode.score.value
