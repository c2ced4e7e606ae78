"""A Python session in the sandbox, as a tool."""

import asyncio
import time

from rlexp.core.sandbox import Process
from rlexp.core.waiting import off_the_clock
from rlexp.runtime.pool import ProcessSlot
from rlexp.runtime.process import NoReply
from rlexp.verifiers.code.python import Python


class Interpreter:
    """One episode's Python. It starts with the first call."""

    def __init__(self, runtime: Python) -> None:
        self._runtime = runtime
        self._turn = asyncio.Lock()
        self._slot = ProcessSlot(runtime.start)
        self.tools = [self.python]

    async def python(self, code: str) -> str:
        """Runs Python code. Returns what it prints, and the value of its last expression. Variables persist.

        Args:
            code: The code to run.
        """
        async with self._turn:
            process = await self.start()
            seconds = self._runtime.wall_seconds
            end = time.monotonic() + seconds
            try:
                reply = await process.ask({"code": code}, seconds, max_bytes=self._runtime.max_reply_bytes)
            except NoReply as error:
                return _lost(self._runtime.out_of_time if time.monotonic() >= end else str(error))
            if "output" in reply:
                return str(reply["output"]).rstrip() or "(no output)"
            await self.close()
            # Its stderr is part of its stdout.
            return f"{str(reply.get('stdout', '')).rstrip()}\n{_lost(self._runtime.explain(reply))}".lstrip()

    async def start(self) -> Process:
        with off_the_clock():
            return await self._slot.ready("interpreter")

    async def close(self) -> None:
        await self._slot.stop()


def _lost(why: str) -> str:
    return f"Error: Python {why}. It was restarted, and its variables and files are gone."
