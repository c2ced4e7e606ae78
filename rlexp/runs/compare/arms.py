"""Runs that differ only in their seed form an arm."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlexp.config.grammar import apply, key_of
from rlexp.config.tree import LABELS, flatten, matches
from rlexp.core.errors import UserError, shorten
from rlexp.runs.compare.reading import FINISHED, LoggedRun

# They say where a run is kept and how it is watched, not what it does.
INCIDENTAL = (
    "seed", "output_dir", "resume", "dry_run", "tracker", "eval.every", "checkpoint.*", "gateway.*", "cluster.*",
    "*env.card", "*env.card.*", "*env.suggested.*", "*.api_key_env", "control", *LABELS,
)  # fmt: skip
MOST_KEYS_IN_A_LABEL = 3


@dataclass(kw_only=True, eq=False)
class Arm:
    number: int
    # Its values of the keys that differ. A key that it does not have is left out.
    settings: dict[str, Any]
    # `finished`, or its runs' status.
    state: str
    runs: list[LoggedRun]
    label: str = ""

    @property
    def letter(self) -> str:
        letters = ""
        rest = self.number + 1
        while rest:
            rest, last = divmod(rest - 1, 26)
            letters = chr(ord("A") + last) + letters
        return letters

    @property
    def name(self) -> str:
        return f"{self.letter} {self.label}" + ("" if self.state == "finished" else f" ({self.state})")


def differing_keys(runs: Sequence[LoggedRun]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.config)
    return [key for key in keys if not matches(key, INCIDENTAL) and _differs(key, runs)]


def form_arms(runs: Sequence[LoggedRun], keys: Sequence[str]) -> list[Arm]:
    """Unfinished runs stand apart, or one early crash would cut short its arm's curve and drag down its mean."""
    arms: list[Arm] = []
    for run in runs:
        settings = {key: run.config[key] for key in keys if key in run.config}
        state = "finished" if run.status in FINISHED else run.status
        if alike := next((arm for arm in arms if (arm.settings, arm.state) == (settings, state)), None):
            alike.runs.append(run)
        else:
            arms.append(Arm(number=len(arms), settings=settings, state=state, runs=[run]))
    telling = _telling(keys, arms)
    for arm in arms:
        words = [f"{key}={_brief(arm.settings[key])}" for key in telling if key in arm.settings]
        arm.label = " ".join(word for word in words if word != "command=train") or (
            "default" if keys else "the same settings"
        )
    return arms


def find_baseline(arms: Sequence[Arm], wanted: str | None) -> Arm:
    """By letter, by a run's folder, or by KEY=VALUE,… Without one, the first arm that has results."""
    usable = [arm for arm in arms if any(run.held_out or run.metrics for run in arm.runs)]
    if wanted is None:
        return min(usable or arms, key=lambda arm: arm.state != "finished")
    found = [arm for arm in arms if arm.letter == wanted] or [
        arm for arm in arms if any(_matches(run, wanted) for run in arm.runs)
    ]
    found = [arm for arm in found if arm.state == "finished"] or found
    if len(found) != 1:
        choices = "".join(f"\n  {arm.name}" for arm in found or arms)
        raise UserError(f"baseline={wanted} fits {len(found) or 'no'} arms. Give the letter of one:{choices}")
    if found[0] not in usable:
        raise UserError(f"baseline={wanted} has no results yet ({found[0].state}). Choose another.")
    return found[0]


def spelt(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False, default=str)


def _differs(key: str, runs: Sequence[LoggedRun]) -> bool:
    """An option that only one type of component has is no difference of its own: the type says it."""
    parts = key.split(".")
    owners = ["command", *(".".join([*parts[:end], "type"]) for end in range(1, len(parts)))]
    kinds = [tuple(run.config.get(owner) for owner in owners if owner != key) for run in runs]
    having = {kind for kind, run in zip(kinds, runs, strict=True) if key in run.config}
    values = [run.config.get(key, ...) for kind, run in zip(kinds, runs, strict=True) if kind in having]
    return any(value != values[0] for value in values)


def _telling(keys: Sequence[str], arms: Sequence[Arm]) -> Sequence[str]:
    """Few keys that tell the arms apart, the swept ones first."""
    if len(keys) <= MOST_KEYS_IN_A_LABEL:
        return keys
    swept = {key_of(word) for arm in arms for run in arm.runs for word in run.varied}

    def rank(key: str) -> tuple[bool, bool]:
        chooses = key.endswith((".type", ".alias"))
        is_swept = (key.rpartition(".")[0] if chooses else key) in swept
        return not is_swept, not (chooses or key in ("command", "model.name"))

    def kinds(chosen: list[str]) -> int:
        return len({repr([arm.settings.get(key, ...) for key in chosen]) for arm in arms})

    chosen: list[str] = []
    for key in sorted(keys, key=rank):
        if kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    return chosen


def _brief(value: Any) -> str:
    text = spelt(value)
    return "…" + text[-39:] if len(text) > 40 and text.startswith("/") else shorten(text, 40)  # paths differ at the end


def _matches(run: LoggedRun, wanted: str) -> bool:
    if Path(wanted).expanduser().is_dir():
        return Path(wanted).expanduser().resolve() in (run.path.resolve(), run.path.resolve().parent)
    return all("=" in word and (word in run.varied or _has(run, word)) for word in wanted.split(","))


def _has(run: LoggedRun, word: str) -> bool:
    return all(
        value in [run.config[own] for own in (key, f"{key}.alias", f"{key}.type") if own in run.config]
        for key, value in flatten(apply({}, [word]))
    )
