"""The trainer's end of the process that holds the games."""

import itertools
import os
import threading
from pathlib import Path
from typing import Any

import rlexp

SILENT_SECONDS = 300
# No key of a model's API is handed on.
PASSED = ("HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PYTHONPATH")


class Link:
    """Its calls block. The process starts on first use, and again if it has died."""

    def __init__(self) -> None:
        self._process = _new_process()
        self._keys = itertools.count()
        self._lock = threading.Lock()  # so that waiting behind other games does not count as silence

    def start(self, name: str, options: dict[str, Any], players: int, seed: int) -> dict[str, Any]:
        """The first turn, with the `key` of the game."""
        key = next(self._keys)
        return self._call("start", key, name, options, players, seed) | {"key": key}

    def move(self, key: int, action: str, seconds: float) -> dict[str, Any]:
        return self._call("move", key, action, seconds)

    def end(self, key: int) -> None:
        """Does not block."""
        if self._process.alive:
            self._process.submit("end", key)

    def close(self) -> None:
        self._process.kill()

    def _call(self, method: str, *arguments: Any) -> dict[str, Any]:
        try:
            with self._lock:
                return self._process.call_blocking(method, *arguments, seconds=SILENT_SECONDS)
        except rlexp.CallFailed as failure:
            return failure.reply["turn"]
        except rlexp.WorkerEnded as ended:
            raise rlexp.Fault(f"TextArena's process died. It {ended}") from None


def _new_process() -> rlexp.WorkerProcess:
    variables = {name: os.environ[name] for name in PASSED if name in os.environ}
    variables |= {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1"}
    installed = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlexp/wordle").expanduser().absolute()
    variables["NLTK_DATA"] = os.pathsep.join([os.environ.get("NLTK_DATA", ""), str(installed)])
    return rlexp.WorkerProcess(f"{Path(__file__).with_name('host.py')}:Host", env=variables)
