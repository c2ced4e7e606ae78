"""The places in a config that may hold `auto`, and what stands in for each until it is derived."""

import copy
import json
import re
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

from rlexp.config.build import autos, validate
from rlexp.config.tree import Tree, flatten
from rlexp.core.components import Suggested
from rlexp.core.options import AUTO, Options
from rlexp.models.settings import SamplerSettings

# By config group. That of the keys outside the groups is under "".
Schemas = Mapping[str, type[Options]]
LIMIT = "sampler.max_tokens"
WARM_START = "trainer.warm_start"
USUAL_LIMIT = SamplerSettings.model_fields["max_tokens"].default


class AutoKey(NamedTuple):
    node: Tree
    name: str
    stand_in: Any


def source_limit(name: str) -> str:
    return f"sources.{name}.max_tokens"


def eval_limit(name: str) -> str:
    return f"eval.envs.{name}.max_tokens"


def suggestions(env: Tree) -> Suggested:
    """What was tuned for generated tasks says nothing of the user's rows."""
    suggested = validate(Suggested, env.get("suggested", {}), "env.suggested")
    has_own_tasks = env.get("path") or env.get("eval_path") or (env.get("project") and not env.get("families"))
    return Suggested() if suggested.toy and has_own_tasks else suggested


def places(tree: Tree, schemas: Schemas) -> dict[str, AutoKey]:
    suggested = suggestions(tree["env"])
    tuned = {LIMIT: suggested.max_tokens, "trainer.steps": suggested.steps, "trainer.lr": suggested.lr}
    found = {}
    for group, schema in schemas.items():
        usual = schema.model_construct()
        for inner, _ in flatten(autos(schema)):
            key = f"{group}.{inner}".lstrip(".")
            parent, name = key.split(".")
            if isinstance(tree.get(parent), dict):
                found[key] = AutoKey(tree[parent], name, tuned.get(key) or reduce(getattr, inner.split("."), usual))
    limited = {source_limit(name): entry for name, entry in tree["sources"].items()}
    entries = tree["eval"].get("envs") if isinstance(tree["eval"], dict) else None
    if isinstance(entries, list):
        limited |= {eval_limit(one["name"]): one for one in entries if isinstance(one, dict) and "name" in one}
    for key, entry in limited.items():
        env = entry.get("env")
        own = suggestions(env).max_tokens if isinstance(env, dict) else None
        found[key] = AutoKey(entry, "max_tokens", own or USUAL_LIMIT)
    return found


def stand_ins(tree: Tree, schemas: Schemas) -> dict[str, Any]:
    """For each key that is `auto`."""
    return {key: one.stand_in for key, one in places(tree, schemas).items() if one.node.get(one.name) == AUTO}


def filled(tree: Tree, schemas: Schemas, values: Mapping[str, Any]) -> Tree:
    tree = copy.deepcopy(tree)
    for key, (node, name, _) in places(tree, schemas).items():
        if key in values:
            node[name] = values[key]
            if values[key] is None and key.startswith("eval.envs."):  # it then follows eval.max_tokens
                del node[name]
    return tree


def pinned(tree: Tree, schemas: Schemas) -> Tree:
    """A key that an interpolation names is needed before anything can be derived, so it keeps its stand-in."""
    acting = {key: value for key, value in tree.items() if key not in ("hydra", "name", "tags")}  # a label says `auto`
    named = re.findall(r"\$\{([\w.]+)\}", json.dumps(acting, default=str, skipkeys=True))
    if not named:
        return tree
    ends = tuple(f".{name.lstrip('.')}" for name in named)
    return filled(tree, schemas, {k: value for k, value in stand_ins(tree, schemas).items() if f".{k}".endswith(ends)})


def open_eval_limits(tree: Tree) -> None:
    """A limit that is derived for the trained tasks need not suit those of another kind of environment."""
    if tree["sampler"]["max_tokens"] != AUTO or not isinstance(tree["eval"], dict) or tree["eval"]["max_tokens"]:
        return
    for entry in tree["eval"]["envs"]:
        if any(entry["env"].get(key) != tree["env"].get(key) for key in ("type", "scorer")):
            entry.setdefault("max_tokens", AUTO)
