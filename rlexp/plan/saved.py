"""Settings that start from those of an earlier run: to run them again, or to fork it."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlexp.config import registry
from rlexp.config.grammar import apply, key_of
from rlexp.config.tree import Tree, matches, merge
from rlexp.core.errors import UserError
from rlexp.plan.compose import compose_files
from rlexp.plan.entries import compose_mix
from rlexp.plan.resume import SHAPES_SAMPLING, changes_between
from rlexp.plan.settings import Settings, build, spelt_out
from rlexp.runs import checkpoints
from rlexp.runs.folder import read_config
from rlexp.runs.summary import Summary

# What a checkpoint's tensors stand for.
SHAPES_WEIGHTS = ("lora_rank", "lora_alpha", "lora_targets", "qlora", "warm_start")
FIXED_IN_A_FORK = (
    "model.name", "model.revision", "backend.type", "trainer.trl.optim", "trainer.trl.model_init_kwargs.*",
    *(f"trainer.{key}" for key in SHAPES_WEIGHTS),
)  # fmt: skip
# Picking from a group replaces its options, but for these.
KEPT = {"sampler": SHAPES_SAMPLING, "trainer": SHAPES_WEIGHTS}
# These stay too, between presets of one kind of trainer.
SIZES = ("steps", "lr", "tasks_per_step", "group_size", "gradient_checkpointing", "pack_tokens")


def overridden(saved: Tree, overrides: Sequence[str], own_folders: Sequence[Path]) -> Tree:
    tree = copy.deepcopy(saved)
    picked, values = compose_files(overrides, own_folders)
    keys = set(map(key_of, overrides))
    tree["hydra"] = merge(picked.pop("hydra"), _unless_given(saved.get("hydra", {}), keys))
    usual = compose_files([], own_folders)[0] if len(values) < len(overrides) else picked
    for key, node in picked.items():
        if key in registry.GROUPS and (key in keys or _kind(node) != _kind(usual[key])):
            kept = KEPT.get(key, ()) + (SIZES if key == "trainer" and node["type"] == tree[key]["type"] else ())
            tree[key] = {name: tree[key][name] for name in kept if name in tree[key]} | node
        elif node != usual.get(key):
            tree[key] = merge(tree.get(key), _changed(usual.get(key), node))
    if "sources" in keys:
        mix = [word for word in values if key_of(word).partition(".")[0] == "sources"]
        values = [word for word in values if word not in mix]
        tree |= {key: node for key, node in compose_mix(mix, own_folders).items() if key in ("env", "sources")}
    elif tree["env"]["type"] != "mix":
        tree["sources"] = {}
    return apply(tree, values)


def _unless_given(saved: Tree, keys: set[str]) -> Tree:
    return {name: node for name, node in saved.items() if not any(key[6:].startswith(name) for key in keys)}


def _kind(node: Tree) -> tuple[object, ...]:
    return node.get("type"), node.get("alias"), node.get("name")


def _changed(usual: object, node: object) -> object:
    if not (isinstance(usual, dict) and isinstance(node, dict)):
        return node
    return {key: _changed(usual.get(key), value) for key, value in node.items() if value != usual.get(key)}


def again(saved: Tree, overrides: Sequence[str], own_folders: Sequence[Path]) -> Tree:
    """For a new run, in a folder of its own."""
    return overridden(saved | {"output_dir": None, "resume": None, "name": None}, overrides, own_folders)


@dataclass(frozen=True)
class Fork:
    run: Path
    step: int

    @classmethod
    def of(cls, text: str) -> "Fork":
        """From RUN, RUN:STEP, RUN:best or a checkpoint's folder."""
        text = os.path.expanduser(text)
        name, which = (text, "latest") if os.path.isdir(text) or ":" not in text else text.rsplit(":", 1)
        run = Path(name).resolve()
        if (run / "progress.json").is_file():
            return cls(run.parents[1], checkpoints.step_of(run))
        if (command := read_config(run).get("command", "train")) != "train":
            raise UserError(f"fork={text} is a run of `rlexp {command}`, which has no weights. Name a training run.")
        summary = Summary.read(run)
        if summary.awaits_warm_start:
            raise UserError(f"fork={text} has not finished its warm start. Run `rlexp resume={name}` first.")
        is_start = which == "0" and not summary.start  # the starting model needs no checkpoint
        return cls(run, 0 if is_start else checkpoints.step_of(checkpoints.find(run, which)))

    def __str__(self) -> str:
        return f"{self.run}:{self.step}"

    def settings(self, overrides: Sequence[str], own_folders: Sequence[Path]) -> Settings:
        saved = read_config(self.run)
        saved["trainer"]["lr"] *= checkpoints.rate_factor(len(Summary.read(self.run).rewinds))
        if {"stop.target", "stop.plateau"} & set(map(key_of, overrides)) and not saved["eval"]["every"]:
            saved["eval"]["every"] = "auto"
        if self.step >= saved["trainer"]["steps"]:  # it has ended, so as many again
            saved["trainer"]["steps"] = 2 * self.step
        tree = again(saved, overrides, own_folders)
        tree["fork"] = str(self)
        if {"trainer.epochs"} == {"trainer.epochs", "trainer.steps"} & set(map(key_of, overrides)):
            tree["trainer"]["steps"] = "auto"
        settings = build(tree, own_folders)
        changes = self.changes(settings.tree)
        if fixed := [f"{key} (it was {was!r})" for key, (was, _) in changes.items() if matches(key, FIXED_IN_A_FORK)]:
            raise UserError(
                f"A fork takes up its parent's weights and optimizer, so it cannot change {', '.join(fixed)}. "
                f"To start from the weights alone, set model.name={self.run} in place of fork."
            )
        if "trainer.steps" not in settings.open:
            self.check_steps(settings.trainer.steps)
        return settings

    def check_steps(self, steps: int) -> None:
        if steps <= self.step:
            raise UserError(
                f"A fork goes on counting from step {self.step}, so trainer.steps={steps} leaves it none. "
                f"For {steps} more, set trainer.steps={self.step + steps}."
            )

    def changes(self, tree: Tree) -> dict[str, list[object]]:
        saved = read_config(self.run)
        # The parent's own code may be gone, and is not needed to know what it was set to.
        before = spelt_out(saved | {group: tree[group] for group in ("env", "reward", "agent")})[0] | {
            group: saved[group] for group in ("env", "reward", "agent")
        }
        return changes_between(before | {"fork": None}, tree | {"fork": None})
