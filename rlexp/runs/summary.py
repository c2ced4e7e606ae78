"""summary.json: where a run stands, rewritten after every step."""

import os
import platform
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal

from rlexp.core import files
from rlexp.core.errors import UserError
from rlexp.runs.checkpoints import Progress

PACKAGES = ("rlexp", "torch", "transformers", "trl", "peft", "math-verify", "hydra-core", "mlflow")
# A run's final training reward is the mean of so many steps.
LAST_STEPS = 10
RunStatus = Literal["running", "done", "interrupted", "no_signal", "collapsed", "pruned", "failed"]


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(PackageNotFoundError):  # the GPU check carries only what it uses
            versions[name] = version(name)
    return versions


def new_id() -> str:
    return uuid.uuid4().hex[:16]


def store_for(folder: Path, earlier: str = "") -> str:
    """MLflow's file. A resume keeps the earlier one, unless the run has moved to where that is not."""
    if "SLURM_JOB_ID" in os.environ:  # SQLite's locks do not hold between nodes
        return str(folder.resolve() / "mlflow.db")
    return earlier if earlier and Path(earlier).parent.is_dir() else str(Path("outputs/mlflow.db").resolve())


@dataclass(kw_only=True)
class Summary:
    command: str = "train"
    status: RunStatus = "running"
    reason: str = ""
    steps: int = 0
    eval: dict[str, Any] = field(default_factory=lambda: {"before": None, "after": None})
    verdict: dict[str, Any] | None = None
    # The best constant reply, as measured when the run last ended.
    constant: dict[str, Any] | None = None
    # Each held-out reward, by step.
    curves: dict[str, dict[Any, float]] = field(default_factory=dict)
    episodes: dict[str, int] = field(default_factory=dict)
    # Of the commands that only sample: each environment's scores and counts.
    results: dict[str, Any] = field(default_factory=dict)
    # Tokens and cost, for `sampler` and for each of `models`.
    usage: dict[str, Any] = field(default_factory=dict)
    # The position in the saved replies up to which `usage` counts.
    journalled: int = 0
    # For a gradient that was not finite.
    skipped_updates: int = 0
    # The rest outlives a roll-back, unlike anything in a checkpoint.
    # Of each setting that was `auto`: its value and the reason.
    derived: dict[str, dict[str, Any]] = field(default_factory=dict)
    pilot: dict[str, float] | None = None
    # Its steps, which are None until it has ended, and the held-out reward before and after it.
    warm_start: dict[str, Any] | None = None
    # The overrides that are neither derived nor defaults.
    chosen: list[str] = field(default_factory=list)
    # Of each time that it went back from a collapse: the steps `from` and `to`.
    rewinds: list[dict[str, int]] = field(default_factory=list)
    # Of a fork: its parent's `run` and `id`, the `step`, and the `changes` to its settings.
    parent: dict[str, Any] | None = None
    id: str = field(default_factory=new_id)
    name: str = ""
    sweep: str | None = None
    mlflow_store: str = ""
    weights_version: int = 0
    versions: dict[str, str] = field(default_factory=_versions)
    git_commit: str | None = None
    # Of each: the step, the commit, and the settings that it changed.
    resumes: list[dict[str, Any]] = field(default_factory=list)

    @property
    def start(self) -> int:
        """The step at which it began."""
        return self.parent["step"] if self.parent else 0

    @property
    def awaits_warm_start(self) -> bool:
        return self.warm_start is not None and self.warm_start["steps"] is None

    @classmethod
    def read(cls, run: Path) -> "Summary":
        try:
            return cls(**files.read_json(run / "summary.json"))
        except TypeError as error:
            raise UserError(f"{run} is not the folder of a training run. Name one that is.") from error

    def write(self, run: Path, progress: Progress) -> None:
        has_trained = progress.step > self.start

        def lift(key: str) -> dict[str, Any]:
            rewards = progress.curve(key)
            return {"before": rewards.get(self.start), "after": rewards.get(progress.step) if has_trained else None}

        others = {key.split("/")[1]: key for entry in progress.evaluations for key in entry if _is_other_env(key)}
        self.steps = progress.step
        self.episodes = dict(progress.fates)
        self.skipped_updates = progress.skipped_updates
        self.eval = lift("eval/reward") | (
            {"envs": {name: lift(key) for name, key in others.items()}} if others else {}
        )
        if progress.curve("eval/teacher/kl"):
            self.eval["teacher"] = {name: lift(f"eval/teacher/{name}") for name in ("kl", "kl_per_byte")}
        if self.warm_start:  # step 0 comes after it
            self.warm_start["after"], self.eval["before"] = self.eval["before"], self.warm_start["before"]
            for name, own in self.eval.get("envs", {}).items():
                own["before"] = self.warm_start["envs_before"].get(name)
        self.curves = {key: curve for key in ("eval/reward", *others.values()) if (curve := progress.curve(key))}
        self.save(run)

    def save(self, run: Path) -> None:
        files.write_json(run / "summary.json", asdict(self))


def _is_other_env(key: str) -> bool:
    return key.endswith("/reward") and key.count("/") == 2
