"""What is installed: entry points and config folders. Nothing is imported until it is chosen."""

import importlib.util
import os
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from rlexp.config import shipped
from rlexp.core.errors import UserError, describe, suggest

ENTRY_POINTS = {
    "env": "rlexp.envs",
    "reward": "rlexp.rewards",
    "agent": "rlexp.agents",
    "trainer": "rlexp.trainers",
    "sampler": "rlexp.samplers",
    "backend": "rlexp.backends",
    "sandbox": "rlexp.sandboxes",
    "runtime": "rlexp.runtimes",
}
GROUPS = (*ENTRY_POINTS, "model", "cluster", "experiment")
# An option names one of these. It is no config group.
_OF_OPTIONS = {"scorer": "rlexp.scorers"}

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds conf/ inside the package; a checkout holds it beside the package.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


@dataclass(frozen=True)
class GroupOption:
    """One value of a config group, as in `env=lean`: a YAML file, or a bare entry point."""

    name: str
    source: str
    file: Path | None = None


@cache
def _entry_points() -> dict[str, list[EntryPoint]]:
    installed = entry_points()
    return {group: list(installed.select(group=name)) for group, name in (ENTRY_POINTS | _OF_OPTIONS).items()}


def _source(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.value


def _conf_folder(entry: EntryPoint) -> Path | None:
    spec = importlib.util.find_spec(entry.module.partition(".")[0])  # a top-level name is not imported
    folders = [Path(place) / "conf" for place in (spec and spec.submodule_search_locations) or ()]
    return next((folder for folder in folders if folder.is_dir()), None)


def folders(own: Sequence[Path] = ()) -> dict[Path, str]:
    """Every config folder, and who brings it."""
    found = {BUILT_IN: "rlexp"}
    for entries in _entry_points().values():
        for entry in entries:
            if folder := _conf_folder(entry):
                found.setdefault(folder.resolve(), _source(entry))
    for folder in own:
        if not folder.is_dir():
            raise UserError(f"--config-dir {folder} is not a folder. Name the one that holds env/, trainer/…")
        found.setdefault(folder.resolve(), str(folder))
    return found


def choices(group: str, searched: dict[Path, str]) -> dict[str, list[GroupOption]]:
    """The names that a group takes. A name with more than one choice is a clash."""
    found: dict[str, list[GroupOption]] = defaultdict(list)
    for folder, source in searched.items():
        for file in sorted((folder / group).rglob("*.yaml")):
            name = file.relative_to(folder / group).with_suffix("").as_posix()
            found[name].append(GroupOption(name, source, file))
    for entry in _entry_points().get(group, ()):
        if all(choice.source != _source(entry) for choice in found[entry.name]):
            found[entry.name].append(GroupOption(entry.name, _source(entry)))
    return dict(sorted(found.items()))


def _other_way(group: str, name: str) -> str:
    if group == "model":
        return f"For a hub id or a folder, set model.name={name}."
    if group not in ("env", "reward", "agent"):
        return "Your own config files need --config-dir."
    if os.path.isfile(os.path.join(name, "pyproject.toml")):
        return f"To use the package here: pip install --editable {shlex.quote(os.path.join('.', name))}"
    return f"Name your own code as {group}=FILE.py:NAME."


def choose(group: str, name: str, known: dict[str, list[GroupOption]]) -> GroupOption:
    if name not in known and (install := shipped.how_to_get(group, name)):
        raise UserError(f"{group}={name} is a plugin that is not installed. {install}")
    if name not in known:
        advice = f"{suggest(name, known)} See `rlexp list {group}`. {_other_way(group, name)}"
        raise UserError(f"{group}={name} does not exist. {advice}")
    if len(known[name]) > 1:
        sources = " and ".join(str(choice.file or choice.source) for choice in known[name])
        raise UserError(f"{group}={name} is defined by both {sources}. Rename or uninstall one.")
    return known[name][0]


def names(group: str) -> list[str]:
    return [entry.name for entry in _entry_points()[group]]


def load(group: str, name: str) -> Any:
    """Imports the class that a config node's `type` names."""
    entries = [entry for entry in _entry_points()[group] if entry.name == name]
    if not entries:
        advice = shipped.how_to_get(group, name) or suggest(name, names(group))
        raise UserError(f"No installed {group} has the type {name}. {advice}")
    if len(entries) > 1:
        sources = " and ".join(_source(entry) for entry in entries)
        raise UserError(f"The {group} type {name} is defined by both {sources}. Uninstall one.")
    try:
        return entries[0].load()
    except Exception as error:
        raise UserError(
            f"The {group} {name} from {_source(entries[0])} failed to import ({describe(error)}). "
            "Repair or reinstall that package."
        ) from error
