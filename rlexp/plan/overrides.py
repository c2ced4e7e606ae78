"""From the words of a command to its settings."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from rlexp.config import registry
from rlexp.config.build import validate
from rlexp.config.grammar import apply, key_of
from rlexp.core import files
from rlexp.core.errors import UserError
from rlexp.core.options import Options
from rlexp.plan.commands import compose_for
from rlexp.plan.loader import primary_of, read_yaml
from rlexp.plan.options import Command
from rlexp.plan.resume import continuing
from rlexp.plan.saved import Fork, again, overridden
from rlexp.plan.settings import Settings, build
from rlexp.runs.folder import read_config, upgraded

T = TypeVar("T", bound=Options)
# Picking one of these moves a run elsewhere. Picking any other group repeats its first command.
PLACING = ("runtime", "cluster", "sampler")


def load_settings(overrides: Sequence[str], own_folders: Sequence[Path] = (), command: Command = "train") -> Settings:
    """A resumed or repeated run keeps its own command, so `rlexp resume=DIR` does for all."""
    if path := resumed_folder(overrides):
        return _resumed(path, overrides, own_folders, command)
    if fork := _given("fork", overrides):
        return _forked(fork, overrides, own_folders, command)
    if (file := primary_of(overrides)) and "format" in (saved := read_yaml(file)):
        saved = upgraded(files.checked(saved, file))
        _command_of(saved, command, file.parent)
        tree = again(saved, overrides, own_folders)
    else:
        tree = compose_for(command, overrides, own_folders)
        if tree.get("fork"):  # from an experiment
            return _forked(str(tree["fork"]), overrides, own_folders, command)
    return build(tree, own_folders)


def _forked(fork: str, overrides: Sequence[str], own_folders: Sequence[Path], command: Command) -> Settings:
    if command != "train":
        raise UserError(f"fork starts a training run. For `rlexp {command}`, name the run in model.name.")
    return Fork.of(fork).settings(overrides, own_folders)


def _resumed(path: Path, overrides: Sequence[str], own_folders: Sequence[Path], command: Command) -> Settings:
    if (path / "scores.jsonl").exists():
        raise UserError(f"resume={path} holds scores, not a training run. Name the folder of one.")
    saved = read_config(path)
    made_by = _command_of(saved, command, path)
    if saved.get("fork"):  # its first command names its parent again
        overrides = [word for word in overrides if key_of(word) != "fork"]
    if any(key in registry.GROUPS and key not in PLACING for key in map(key_of, overrides)) and not saved.get("fork"):
        tree = compose_for(made_by, overrides, own_folders)
    else:
        tree = overridden(saved, overrides, own_folders)
    return continuing(saved, build(tree, own_folders), path)


def _command_of(saved: dict[str, Command], command: Command, path: Path) -> Command:
    if command not in ("train", made_by := saved.get("command", "train")):
        other = f" To use its model, set model.name={path}." if made_by == "train" else ""
        raise UserError(f"{path} is a run of `rlexp {made_by}`, not of `rlexp {command}`.{other}")
    return made_by


def _given(key: str, overrides: Sequence[str]) -> str:
    return str(apply({}, [word for word in overrides if key_of(word) == key]).get(key) or "")


def own_options(schema: type[T], words: Sequence[str]) -> tuple[T, list[str]]:
    """A command's own keys, and the overrides that are left for the run's config."""
    own = [word for word in words if key_of(word) in schema.model_fields]
    return validate(schema, apply({}, own), ""), [word for word in words if word not in own]


def resumed_folder(overrides: Sequence[str]) -> Path | None:
    return Path(os.path.expanduser(resume)) if (resume := _given("resume", overrides)) else None
