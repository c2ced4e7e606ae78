"""Functions and classes that a caller in Python has handed over. They exist only in the caller's process."""

import inspect
import re
import sys
from contextlib import suppress
from typing import Any

from rlexp.core.errors import UserError

# Their specs are `python:NAME`.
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
    _objects[name] = thing
    return f"{PLACE}:{name}"


def is_live(spec: str) -> bool:
    return spec.startswith(f"{PLACE}:")


def load(spec: str) -> Any:
    if (name := spec.partition(":")[2]) not in _objects:
        raise UserError(
            f"{name} was defined in a notebook or a script, and this process does not have it. Pass it again, as in "
            f"rlexp.train(…, reward={name}). For workers, sweeps and the command line, move it to a file of its own."
        )
    return _objects[name]


def source(spec: str) -> str:
    """Empty if Python has none."""
    with suppress(OSError, TypeError, UserError):
        return inspect.getsource(load(spec))
    return ""
