"""Makes what a run reads absolute, so that it resumes, and its workers start, in any folder."""

import os
from pathlib import Path

from rlexp.config import code, live
from rlexp.config.tree import Tree, texts
from rlexp.core.errors import UserError
from rlexp.plan.options import SAMPLING
from rlexp.runs import checkpoints
from rlexp.runs.snapshot import snapshot
from rlexp.runs.summary import Summary

DATA_KEYS = (
    "path",
    "data",
    "eval_path",
    "project",
    "prompt_file",
    "chat_template",
    "sync_dir",
    "python",
    "script",
    "corpus",
)
CODE_KEYS = ("type", "function", "advantage", "filter", "loss", "tools", "scorer")


def anchor(tree: Tree, served: bool) -> None:
    """`served` says that the model's name is only a name."""
    for key in ("output_dir", "resume", "input"):
        if isinstance(tree[key], str):
            tree[key] = os.path.expanduser(tree[key])
    for node, slot, key, value in texts(tree):
        if key in CODE_KEYS and code.is_code(value):
            node[slot] = code.anchored(value)
        elif key in DATA_KEYS or (node is tree["model"] and key == "name" and not served):
            named = key == "chat_template" and value in ("auto", "none")
            if not named and os.path.exists(path := os.path.expanduser(value)):
                node[slot] = os.path.abspath(path)
    if isinstance(tree["model"], dict) and isinstance(name := tree["model"].get("name"), str) and not served:
        tree["model"]["name"] = _model_of_run(name, checkpoint_will_do=tree["command"] in (*SAMPLING, "check", "serve"))
    for node in tree["models"].values() if isinstance(tree["models"], dict) else ():
        if isinstance(node, dict) and "base_url" not in node and os.path.isdir(folder := _home(node.get("name"))):
            node["name"] = _model_of_run(os.path.abspath(folder), checkpoint_will_do=False)


def _home(name: object) -> str:
    return os.path.expanduser(str(name))


def own_sources(tree: Tree) -> list[tuple[str, str]]:
    """The name and the text of each file that the config names, and of each function that a caller handed over."""
    sources = [
        (file.name, file.read_text(encoding="utf-8", errors="replace")) for file in dict.fromkeys(own_files(tree))
    ]
    specs = dict.fromkeys(value for _, _, key, value in texts(tree) if key in CODE_KEYS and live.is_live(value))
    return sources + [(f"{live.name_in(spec)}.py", text) for spec in specs if (text := live.source(spec))]


def own_files(tree: Tree) -> list[Path]:
    """The code and templates that the config names."""
    found = [
        value.rpartition(":")[0] if key in CODE_KEYS else value
        for _, _, key, value in texts(tree)
        if key in ("prompt_file", "chat_template", *CODE_KEYS)
    ]
    return [Path(file) for file in found if os.path.isabs(file) and os.path.isfile(file)]


def is_checkpoint(name: str) -> bool:
    """Or a run, which stands for its latest one."""
    marks = [os.path.isfile(Path(name, file)) for file in ("summary.json", "progress.json", "config.json")]
    return any(marks[:2]) and not marks[2]


def _model_of_run(name: str, checkpoint_will_do: bool) -> str:
    folder = Path(name)
    if not is_checkpoint(name):
        return name
    if (folder / "summary.json").is_file() and (command := Summary.read(folder).command) != "train":
        raise UserError(f"model.name={name} is a run of `rlexp {command}`, which has no weights. Name a training run.")
    if (folder / "model/config.json").is_file() and Summary.read(folder).status in ("done", "no_signal"):
        return str(folder / "model")
    if not checkpoint_will_do:
        raise UserError(
            f"model.name={name} has no final weights. Run `rlexp export {name}`, and name the folder that it writes."
        )
    # The very step, so that a resume has the same weights.
    return str((folder if (folder / "progress.json").is_file() else checkpoints.find(folder, "latest")).resolve())


def freeze_code(trees: list[Tree], folder: Path) -> Path:
    """Points the configs at a snapshot of the code that they name. Returns the directory to run them in."""
    named = {file for tree in trees for file in own_files(tree)}
    copies = snapshot(sorted(named), folder.absolute())
    for node, slot, key, value in (found for tree in trees for found in texts(tree)):
        file = value.rpartition(":")[0] if key in CODE_KEYS else value
        if Path(file) in named:
            root = (
                Path.cwd() if Path(file).is_relative_to(Path.cwd()) else next(filter(Path(file).is_relative_to, copies))
            )
            node[slot] = str(copies[root] / Path(file).relative_to(root)) + value.removeprefix(file)
    return copies.get(Path.cwd(), Path.cwd())
