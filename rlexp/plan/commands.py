"""How a command shapes the config that it is given."""

from collections.abc import Sequence
from pathlib import Path

from rlexp.config.grammar import PRIMARY, apply, key_of
from rlexp.config.tree import Tree, merge
from rlexp.core.errors import UserError, at
from rlexp.core.options import AUTO
from rlexp.plan.compose import compose, compose_files
from rlexp.plan.entries import PARTS, as_if_alone, compose_mix, eval_entries, limit_of
from rlexp.plan.options import SAMPLING, Command
from rlexp.plan.resume import SHAPES_SAMPLING
from rlexp.runs.folder import read_config
from rlexp.runs.summary import Summary
from rlexp.runs.trained_on import run_of

DEFAULTS: dict[str, Tree] = {"eval": {"tasks": "all"}, "rollout": {"tasks": 4, "samples": 2}}
# What a run's tasks are, and how they are played and scored.
TASK = ("env", "sources", "reward", "agent", "sandbox", "models", "retrieval")


def compose_for(command: Command, overrides: Sequence[str], own_folders: Sequence[Path]) -> Tree:
    if "command" in map(key_of, overrides):
        raise UserError("The command is no setting. Write it first, as in `rlexp eval env=gsm8k`.")
    tree = compose_mix(overrides, own_folders)
    if command in SAMPLING:
        tree = _as_in_its_run(command, tree, overrides, own_folders)
    if command in DEFAULTS and isinstance(tree.setdefault("eval", {}), dict):
        alone = bool(tree["eval"].get("envs")) and not {"env", "experiment"} & set(map(_top, overrides))
        overrides = [word for word in overrides if _top(word) != "sources"]
        if alone and not tree["sources"]:  # so that nothing is taken from the default environment's file
            tree = compose(["env=dataset", *overrides], own_folders) | {"model": tree["model"]}
        node = tree["eval"]
        trained = _trained_on(tree)
        if mixed := tree.pop("sources", None):
            alone = True
            listed = [_to_evaluate(name, entry, node, trained) for name, entry in mixed.items()]
            node["envs"] = listed + eval_entries(node.get("envs", []))
        with at("eval.envs"):
            entries = eval_entries(node.get("envs", []))
            node["envs"] = [_with_own_defaults(entry, node, trained, overrides, own_folders) for entry in entries]
        # A recipe's number of tasks is for the evaluations between its steps.
        typed = apply({}, [word for word in overrides if _top(word) == "eval" and word[0] != "~"]).get("eval", {})
        own = {key: value for key, value in DEFAULTS[command].items() if key not in typed}
        implied = {
            "only_envs": alone,
            "split": _split(tree["env"], trained),
            "include_trained": typed.get("split") == "all",
        }
        tree["eval"] = implied | node | own
    if command == "check" and isinstance(tree.setdefault("check", {}), dict):
        tree["check"].setdefault("model", bool({"model", "model.name", "sampler"} & set(map(key_of, overrides))))
    if command == "datagen" and (idle := {"eval.tasks", "eval.samples"} & set(map(key_of, overrides))):
        raise UserError(f"{min(idle)} has no effect on datagen. Set {min(idle).replace('eval', 'datagen')}.")
    return tree | {"command": command}


def _as_in_its_run(command: Command, tree: Tree, overrides: Sequence[str], own_folders: Sequence[Path]) -> Tree:
    """A model that a run has trained is prompted as it was there. Unless other tasks are named, it gets the run's."""
    if not (run := run_of(str(tree["model"].get("name")))) or (saved := read_config(run))["command"] != "train":
        return tree
    tree["model"] = merge({key: saved["model"][key] for key in ("chat_template_kwargs", "tool_format")}, tree["model"])
    keys = set(map(key_of, overrides))
    if keys & {"env", "env.type", "experiment", "eval.envs", PRIMARY} or "sources" in map(_top, overrides):
        return tree
    tree |= {key: saved[key] for key in TASK if key in saved and key not in keys}
    if "env.path" in keys and "eval_path" in tree["env"]:  # or the run's own test rows would be scored
        tree["env"]["eval_path"] = None
    stages = [stage for stage in saved["stages"] if stage["max_tokens"] and stage["after"] < Summary.read(run).steps]
    nodes: list[Tree] = [saved["sampler"], *stages, saved["eval"] if command == "eval" else {}]
    for node in nodes:
        tree["sampler"] |= {key: node[key] for key in SHAPES_SAMPLING if node.get(key) not in (None, AUTO)}
    tree["eval"] = merge({"threshold": saved["eval"].get("threshold")}, tree.get("eval", {}))
    return apply(
        tree, [word for word in compose_files(overrides, own_folders)[1] if word[0] != "~" or _top(word) in TASK]
    )


def _top(override: str) -> str:
    return key_of(override).partition(".")[0]


def _to_evaluate(name: str, source: Tree, shared: Tree, trained: list[Tree]) -> Tree:
    limit = shared.get("max_tokens") or source["max_tokens"]
    split = shared.get("split")
    entry = {group: source[group] for group in PARTS}
    return entry | {"name": name, "max_tokens": limit, "split": split or _split(source["env"], trained)}


def _with_own_defaults(
    entry: Tree, shared: Tree, trained: list[Tree], overrides: Sequence[str], own_folders: Sequence[Path]
) -> Tree:
    """With the token limit, reward, agent and split that the same command would give it as `env`."""
    if not isinstance(entry.get("env"), str):
        return entry
    alone = as_if_alone({"env": entry["env"]}, [word for word in overrides if _top(word) != "eval"], own_folders)
    limit = limit_of(alone)
    split = shared.get("split") or _split(alone["env"] | entry, trained)
    suggested = {"reward": alone["reward"], "agent": alone["agent"], "max_tokens": shared.get("max_tokens") or limit}
    return suggested | {"split": split} | entry


def _trained_on(tree: Tree) -> list[Tree]:
    """The environments of the run that the model comes from, if it comes from one."""
    if not (run := run_of(str(tree["model"].get("name")))):
        return []
    config = read_config(run)
    return [owner["env"] for owner in (config, *config.get("sources", {}).values())]


def _split(env: Tree, trained: list[Tree]) -> str:
    """A model is not scored on the rows that it was trained on, unless that is asked for."""
    return "held_out" if any(_origins(env) & _origins(other) for other in trained) else "all"


def _origins(env: Tree) -> set[object]:
    return {env.get("repo"), env.get("path") and Path(str(env["path"])).expanduser().resolve()} - {None, ""}
