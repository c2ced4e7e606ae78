"""A job on a thread of its own, since a notebook's thread already runs a loop. Callbacks stay on the caller's."""

import asyncio
import gc
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlexp.core.errors import Fault
from rlexp.jobs.run import job
from rlexp.jobs.stopping import Stop
from rlexp.jobs.train.endings import Ending, Observer
from rlexp.plan.settings import Settings

OnStep = Callable[[dict[str, float]], Any]
POLL_SECONDS = 0.05


class _Relay(Observer):
    def __init__(self) -> None:
        self.calls: queue.SimpleQueue[tuple[dict[str, float], Future[bool]]] = queue.SimpleQueue()

    async def after_step(self, step: int, metrics: dict[str, float]) -> Ending | None:
        answer: Future[bool] = Future()
        self.calls.put(({"step": step} | metrics, answer))
        return Ending("done", "The callback returned True.") if await asyncio.wrap_future(answer) else None


def run_on_a_thread(settings: Settings, on_step: OnStep | None) -> Path | None:
    """If the caller is interrupted or `on_step` raises, the job saves first."""
    relay = _Relay()
    started: Future[asyncio.Task[Any]] = Future()
    outcome: Future[Path | None] = Future()

    async def main() -> Path | None:
        started.set_result(asyncio.current_task())  # type: ignore[arg-type]
        return await job(settings, None, relay if on_step else None)

    def work() -> None:
        try:
            outcome.set_result(asyncio.run(main()))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, name="rlexp-job", daemon=True).start()
    raised: BaseException | None = None
    while not outcome.done():  # each of the job's own waits has a deadline
        answer = None
        try:
            with suppress(queue.Empty):
                metrics, answer = relay.calls.get(timeout=POLL_SECONDS)
            if answer and on_step and not raised and _is_true(on_step(metrics)):
                answer.set_result(True)
        except BaseException as error:
            raised = raised or error
            with suppress(RuntimeError):  # its loop has just closed
                (task := started.result()).get_loop().call_soon_threadsafe(Stop.interrupt, task)
        if answer and not answer.done():
            answer.set_result(False)
    gc.collect()  # the caller's process lives on, and the model is large
    if not raised:
        return outcome.result()
    if isinstance(stopped := outcome.exception(), Fault):
        raised.add_note(str(stopped))
    raise raised


def _is_true(value: Any) -> bool:
    """Not merely truthy, as a callback may end in a call that returns something. NumPy has a True of its own."""
    return type(value).__name__ in ("bool", "bool_") and bool(value)
