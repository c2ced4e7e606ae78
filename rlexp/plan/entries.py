"""From the entries of `sources` and `eval.envs` to whole config nodes, and from those and `env` to specs."""

import os
import re
from collections.abc import Sequence
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from typing import Any

from rlexp.config.build import class_of, own_code, validate, with_defaults
from rlexp.config.grammar import apply, key_of
from rlexp.config.tree import Tree, merge
from rlexp.core.components import Agent, Environment, Reward
from rlexp.core.errors import UserError, at
from rlexp.core.options import AUTO
from rlexp.models.settings import SamplerSettings
from rlexp.plan.compose import compose
from rlexp.plan.options import RunOptions
from rlexp.rollout.source_spec import EvalOptions, Share, SourceSpec

# The groups that each source has for itself.
PARTS: dict[str, Any] = {"env": Environment, "reward": Reward, "agent": Agent}
EXAMPLE = "'sources={gsm8k:3,countdown:1}'"
# Metrics have these in the place of a source's name.
RESERVED = ("parts", "teacher")
# An entry of eval.envs is named after its file, unless that says nothing of the tasks.
SPLITS = ("train", "test", "eval", "dev", "val", "valid", "validation")


def compose_mix(overrides: Sequence[str], own_folders: Sequence[Path]) -> Tree:
    """Like `compose`, with each source as the same command would give it alone."""
    own = [word for word in overrides if key_of(word).partition(".")[0] == "sources"]
    others = [word for word in overrides if word not in own]
    tree = compose(others, own_folders)
    inner = [word for word in own if re.match(r"sources\.[^.]+\.(env|reward|agent)\.", key_of(word))]
    entries = _entries(tree.get("sources"))
    for word in (word for word in own if word not in inner):
        if word[0] == "~":
            entries = apply({"sources": entries}, [word]).get("sources", {})
        else:  # only `sources=…` itself replaces
            entries = merge({} if key_of(word) == "sources" else entries, _entries(apply({}, [word])["sources"]))
    for word in inner:
        entries.setdefault(key_of(word).split(".")[1], {})
    if not entries:
        return tree | {"sources": {}}
    if clash := [word for word in others if key_of(word).partition(".")[0] == "env" and word != "env=mix"]:
        raise UserError(f"{clash[0]} has no effect beside sources. Write it as sources.NAME.{clash[0]}.")
    tree = compose(["env=mix", *(word for word in others if word != "env=mix")], own_folders)
    tree["sources"] = {}
    for name, entry in entries.items():
        with at(f"sources.{name}"):
            tree["sources"][name] = _source_entry(name, entry, others, own_folders)
    return apply(tree, inner)


def _entries(given: Any) -> dict[str, Tree]:
    """An entry may be just a weight or an environment's name, and the whole just a list of names."""
    if isinstance(given, str | list):
        names = [given] if isinstance(given, str) else given
        if not all(isinstance(name, str) and not re.search(r":[\d.]+$", name) for name in names):
            raise UserError(f"To give sources weights or options, write a map, as in {EXAMPLE}.")
        given = {re.sub(r"[^\w.-]", "_", name.rpartition(":")[2]): name for name in names}
    if not isinstance(given or {}, dict):
        raise UserError(f"sources={given} names no environment. Write it as in {EXAMPLE}.")
    return {
        str(name): entry if isinstance(entry, dict) else {"env" if isinstance(entry, str) else "weight": entry}
        for name, entry in (given or {}).items()
    } | {str(name): {} for name, entry in (given or {}).items() if entry is None}


def _source_entry(name: str, entry: Tree, overrides: Sequence[str], own_folders: Sequence[Path]) -> Tree:
    entry = dict(entry)
    share = {key: entry.pop(key) for key in Share.model_fields if key in entry}
    given = {group: entry.pop(group, None) for group in PARTS}
    options = {group: dict(part) if isinstance(part, dict) else {} for group, part in given.items()}
    picks = {
        group: part if isinstance(part, str) else options[group].pop("type", None) for group, part in given.items()
    }
    picks["env"] = picks["env"] or name
    alone = as_if_alone({group: pick for group, pick in picks.items() if pick}, overrides, own_folders)
    nodes = _with_options({group: merge(alone[group], options[group]) for group in PARTS}, entry)
    return {"isolate": alone.get("isolate", False), "max_tokens": limit_of(alone)} | share | nodes


def as_if_alone(picks: dict[str, str], overrides: Sequence[str], own_folders: Sequence[Path]) -> Tree:
    """The config that the same command would give with these choices of groups."""
    shared = [word for word in overrides if key_of(word).partition(".")[0] not in picks]
    return compose([*(f"{group}='{pick}'" for group, pick in picks.items()), *shared], own_folders)


def limit_of(tree: Tree) -> int | str:
    return tree["sampler"].get("max_tokens", AUTO)


def _with_options(nodes: Tree, options: Tree) -> Tree:
    """`reward.timeout: 9` is the reward's. Any other key, such as `columns.prompt`, is the environment's."""
    for key, value in options.items():
        path = key.split(".") if key.partition(".")[0] in nodes else ["env", *key.split(".")]
        nodes = merge(nodes, reduce(lambda inner, part: {part: inner}, reversed(path), value))
    return nodes


def eval_entries(given: Any) -> list[Tree]:
    listed = given if isinstance(given, list) else [given]
    return [dict(entry) if isinstance(entry, dict) else {"env": entry} for entry in listed]


def spell_out(tree: Tree, own_folders: Sequence[Path]) -> None:
    """Gives each entry every option. One that already has them, as in a saved config, stays as it is."""
    for name, entry in tree["sources"].items():
        with at(f"sources.{name}"):
            tree["sources"][name] = with_defaults(Share, entry) | _whole({group: entry.get(group) for group in PARTS})
    if isinstance(node := tree.get("eval"), dict) and "envs" in node:
        with at("eval.envs"):
            node["envs"] = [_eval_entry(entry, tree, own_folders) for entry in eval_entries(node["envs"])]


