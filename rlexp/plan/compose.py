"""From command-line overrides to one plain tree of values, through Hydra."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import OmegaConf

from rlexp.config import code, registry
from rlexp.config.grammar import VERBATIM, apply, escaped, explained, key_of
from rlexp.config.tree import Tree, texts
from rlexp.core.errors import UserError, suggest
from rlexp.core.secrets import is_secret
from rlexp.plan import hydra_keys
from rlexp.plan.loader import OWN_CODE, Configs, primary_of
from rlexp.plan.options import RunOptions


def compose(overrides: Sequence[str], own_folders: Sequence[Path] = ()) -> Tree:
    """The chosen YAML files and the overrides, merged. Interpolations are still to be resolved."""
    tree, values = compose_files(overrides, own_folders)
    for word in values:
        _check_own_key(tree, word)
        apply(tree, [word])
    return tree


def _check_own_key(tree: Tree, override: str) -> None:
    """No schema says which keys the user's own nodes have, so a new one needs its `+`, as in Hydra."""
    top, *inner = key_of(override).split(".")
    if override[0] in "+~" or top in (*registry.GROUPS, *RunOptions.model_fields) or top not in tree:
        return
    node = tree[top]
    for part in inner:
        if not isinstance(node, dict):
            return
        if part not in node:
            raise UserError(
                f"{key_of(override)}: there is no such key. {suggest(part, map(str, node))} Or add it with +."
            )
        node = node[part]


def compose_files(overrides: Sequence[str], own_folders: Sequence[Path]) -> tuple[Tree, list[str]]:
    """The files alone, with Hydra's own node. Also returns the overrides that are still to be applied."""
    configs = Configs.of(overrides, own_folders)
    with configs.loader() as loader:
        config = loader.load_configuration(configs.name, configs.arguments(overrides, loader), RunMode.RUN)
    tree: Any = OmegaConf.to_container(config, enum_to_str=True)
    chosen = tree["hydra"]["runtime"]["choices"]
    for group, known in configs.known.items():
        for name in _names(chosen.get(group)):  # a default or an experiment may have picked one that clashes
            if file := registry.choose(group, name, known).file:
                _find_code_beside(file, tree)
    if configs.primary is not None and (file := primary_of(overrides)):
        _find_code_beside(file, tree)
    for name in _names(chosen.get("env"))[:1]:
        if name != tree["env"].get("type"):
            tree["env"].setdefault("alias", re.sub(r"[^\w.-]", "_", name))
    if "experiment" in tree:
        raise UserError(f"experiment={chosen['experiment']} must start with this line: # @package _global_")
    read = hydra_keys.interpolated(tree)
    for key in tree.keys() - chosen.keys() - {"hydra"}:
        # The user's own: a group that their config sets without picking from it, or a variable that a file reads.
        if key in read or configs.options(str(key)):
            chosen[key] = None
    hydra_keys.describe_job(tree["hydra"], overrides, primary_of(overrides))
    if {"hydra.run.dir", "hydra.sweep.dir"} & set(map(key_of, overrides)):
        tree.pop("output_dir", None)
    return tree, [word for word in overrides if not configs.is_for_hydra(word)]


def _names(choice: str | list[str] | None) -> list[str]:
    return [name for name in (choice if isinstance(choice, list) else [choice]) if name and name != OWN_CODE]


def _find_code_beside(config: Path, tree: Tree) -> None:
    """A config file may name a Python file in its own folder."""
    for holder, slot, _, value in texts(tree):
        beside = config.parent / value.rpartition(":")[0]
        if code.is_code(value) and value in config.read_text(encoding="utf-8") and os.path.isfile(beside):
            holder[slot] = str(config.parent / value)


def resolve(tree: Tree) -> Tree:
    """Fills in `${key}`, except in templates. Of Hydra's node, only what acts on the job stays."""
    with explained():
        config = OmegaConf.create(escaped(tree))
        kept = hydra_keys.settle(config, tree)
        resolved = {key: kept if key == "hydra" else hydra_keys.resolved(config, key) for key in tree}
    refuse_secrets(resolved)
    return resolved


def refuse_secrets(node: Any, key: str = "") -> None:
    if isinstance(node, dict):
        for name, value in node.items():
            refuse_secrets(value, f"{key}.{name}".lstrip("."))
    elif isinstance(node, list):
        for item in node:
            refuse_secrets(item, key)
    elif isinstance(node, str) and ".columns." not in key and not VERBATIM.search(key) and is_secret(key, node):
        raise UserError(
            f"{key} holds a secret, and the config is stored with the run. Leave it out, and read the secret from "
            "an environment variable where it is used. For an endpoint, api_key_env names that variable."
        )
