"""An object that a runtime hosts in another process, whatever carries the bytes between the two ends."""

import asyncio
import os
import pickle
import sys
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from rlexp.core import warnings
from rlexp.core.errors import Fatal, Fault, UserError, describe
from rlexp.core.machine import cores
from rlexp.core.placement import Lost, Place

PREPARE = "_prepare"
START = "_start"


class Host:
    """Holds one object. Payloads stay pickled until here, where the user's code can be imported."""

    def __init__(self) -> None:
        self._target: object = None

    async def call(self, payload: bytes) -> bytes:
        """It runs to its end even if its caller gives up, as a rank must not leave a collective halfway."""
        return await asyncio.shield(self._call(payload))

    async def _call(self, payload: bytes) -> bytes:
        try:
            return pickle.dumps((await self._dispatch(*pickle.loads(payload)), None))
        except (UserError, Fault) as error:
            return pickle.dumps((None, error))
        except (Exception, asyncio.CancelledError) as error:
            failure = Fatal(f"A worker failed: {describe(error)}")
            failure.add_note(traceback.format_exc())  # shown only if this proves to be the cause
            return pickle.dumps((None, failure))

    async def _dispatch(self, method: str, args: tuple[Any, ...]) -> Any:
        if method == PREPARE:
            return _prepare(*args)
        if method == START:
            self._target = await args[0](*args[1:])
            return None
        if self._target is None:  # Ray has put a new process in the place of one that died
            raise Lost("its process was replaced")
        return await getattr(self._target, method)(*args)


def _prepare(workdir: str, path: list[str], env: dict[str, str], share: int) -> None:
    """Comes before anything imports torch."""
    try:
        os.chdir(workdir)
    except OSError as error:
        raise UserError(
            f"A worker cannot enter {workdir}: {error.strerror}. Run in a folder that all nodes share."
        ) from None
    sys.path += [folder for folder in path if folder not in sys.path]
    os.environ.update(env)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores() // share)))
    warnings.show()


class Proxy:
    """The driver's end. A runtime adds `_launch`, `_exchange` and `kill`."""

    def __init__(self, name: str, env: dict[str, str], share: int) -> None:
        self.name = name
        self.place = Place()
        self._env = env
        self._share = share

    async def start(self, factory: Callable[..., Awaitable[object]], *args: Any) -> None:
        self.place = await self._launch()
        env = self._env | {"CUDA_VISIBLE_DEVICES": ",".join(self.place.gpus)} if self.place.gpus else self._env
        await self.call(PREPARE, os.getcwd(), sys.path, env, self._share)
        await self.call(START, factory, *args)

    async def call(self, method: str, *args: Any) -> Any:
        try:
            payload = pickle.dumps((method, args))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UserError(f"Work for {self.name} cannot be pickled: {error}. Keep plain data in a task.") from error
        try:
            result, failure = pickle.loads(await self._exchange(payload))
            if failure:
                raise failure
        except Lost as lost:
            raise Lost(f"Lost {self.name}: {lost}") from None
        return result

    async def _launch(self) -> Place:
        """Returns once a process is there."""
        raise NotImplementedError

    async def _exchange(self, payload: bytes) -> bytes:
        raise NotImplementedError

    async def kill(self) -> None:
        raise NotImplementedError
