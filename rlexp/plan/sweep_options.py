"""`hydra/launcher` and `hydra/sweeper`. They have Hydra's names and options, and rlexp runs the jobs itself."""

from typing import Any, Literal

from pydantic import Field, PositiveInt

from rlexp.core.errors import UserError, suggest
from rlexp.core.options import Options

MAX_JOBS = 1000
LAUNCHER = "hydra/launcher"
SWEEPER = "hydra/sweeper"


class Joblib(Options):
    n_jobs: int = -1
    """Jobs at once on this machine. -1 is one on each GPU or core."""


class Grid(Options):
    params: dict[str, Any] | None = None
    """What to sweep, as on the command line, which wins."""
    max_batch_size: PositiveInt | None = None
    """It changes nothing, as a job starts when there is room for it."""


class Optuna(Options):
    params: dict[str, Any] | None = None
    n_trials: int = Field(20, gt=0, le=MAX_JOBS)
    n_jobs: PositiveInt = 1
    """Trials that are asked for together, and run at once."""
    max_failure_rate: float = Field(0.5, ge=0, le=1)
    """No trial is added once more than this share of `n_trials` has failed."""
    prune: bool = True
    """Stop a trial that is not among the best third, after a sixth and after half of its steps."""
    sampler: dict[str, Any] = {}
    study_name: str | None = None
    direction: Literal["maximize"] = "maximize"
    storage: None = None
    """The study is always in the sweep's optuna.db."""


class Seeds(Options):
    params: dict[str, Any] | None = None
    n_trials: int = Field(20, gt=0, le=MAX_JOBS)
    """The most jobs, of all arms together."""


SWEEPERS: dict[str, type[Options]] = {"basic": Grid, "optuna": Optuna, "seeds": Seeds}
SAMPLERS: dict[str, dict[str, Any]] = {
    "tpe": {"_target_": "optuna.samplers.TPESampler", "seed": 0, "n_startup_trials": 4},
    "random": {"_target_": "optuna.samplers.RandomSampler", "seed": 0},
}
# By group and name.
CHOICES: dict[tuple[str, str], dict[str, Any]] = {
    (LAUNCHER, "basic"): {},
    (LAUNCHER, "joblib"): {"n_jobs": -1},
    (LAUNCHER, "submitit_slurm"): {},  # its defaults are those of the `cluster` group
    (SWEEPER, "basic"): {"params": None},
    (SWEEPER, "optuna"): {"defaults": ["_self_", {"sampler": "tpe"}]}
    | {name: field.default for name, field in Optuna.model_fields.items()},
    (SWEEPER, "seeds"): {name: field.default for name, field in Seeds.model_fields.items()},
    **{(f"{SWEEPER}/sampler", name): node for name, node in SAMPLERS.items()},
}


def check_choice(group: str, name: str) -> None:
    if (names := [own for its_group, own in CHOICES if its_group == group]) and name not in names:
        raise UserError(f"{group}={name} is not supported. {suggest(name, names)}")
