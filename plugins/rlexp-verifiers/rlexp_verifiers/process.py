"""The driver's end of one worker process."""

import asyncio
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import rlexp
from rlexp_verifiers import cache
from rlexp_verifiers.shared import NO_KEY, VERSION, Json

SERVER = f"{Path(__file__).parent}/worker/boot.py:make_server"
TEARDOWN_SECONDS = 10
LONGEST_ERROR = 2000
SECRET = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSW(OR)?D|CREDENTIALS?)(_|$)", re.IGNORECASE)
# The first would mix the driver's libraries into the worker's. With the last, which many container images set,
# each worker and each v1 rollout would compile its libraries again, as uv installs no bytecode.
DROPPED = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "PYTHONDONTWRITEBYTECODE")
FIXED = {
    "PYTHONHASHSEED": "0",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


def variables(passed: Sequence[str]) -> dict[str, str]:
    """The driver's, without any secret that the user has not named."""
    kept = {k: v for k, v in os.environ.items() if k in passed or not (k in DROPPED or SECRET.search(k))}
    direct = ",".join(filter(None, [kept.get("no_proxy") or kept.get("NO_PROXY"), "127.0.0.1,localhost"]))
    words = os.pathsep.join([kept.get("NLTK_DATA", ""), str(cache.root().with_name("wordle"))])
    return {"PRIME_API_KEY": NO_KEY} | kept | FIXED | {"no_proxy": direct, "NO_PROXY": direct, "NLTK_DATA": words}


class Worker:
    """It never restarts, as a new process would not hold its rollouts.

    `note` gets its lines for the user. `patience` is how long it may leave a request to free unanswered.
    """

    def __init__(self, python: Path, env: dict[str, str], note: Callable[[str], None], patience: float) -> None:
        self._process = rlexp.WorkerProcess(SERVER, python=[str(python)], env=env, grace=TEARDOWN_SECONDS, on_note=note)
        self._patience = patience
        self._loop = asyncio.get_running_loop()
        # Why it takes no more calls.
        self._ended = ""

    @property
    def alive(self) -> bool:
        return self._process.alive and not self._ended

    async def start(self, generation: str, module: str, args: Json, most: int | None) -> Json:
        """Whether the environment is `grouped`, `seated` and `single_turn`."""
        try:
            await self._call("load", VERSION, generation, module, args, most)
            self._process.submit("serve").add_done_callback(self._on_stopped)
            return await self.call("ready")
        except BaseException:
            self._kill("The environment's worker did not start.")
            raise

    async def call(self, method: str, *arguments: Any) -> Any:
        """The caller keeps the time."""
        if not self.alive:
            raise rlexp.Fault(self._ended or "The environment's worker died.")
        return await self._call(method, *arguments)

    async def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return await self._process.call(method, *arguments)
        except rlexp.Fault as fault:
            raise rlexp.Fault(self._ended or _in_words(fault)) from None

    def free(self, key: int) -> None:
        """Does not wait, and may be called from any thread, or from a finalizer."""
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._free, key)

    def _free(self, key: int) -> None:
        if self.alive:
            self._loop.call_later(self._patience, self._kill_if_stuck, self._process.submit("free", key))

    def _kill_if_stuck(self, freeing: Future[None]) -> None:
        if not freeing.done():
            self._kill(f"The environment's worker was stuck for {self._patience:g} s (env.stuck_seconds).")

    def _on_stopped(self, serving: Future[None]) -> None:
        self._kill(_in_words(serving.exception() or rlexp.Fault("The environment's worker stopped serving.")))

    def _kill(self, why: str) -> None:
        if not self._ended:  # or it would cut a teardown short
            self._ended = why
            self._process.kill()

    async def close(self) -> None:
        self._ended = self._ended or "The environment's worker has been closed."
        await self._process.close()


def _in_words(error: BaseException) -> str:
    if isinstance(error, rlexp.WorkerEnded):
        output = str(error).partition(": ")[2] or "nothing"
        return f"The environment's worker died with status {error.status}. It last wrote: {output}"
    return str(error)[:LONGEST_ERROR]
