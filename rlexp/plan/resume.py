"""The settings of a run that goes on, and what they may change."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rlexp.config.tree import LABELS, Tree, flatten, matches
from rlexp.core.errors import UserError
from rlexp.plan import autos
from rlexp.plan.options import SAMPLING
from rlexp.plan.settings import PER_COMMAND, Settings, build
from rlexp.runs.folder import JOURNAL, METRICS, RunFolder, clear, read_config, upgraded

# What a resumed run may change: none of it alters which tasks are drawn or what the gradient is.
MAY_CHANGE = (
    "trainer.steps", "trainer.no_signal_patience", "trainer.pack_tokens", "trainer.packing",
    "trainer.gradient_checkpointing", "eval.every", "checkpoint.*", "tracker", "runtime.*", "cluster.*", "sampler.*",
    "backend.gpus", "backend.cpu_ranks", "backend.parallel", "*.timeout", "*.workers", "*.concurrency",
    "gateway.*", "env.setup_timeout", "models.*.base_url", "models.*.api_key_env", "*.retries", "*.max_wait",
    "serve.*", "mix.*", "*isolate", "*env.python", "*env.install", "models.*.device", "retrieval.url",
    "backend.sequence_parallel",
    "backend.python", "backend.base_url", "backend.fused_head", "backend.compile", "*.close_timeout",
    "stop.*", "control", *LABELS,
)  # fmt: skip
# What a command that only samples may change too. Its saved replies are then scored again.
SCORING = ("reward.*", "models.*", "*.threshold", "datagen.best", "datagen.pairs", "datagen.margin")
SHAPES_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "stop", "keep_stop")


def continuing(saved: Tree, settings: Settings, path: Path) -> Settings:
    """The settings, with what they change of a saved config. Refuses a change that would make it another run."""
    before = build(saved)
    derived = {key: place.node.get(place.name) for key, place in autos.places(before.tree, before.schemas).items()}
    settings = settings.with_values({key: derived[key] for key in settings.open & derived.keys()})
    changes = changes_between(before.tree, settings.tree)
    may_change = MAY_CHANGE + (SCORING if settings.run.command in SAMPLING else ())
    refused = [
        f"{key} (it was {was!r})"
        for key, (was, _) in changes.items()
        if key.split(".")[:2] in [["sampler", name] for name in (*SHAPES_SAMPLING, "extra_body")]
        or not matches(key, may_change)
    ]
    elsewhere = settings.run.output_dir not in (None, saved["output_dir"])
    if elsewhere and Path(str(settings.run.output_dir)).resolve() != path.resolve():
        refused.append("output_dir")
    if refused:
        other = f"go on in a new run with fork={path}" if settings.run.command == "train" else "start a new run"
        longer = (
            f" To train for longer, raise trainer.steps (now {before.trainer.steps})."
            if "trainer.epochs" in changes
            else ""
        )
        raise UserError(
            f"A resumed run cannot change {', '.join(refused)}.{longer} Run `rlexp resume={path}`, or {other}."
        )
    return replace(settings, changes=changes)


def _without_suggestions(node: Any) -> Any:
    """They have done their work once a run has its numbers."""
    if isinstance(node, dict):
        return {key: _without_suggestions(value) for key, value in node.items() if key != "suggested"}
    return list(map(_without_suggestions, node)) if isinstance(node, list) else node


def changes_between(before: Tree, after: Tree) -> dict[str, list[Any]]:
    old, new = (dict(flatten(_without_suggestions(tree))) for tree in (before, after))
    return {k: [old.get(k), new.get(k)] for k in old | new if old.get(k) != new.get(k) and k not in PER_COMMAND}


def changes_scoring(settings: Settings) -> bool:
    return any(not matches(key, MAY_CHANGE) for key in settings.changes)


def start_or_resume(config: Tree, folder: Path) -> Settings:
    """For a run that a sweep or Slurm may start any number of times."""
    config = upgraded(config) | {"output_dir": str(folder), "resume": None}
    settings = build(config)
    if folder.exists():  # an earlier try may still be saving
        RunFolder(folder, new=False, wait=settings.backend.timeout).close()
    if (
        any(folder.glob("checkpoints/step-*"))
        or all((folder / name).exists() for name in (JOURNAL, "config.yaml"))
        or (folder / METRICS).exists()
    ):
        saved = read_config(folder) | {"output_dir": str(folder)}
        return continuing(saved, build(config | {"resume": str(folder)}), folder)
    clear(folder)  # an earlier try may have been killed before its first checkpoint
    return settings
