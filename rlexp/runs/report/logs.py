"""Reads episode logs that may be huge, growing, torn, or cut back by a resume."""

import json
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from rlexp.core.records import content_text

Record = dict[str, Any]
# Quotes within a JSON string are escaped, so no text can imitate these.
BODY = b', "prompt": ['
TOKENS = b', "tokens": '
CHUNK = 1 << 19
DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # a browser reads no NaN


class Head(NamedTuple):
    """What is needed to filter and sort an episode. sources.js has the same order."""

    offset: int
    step: int
    env: str
    split: str
    task_id: str
    group_id: str
    status: str
    fate: str
    reward: float | None
    correct: bool | None
    tokens: int


HEAD = itemgetter(*Head._fields[1:])


class Cursor(NamedTuple):
    """The bytes of a log that have been read, and a checksum of the last ones."""

    low: int
    high: int
    mark: int


class LogProgress(NamedTuple):
    heads: list[Head]
    cursor: Cursor
    # The log is no longer the one that the earlier cursor was in, so its heads are void.
    reset: bool
    # Bytes that are still to be read.
    left: int


def episode_logs(run: Path) -> dict[str, Path]:
    return {file.stem: file for file in sorted(run.glob("episodes/[!.]*.jsonl"))}


def parse(line: bytes) -> Record:
    """Empty if the line is damaged."""
    try:
        found = DECODER.decode(line.decode(errors="replace"))
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def lines(log: BinaryIO, start: int = 0, end: float = float("inf")) -> Iterator[tuple[int, bytes]]:
    """The whole lines that begin in a range, with their offsets."""
    log.seek(start)
    while start < end and (line := log.readline()).endswith(b"\n"):
        yield start, line
        start += len(line)


def head_of(offset: int, line: bytes) -> Head | None:
    """Parses only what precedes the prompt, and the count of tokens, unless the line is laid out otherwise."""
    body = line.find(BODY)
    tokens = line.find(TOKENS, body)
    for text in (line[:body] + line[tokens : line.find(b",", tokens + 1)] + b"}", line):
        with suppress(KeyError):
            return Head(offset, *HEAD(parse(text)))
    return None


def read_at(file: Path, offsets: list[int]) -> Iterator[tuple[int, Record]]:
    with open(file, "rb") as log:
        for offset in offsets:
            log.seek(offset)
            if "task_id" in (record := parse(log.readline())):
                yield offset, record


def advance(file: Path, cursor: Cursor | None, search: str = "", seconds: float = 0.15) -> LogProgress:
    """Reads what is new, then older lines while there is time. It starts at the end, so size delays nothing."""
    deadline = time.monotonic() + seconds
    with open(file, "rb", buffering=1 << 17) as log:
        end = _line_start(log, log.seek(0, os.SEEK_END))
        reset = cursor is not None and (cursor.high > end or cursor.mark != _mark(log, cursor.high))
        low, high = (end, end) if cursor is None or reset else cursor[:2]
        heads: list[Head] = []
        while high < end or low > 0:
            if high < end:
                start = high
                stop = log.seek(min(high + CHUNK, end) - 1) + len(log.readline())
                high = stop
            else:
                start = _line_start(log, max(low - CHUNK, 0))
                stop = low
                low = start
            found = (head_of(*entry) for entry in lines(log, start, stop) if not search or mentions(entry[1], search))
            heads += filter(None, found)
            if time.monotonic() > deadline:
                break
        return LogProgress(heads, Cursor(low, high, _mark(log, high)), reset, low + end - high)


def mentions(line: bytes, search: str) -> bool:
    """Whether one of the episode's texts holds it, in any case. sources.js searches the same ones."""
    search = search.lower()
    written = json.dumps(search, ensure_ascii=False)[1:-1]
    if not (written.encode() in line.lower() if search.isascii() else written in line.decode(errors="replace").lower()):
        return False
    record = parse(line)
    if search == str(record.get("task_id")).lower():  # only in full, as most are hashes
        return True
    texts = [record.get(key) for key in ("response", "reason", "extracted", "ending", "last_input")]
    texts += [content_text(message) for message in record.get("prompt", ())]
    texts += [call.get(key) for call in record.get("calls", ()) for key in ("input", "text", "tool_calls")]
    return any(search in str(text).lower() for text in texts if text)


def _line_start(log: BinaryIO, place: int) -> int:
    """The last one at or before a place."""
    while place > 0:
        start = log.seek(max(place - (1 << 16), 0))
        if (found := log.read(place - start).rfind(b"\n")) >= 0:
            return start + found + 1
        place = start
    return 0


def _mark(log: BinaryIO, place: int) -> int:
    start = log.seek(max(place - 4096, 0))
    return zlib.crc32(log.read(place - start), os.fstat(log.fileno()).st_ino & 0xFFFFFFFF)
