"""Whether a command is a sweep, and how its jobs are chosen and launched, by Hydra's keys."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from rlexp.config.build import validate
from rlexp.config.grammar import escaped, explained, is_sweep, key_of, sweep, swept
from rlexp.config.tree import Tree, flatten
from rlexp.core.errors import UserError
from rlexp.plan.compose import compose_files, refuse_secrets
from rlexp.plan.hydra_keys import resolved
from rlexp.plan.loader import Configs
from rlexp.plan.sweep_options import LAUNCHER, MAX_JOBS, SWEEPER, Joblib


@dataclass(frozen=True)
class Launcher:
    # Jobs at once on this machine. -1 is one on each GPU or core.
    parallel: int = 1
    submitit: dict[str, Any] | None = None


def is_for_the_sweep(override: str) -> bool:
    return key_of(override).replace("/", ".").split(".")[:2] in (["hydra", "launcher"], ["hydra", "sweeper"])


@dataclass(frozen=True, kw_only=True)
class Request:
    # With those of hydra.sweeper.params, in a sweep.
    overrides: list[str]
    own_folders: Sequence[Path]
    is_multirun: bool
    # None if nothing is said of it.
    launcher: Launcher | None
    sweeper: str
    sweeper_options: Tree

    @classmethod
    def of(cls, words: Sequence[str], own_folders: Sequence[Path], multirun: bool) -> "Request":
        tree = compose_files([word for word in words if not is_sweep(word)], own_folders)[0]
        node = tree["hydra"]
        multirun = multirun or node["mode"] == "MULTIRUN"
        if not all(isinstance(node[name], dict) for name in ("launcher", "sweeper")):
            raise UserError("Pick a launcher or a sweeper with a slash, as in hydra/sweeper=optuna.")
        if swept_keys := [word for word in words if key_of(word).startswith(("hydra.", "hydra/")) and is_sweep(word)]:
            raise UserError(f"{swept_keys[0]} lists several values, and Hydra's own keys cannot be swept. Give one.")
        params = node["sweeper"].get("params") or {}
        _check_experiments(words if multirun else (), own_folders, params)
        with explained():
            config = OmegaConf.create(escaped(tree))
            config.hydra.sweeper.params = None
            launcher, sweeper = (resolved(config, f"hydra.{name}") for name in ("launcher", "sweeper"))
        refuse_secrets({"launcher": launcher, "sweeper": sweeper}, "hydra")  # sweep.json holds them
        kind = node["runtime"]["choices"][LAUNCHER]
        is_said = kind != "basic" or launcher or LAUNCHER in map(key_of, words)
        listed = [word for word in _as_overrides(params) if key_of(word) not in map(key_of, words)]
        return cls(
            overrides=[*listed, *words] if multirun else list(words),
            own_folders=own_folders,
            is_multirun=multirun,
            launcher=_launcher(kind, launcher) if is_said else None,
            sweeper=node["runtime"]["choices"][SWEEPER],
            sweeper_options=sweeper | {"params": params or None},
        )

    def grid(self) -> list[list[str]]:
        return sweep(self.overrides, MAX_JOBS, Configs.of(self.overrides, self.own_folders).options)


def _as_overrides(params: Any) -> list[str]:
    if not isinstance(params, dict):
        raise UserError("hydra.sweeper.params must be a map, with lines such as `trainer.lr: 1e-5,3e-5`.")
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in flatten(params)]


def _check_experiments(words: Sequence[str], own_folders: Sequence[Path], params: Tree) -> None:
    """Hydra would pass over the params of an experiment that is itself swept."""
    for word in (word for word in words if key_of(word) == "experiment" and is_sweep(word)):
        for pick in swept(word, MAX_JOBS, Configs.of(words, own_folders).options):
            plain = [other for other in words if not is_sweep(other)]
            if (compose_files([*plain, pick], own_folders)[0]["hydra"]["sweeper"].get("params") or {}) != params:
                raise UserError(f"{pick} has hydra.sweeper.params, so it is a sweep of its own. Run it by itself.")


def _launcher(kind: str, options: Tree) -> Launcher:
    if kind == "submitit_slurm":
        return Launcher(submitit=options)
    count = validate(Joblib, {"n_jobs": 1} | options, "hydra.launcher").n_jobs
    if count < 1 and count != -1:
        raise UserError(f"hydra.launcher.n_jobs={count} must be 1 or more, or -1 for a job on each GPU or core.")
    return Launcher(count)
