"""A process that runs untrusted code, and answers each line of JSON with one.

Unlike a `WorkerProcess`, it may be in any language or box, and nothing that it writes is believed or unbounded.
"""

import asyncio
import json
import os
import signal
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from rlexp.core.errors import Fault, shorten
from rlexp.runtime.programs import KILL_SECONDS

MAX_REPLY_BYTES = 64 << 20
STDERR_BYTES = 2000


class NoReply(Fault):
    """The process timed out, died or broke the protocol, and has been killed."""


class PipedProcess:
    def __init__(self, child: asyncio.subprocess.Process) -> None:
        assert child.stdin and child.stdout and child.stderr
        self._child = child
        self._stdin = child.stdin
        self._stdout = child.stdout
        self._watch(partial(child.stderr.read, 1 << 16))

    def _watch(self, read_stderr: Callable[[], Awaitable[bytes]]) -> None:
        self._stderr = b""
        self._draining = asyncio.create_task(self._drain(read_stderr))
        self._killed = False

    @classmethod
    async def start(
        cls, argv: Sequence[str], env: Mapping[str, str] | None = None, *, fds: Sequence[int] = ()
    ) -> "PipedProcess":
        """It inherits the open files `fds`."""
        pipe = asyncio.subprocess.PIPE
        # In a session of its own, Ctrl-C does not reach it, and one signal ends all of its children.
        child = await asyncio.create_subprocess_exec(
            *argv,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=env,
            pass_fds=fds,
            limit=MAX_REPLY_BYTES,
            start_new_session=True,
        )
        return cls(child)

    def on_exit(self, callback: Callable[[], object]) -> None:
        self._draining.add_done_callback(lambda _: callback())

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def alive(self) -> bool:
        return not self._killed and self._child.returncode is None

    @property
    def killed_from_outside(self) -> bool:
        """Whether an operator or the system ended it: no limit of ours sends these signals."""
        signals = (signal.SIGKILL, signal.SIGTERM)
        return not self._killed and any(self._child.returncode in (-s, 128 + s) for s in signals)

    async def ask(self, request: object, seconds: float, *, max_bytes: int = MAX_REPLY_BYTES) -> dict[str, Any]:
        """Any failure kills the process, since its next reply could belong to this request."""
        try:
            async with asyncio.timeout(seconds):
                return await self._exchange(request, max_bytes)
        except TimeoutError:
            await self.kill()
            raise NoReply(f"took more than {seconds:g} s") from None
        except BaseException:
            await self.kill()
            raise

    async def _exchange(self, request: object, max_bytes: int) -> dict[str, Any]:
        await self._send(json.dumps(request, ensure_ascii=False).encode(errors="replace") + b"\n")
        try:
            line = await self._receive()
        except ValueError:
            raise NoReply(f"wrote more than {min(max_bytes, MAX_REPLY_BYTES) / 2**20:.3g} MB") from None
        if len(line) > max_bytes:  # parsing can take many times its size
            raise NoReply(f"wrote more than {max_bytes / 2**20:.3g} MB")
        if not line:
            status = await self._status()
            await self._draining
            raise NoReply(f"exited with status {status}: {self._stderr.decode(errors='replace').strip()}")
        with suppress(ValueError, RecursionError):
            if isinstance(reply := json.loads(line), dict):
                return reply
        raise NoReply(f"wrote something unexpected: {shorten(line.decode(errors='replace').strip())}")

    async def _send(self, line: bytes) -> None:
        with suppress(ConnectionError):  # the next read reports how it ended
            self._stdin.write(line)
            await self._stdin.drain()

    async def _receive(self) -> bytes:
        return await self._stdout.readline()

    async def _status(self) -> int:
        return await self._child.wait()

    async def _drain(self, read: Callable[[], Awaitable[bytes]]) -> None:
        while chunk := await read():
            self._stderr = (self._stderr + chunk)[-STDERR_BYTES:]

    async def kill(self) -> None:
        if self.alive:
            self._killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
        self._stdin.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(KILL_SECONDS):
                while await self._stdout.read(1 << 20):  # `wait` needs the pipes to reach their end
                    pass
                await self._child.wait()
                await asyncio.wait([self._draining], timeout=1)  # or its pipe would outlive the event loop
        self._draining.cancel()
