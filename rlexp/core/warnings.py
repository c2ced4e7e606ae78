"""rlexp's warnings: lines on stderr, and in the run folder once there is one."""

import logging
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from rlexp.core.secrets import redact

log = logging.getLogger("rlexp")
# Kinds may come from outside, as a service's refusals do.
MAX_KINDS = 100


class Once:
    """Shows the first warning of each kind."""

    def __init__(self) -> None:
        self._kinds: set[str] = set()

    def warn(self, kind: str, words: str) -> None:
        if kind not in self._kinds and len(self._kinds) < MAX_KINDS:
            self._kinds.add(kind)
            log.warning("%s", words)

    def warn_of(self, by_kind: dict[str, str]) -> None:
        for kind, words in by_kind.items():
            self.warn(kind, words)


class _Lines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.file: Path | None = None
        self.unsaved: deque[str] = deque(maxlen=1000)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:  # under hydra.verbose
            return print(f"[{record.name}] {redact(record.getMessage())}", file=sys.stderr)
        print(f"Warning: {record.getMessage()}", file=sys.stderr)  # looked up now: a progress bar replaces it
        self.unsaved.append(f"{time.strftime('%Y-%m-%dT%H:%M:%S%z')} {redact(record.getMessage())}\n")
        self.flush()

    def flush(self) -> None:
        with self.lock, suppress(OSError):  # type: ignore[union-attr]  # on a full disk, they wait for the next try
            if self.file and self.unsaved:
                self.file.parent.mkdir(exist_ok=True)
                with open(self.file, "a", encoding="utf-8", errors="replace") as saved:
                    saved.writelines(self.unsaved)
                self.unsaved.clear()


_lines = _Lines()


def show() -> None:
    log.handlers = [_lines]
    log.propagate = False
    _lines.file = None
    _lines.unsaved.clear()


def keep_in(file: Path) -> None:
    """Those from before there was a file go in too, and so do those of the command's teardown."""
    _lines.file = file.absolute()
    _lines.flush()


def hand_over() -> list[str]:
    """A worker has shown its warnings, but has no run folder. The driver passes them to `keep`."""
    return [_lines.unsaved.popleft() for _ in range(len(_lines.unsaved))]


def keep(lines: list[str]) -> None:
    with _lines.lock:  # type: ignore[union-attr]
        _lines.unsaved.extend(lines)
        _lines.flush()
