"""Small helpers that turn a row's fields into a task."""

import ast
import difflib
import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from rlexp.core.errors import UserError
from rlexp.core.records import Split
from rlexp.core.seeds import derive_seed

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def fill(template: str, row: dict[str, Any]) -> str:
    """Replaces each `{column}`, in one pass. Other braces, as in `\\boxed{}`, stay as typed."""
    columns = {str(name).lower(): value for name, value in row.items()}
    _check_template(template, tuple(columns))

    def replace(match: re.Match[str]) -> str:
        value = columns.get(match[1].lower(), match[0])
        return "" if value is None else str(value)

    return _PLACEHOLDER.sub(replace, template)


def placeholders(template: str) -> list[str]:
    return [name.lower() for name in _PLACEHOLDER.findall(template)]


def first_of(row: dict[str, Any], *names: str) -> str:
    """The first of these columns that the row has, or else the first."""
    return next((name for name in names if name in row), names[0])


@lru_cache(maxsize=64)
def _check_template(template: str, columns: tuple[str, ...]) -> None:
    if not set(placeholders(template)) & set(columns):
        known = ", ".join(f"{{{name}}}" for name in columns)
        raise UserError(f"env.prompt names no column, so every task would look alike. Use one of: {known}.")
    for name in placeholders(template):
        if name not in columns and name.partition(".")[0] in columns and re.fullmatch(r"\w+(\.\w+)+", name):
            raise UserError(f"env.prompt has {{{name}}}. Write {{NAME}} there, and set env.columns.NAME={name}.")
    for name in re.findall(r"(?<![\w}])\{(\w[\w -]{3,})\}", template.lower()):  # not the argument of a LaTeX command
        # With another number of words it is rather an example for the model, as {the answer} is.
        alike = [column for column in columns if name.isidentifier() or _words(column) == _words(name)]
        if name not in columns and (near := difflib.get_close_matches(name, alike, 1, 0.8)):
            raise UserError(f"env.prompt has {{{name}}}, which is not a column. Did you mean {{{near[0]}}}?")


def _words(name: str) -> int:
    return len(re.split("[ _-]", name))


def cell(row: dict[str, Any], name: str) -> Any:
    if name not in row:
        found = ", ".join(map(str, row))
        raise UserError(f"there is no column {name!r}, only {found}. Add it, or set env.columns.{name}=COLUMN.")
    return row[name]


def text(row: dict[str, Any], name: str, *, blank: bool = False) -> str:
    """A field that must be there, and unless `blank`, must hold something."""
    return text_of(cell(row, name), name, blank=blank)


def optional_text(row: dict[str, Any], name: str) -> str:
    return text(row, name, blank=True) if name in row else ""


def text_of(value: Any, name: str, *, blank: bool = False) -> str:
    """`name` is its column, for messages."""
    if isinstance(value, dict | list | bool):
        raise UserError(f"{name!r} is {value!r}. Make it text or a number.")
    found = "" if value is None or value != value else str(value)  # NaN is how pandas writes a gap
    if not blank and not found.strip():
        raise UserError(f"{name!r} is empty. Fill it in, or remove the row.")
    return found


def integer(row: dict[str, Any], name: str) -> int:
    value = text(row, name)
    if not re.fullmatch(r"\s*-?\d{1,18}(\.0*)?\s*", value):
        raise UserError(f"{name!r} is {value!r}. Make it a whole number.")
    return int(value.partition(".")[0])


def unpacked(value: Any) -> Any:
    """A list or an object that is stored as text: as JSON, or as pandas writes it to CSV."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(value.strip())
    return value


def split_of(content: str, held_out_share: float) -> Split:
    """Depends on the content alone, never on a run's seed."""
    return "eval" if derive_seed(content) % 10_000 < held_out_share * 10_000 else "train"
