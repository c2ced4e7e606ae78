"""A config as nested dicts."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

Tree = dict[str, Any]
# What these hold is the user's affair.
_OPAQUE = ("columns", "kwargs", "chat_template_kwargs", "extra_body", "variables", "tags", "hydra")


# These keys name a run and set up its process. They change nothing that it computes.
LABELS = ("name", "tags.*", "variables.*", "hydra.*")


def matches(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


class Text(NamedTuple):
    """An option that is text. `holder[slot]` sets it."""

    holder: Any
    slot: str | int
    key: str
    value: str


def texts(node: Any) -> Iterator[Text]:
    """Each of a list of tools counts as one."""
    if isinstance(node, list):
        for item in node:
            yield from texts(item)
    elif isinstance(node, dict):
        for key, value in node.items():
            if isinstance(value, str):
                yield Text(node, key, key, value)
            elif key == "tools" and isinstance(value, list):
                yield from (Text(value, index, key, tool) for index, tool in enumerate(value) if isinstance(tool, str))
            elif key not in _OPAQUE:
                yield from texts(value)


def merge(base: Any, over: Any) -> Any:
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: merge(base.get(key), value) for key, value in over.items()}
    return over


def flatten(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