def _whole(nodes: Tree) -> Tree:
    nodes = {group: own_code(node, group) for group, node in nodes.items()}
    return {group: with_defaults(class_of(group, node, PARTS[group], group), node) for group, node in nodes.items()}


def _eval_entry(entry: Tree, tree: Tree, own_folders: Sequence[Path]) -> Tree:
    def node(group: str, choice: Any) -> Tree:
        return choice if isinstance(choice, dict) else as_if_alone({group: choice}, [], own_folders)[group]

    given = {key: entry.pop(key, None) for key in ("name", *PARTS)}
    if not isinstance(given["env"], str | dict):
        raise UserError(f"{entry} names no environment. Write it as in {{env:math,path:aime.jsonl}}.")
    eval_options = {key: entry.pop(key) for key in EvalOptions.model_fields if key in entry}
    env = _with_options({"env": node("env", given["env"])}, entry)["env"]
    name = given["name"]
    stem = Path(str(entry.get("path") or "")).stem
    if not name and env.get("type") != "benchmark" and stem.lower() not in SPLITS:
        name = stem
    name = str(name or (given["env"] if isinstance(given["env"], str) else env.get("type")))
    path = entry.get("path") if eval_options.get("split", "all") == "all" else None
    if isinstance(path, str) and os.path.isfile(os.path.expanduser(path)):
        env |= {"path": None, "eval_path": path}  # all of it, as none is trained on
    reward = given["reward"] or (tree["reward"] if env.get("type") == tree["env"].get("type") else "verifier")
    nodes = {"env": env, "reward": node("reward", reward)}
    if given["agent"]:
        nodes["agent"] = node("agent", given["agent"])
    return {"name": re.sub(r"[^\w.-]", "_", name.rpartition(":")[2]), **eval_options, **_whole(nodes)}


def name_of(env: Tree) -> str:
    return str(env.get("alias") or env["type"]).rpartition(":")[2]


def trained_specs(tree: Tree, typed: dict[str, Any]) -> list[SourceSpec]:
    """Those of `sources`, or else the one that `env`, `reward` and `agent` make. `typed` has each group's object."""
    run = typed["run"]
    eval_options = run.eval
    if run.command == "datagen":
        eval_options = EvalOptions(tasks=run.datagen.tasks, samples=run.datagen.samples, split="train")
    common: dict[str, Any] = {"eval_options": eval_options, "run_sampler": typed["sampler"]}
    if not run.sources:
        own: dict[str, Any] = {group: typed[group] for group in PARTS} | {
            "nodes": {group: tree[group] for group in PARTS}
        }
        return [SourceSpec(name=name_of(tree["env"]), place="", share=Share(isolate=run.isolate), **own, **common)]
    shares = []
    specs = []
    for name, entry in run.sources.items():
        if name in (*RESERVED, "mix") or not re.fullmatch(r"[\w.-]+", name):
            raise UserError(f"A source cannot be named {name!r}. Choose another name, of letters, digits, - and _.")
        place = f"sources.{name}"
        _refuse_misplaced(entry["env"], place)
        parts = _parts(entry, f"{place}.")
        shares.append(validate(Share, {key: value for key, value in entry.items() if key not in PARTS}, place))
        specs.append(SourceSpec(name=name, place=place, share=shares[-1], **parts, **common))
    if (reserved := sum(share.min_share for share in shares)) > 1 + 1e-9:
        raise UserError(f"The sources' min_share add up to {reserved:g}. Lower them to 1 in all.")
    if not any(share.weight or share.min_share for share in shares):
        raise UserError("Every source has a weight of 0. Raise one.")
    return specs


def _refuse_misplaced(env: Tree, place: str) -> None:
    """An unknown key of an entry ends up among the environment's options."""
    for key in env.keys() - class_of("env", env, Environment, "env").model_fields.keys():
        if near := get_close_matches(key, [*Share.model_fields, "reward", "agent"], cutoff=0.8):
            if key == near[0]:
                raise UserError(f"{place}.env.{key}: there is no such option. Did you mean {place}.{key}?")
            raise UserError(f"{place}.{key}: there is no such option. Did you mean {near[0]}?")


def evaluated_specs(run: RunOptions, agent: Tree, sampler: SamplerSettings, taken: Sequence[str]) -> list[SourceSpec]:
    """Those of `eval.envs`. `agent` is the run's, for an entry that has none."""
    specs = []
    names = [entry["name"] for entry in run.eval.envs]
    for name, entry in zip(names, run.eval.envs, strict=True):
        if name in (*taken, *RESERVED) or names.count(name) > 1:
            raise UserError(f"eval.envs: the name {name} is taken. Give that entry another, as in {{name:other,…}}.")
        with at(f"eval.envs ({name})"):
            parts = _parts({"agent": agent} | entry, "")
            own = {key: entry.get(key, getattr(run.eval, key)) for key in EvalOptions.model_fields}
            eval_options = validate(EvalOptions, own, "")
        place = f"eval.envs ({name}, whose env.* options go in its entry)"
        specs.append(
            SourceSpec(name=name, place=place, eval_options=eval_options, share=None, run_sampler=sampler, **parts)
        )
    return specs


def _parts(entry: Tree, prefix: str) -> dict[str, Any]:
    nodes = {group: entry[group] for group in PARTS}
    kinds = {group: class_of(group, node, PARTS[group], group) for group, node in nodes.items()}
    return {group: validate(kinds[group], node, prefix + group) for group, node in nodes.items()} | {"nodes": nodes}
