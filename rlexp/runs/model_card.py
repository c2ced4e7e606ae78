"""The README of an exported model. It is meant to be published, so it names files without their folders."""

import json
import os
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from rlexp.config.tree import Tree
from rlexp.runs.compare.reading import read_run
from rlexp.runs.folder import read_config
from rlexp.runs.stats import estimate
from rlexp.runs.summary import Summary

SETTINGS = {
    "trainer": (
        "type", "loss", "advantage", "normaliser", "lr", "schedule", "steps", "tasks_per_step", "group_size", "kl",
        "lora_rank", "qlora", "warm_start",
    ),
    "sampler": ("max_tokens", "temperature"),
    "model": ("chat_template_kwargs",),
}  # fmt: skip
PROMPTS = {"system_prompt": "system message", "prompt": "prompt template"}


def model_card(run: Path, step: int, is_adapter: bool) -> str:
    config = read_config(run)
    summary = Summary.read(run)
    base = config["model"]["name"]
    owners = list(config.get("sources", {}).values()) or [config]
    on_warm_model = is_adapter and config["trainer"]["warm_start"]
    front: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
    }
    if _is_on_hub(base) and not on_warm_model:
        front["base_model"] = base
    if hub_sets := [path for owner in owners if _is_on_hub(path := owner["env"].get("path"))]:
        front["datasets"] = hub_sets
    front["tags"] = ["rlexp", "sft" if config["trainer"]["type"] == "sft" else "reinforcement-learning"]
    what = "A LoRA adapter" if is_adapter else "A model"
    sentences = [
        f"{what} that rlexp {summary.versions.get('rlexp', '')} trained from `{_bare(base)}` for {step} steps."
    ]
    if on_warm_model:
        sentences.append("It fits the model that the run's warm start made of that one, and not that model itself.")
    if warm := summary.warm_start:
        before = "" if warm["before"] is None else f", before which the held-out reward was {warm['before']:.3f}"
        sentences.append(f"Its steps follow a supervised warm start of {warm['steps']} steps{before}.")
    if summary.parent:
        sentences.append(f"The first {summary.start} steps belong to the run that it was forked from.")
    rows = [(f"{group}.{key}", config[group].get(key)) for group, keys in SETTINGS.items() for key in keys]
    settings = [f"| `{key}` | `{_bare(value)}` |" for key, value in [*rows, ("seed", config["seed"])]]
    scores = list(_scores(run, summary, step))
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(front, sort_keys=False)}---\n",
            f"# {_bare(summary.name or run.name)}\n",
            " ".join(sentences),
            "\n## Data\n",
            *map(_data, owners),
            "\n## Held-out reward\n",
            *(["| Environment | Step | Tasks | Mean [95% interval] |", "|---|---|---|---|", *scores] if scores else []),
            "\nThese were measured in training, in the trained precision."
            if scores
            else "This step was not evaluated.",
            "\n## Settings\n\n| Setting | Value |\n|---|---|",
            *settings,
            "",
        ]
    )


def _is_on_hub(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", name)) and not os.path.exists(name)


def _bare(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return re.sub(r"[`|\n]", " ", Path(text).name if text.startswith("/") else text)


def _data(owner: Tree) -> str:
    env = owner["env"]
    reward = owner["reward"]
    rows = f", with the rows of `{_bare(env['path'])}`" if env.get("path") else ""
    paid = _bare(reward.get("function") or reward["type"])
    lines = [f"- The environment `{_bare(env.get('alias') or env['type'])}`{rows}. The reward is `{paid}`."]
    for key, name in PROMPTS.items():
        if isinstance(text := env.get(key), str) and text:
            lines.append(f"\n  Its {name} is:\n\n{textwrap.indent(text, ' ' * 6)}\n")  # a code block in a list
    return "\n".join(lines)


def _scores(run: Path, summary: Summary, step: int) -> Iterator[str]:
    for env, by_step in read_run(run, []).held_out.items():
        for own in sorted({summary.start, step}) if step in by_step else ():
            if own in by_step and (rewards := by_step[own].values.get("eval/reward")):
                when = "0, after the warm start" if summary.warm_start and not own else own
                yield f"| {env} | {when} | {len(rewards)} | {estimate(list(rewards.values()))} |"
