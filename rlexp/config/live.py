"""Functions and classes that a caller in Python has handed over. They exist only in the caller's process."""

import inspect
import re
import sys
from contextlib import suppress
from itertools import count
from typing import Any

from rlexp.core.errors import UserError
from rlexp.core.seeds import digest

# Their specs are `python:NAME.HASH`.
PLACE = "python"
_objects: dict[str, Any] = {}


def name_of(thing: Any) -> str:
    return re.sub(r"\W", "", getattr(thing, "__name__", type(thing).__name__))


def spec_for(thing: Any, name: str) -> str:
    """By its file if any process can import it from there, so that the run also resumes from the command line."""
    module = sys.modules.get(getattr(thing, "__module__", ""))
    own_name = getattr(thing, "__qualname__", "")
    file = str(getattr(module, "__file__", ""))
    if module and module.__name__ != "__main__" and file.endswith(".py") and getattr(module, own_name, None) is thing:
        return f"{module.__name__ if '-packages' in file else file}:{own_name}"
    # A run must never find another function under its spec, as when a cell is edited or two lambdas are passed.
    stem = f"{name}.{digest(_source_of(thing))[:6]}"
    key = next(key for n in count() if _is_same(_objects.get(key := f"{stem}_{n}" if n else stem, thing), thing))
    return put(f"{PLACE}:{key}", thing)


def put(spec: str, thing: Any) -> str:
    _objects[spec.partition(":")[2]] = thing
    return spec


def _is_same(one: Any, other: Any) -> bool:
    if not (inspect.isfunction(one) and inspect.isfunction(other)):
        return one is other
    is_plain = not any((own.__closure__ or own.__defaults__ or own.__kwdefaults__) for own in (one, other))
    return one is other or (is_plain and one.__code__ == other.__code__)


def name_in(spec: str) -> str:
    return spec.rpartition(":")[2].partition(".")[0]


def is_live(spec: str) -> bool:
    return spec.startswith(f"{PLACE}:")


def load(spec: str) -> Any:
    if (key := spec.partition(":")[2]) not in _objects:
        name = name_in(spec)
        raise UserError(
            f"{name} was defined in a notebook or a script, and this process does not have it. Pass it again, as in "
            f"rlexp.train(…, reward={name}). For workers, sweeps and the command line, move it to a file, and name "
            f"that: reward=FILE.py:{name}."
        )
    return _objects[key]


def source(spec: str) -> str:
    """Empty if Python has none."""
    return _source_of(_objects.get(spec.partition(":")[2]))


def _source_of(thing: Any) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(thing)
    return ""
