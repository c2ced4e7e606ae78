"""sweep.json: a sweep's jobs, each with its whole config, so that a resume runs what was asked for at first."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rlexp.core import files
from rlexp.core.errors import UserError
from rlexp.runs.summary import new_id

FILE = "sweep.json"


@dataclass(kw_only=True)
class SweepJob:
    # The overrides in which jobs differ.
    varied: list[str]
    config: dict[str, Any]
    id: str = field(default_factory=new_id)
    # Its folder in the sweep's, if that is not its number.
    subdir: str = ""
    # What Optuna chose for it.
    params: dict[str, Any] = field(default_factory=dict)
    # Its value at each rung of successive halving that it has passed. None if it is never stopped early.
    passed: list[float] | None = None


@dataclass(kw_only=True)
class Sweep:
    command: str
    jobs: list[SweepJob]
    parallel: int
    id: str = field(default_factory=new_id)
    workdir: str = field(default_factory=os.getcwd)
    mlflow_store: str = ""
    # The options of Hydra's submitit launcher, if the jobs go to Slurm.
    submitit: dict[str, Any] | None = None
    # As it was asked for. None if rlexp has named the folder.
    output_dir: str | None = None
    # Of a sweep that adds jobs as it goes: its `sweeper` with the `options`, and the `overrides` and config `folders`.
    search: dict[str, Any] | None = None

    def folders(self, path: Path) -> list[Path]:
        return [path / (job.subdir or str(number)) for number, job in enumerate(self.jobs)]

    @classmethod
    def read(cls, folder: Path) -> "Sweep":
        content = files.read_json(folder / FILE)
        try:
            return cls(jobs=[SweepJob(**job) for job in content.pop("jobs")], **content)
        except (KeyError, TypeError) as error:
            raise UserError(f"{folder / FILE} is damaged. Restore it, or resume each job's folder.") from error

    def write(self, folder: Path) -> None:
        files.write_json(folder / FILE, asdict(self))
