"""The `cluster` config group: what a Slurm site needs to be told."""

import re
from typing import Any, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from rlexp.core.options import Options

# The script relies on these sbatch options.
OURS = {"nodes": "nodes", "ntasks": "nodes", "cpus-per-task": "cpus", "time": "time", "signal": "warning_seconds"}


class SlurmSite(Options):
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    time: str = "24:00:00"
    """The limit of one allocation, as Slurm writes it. A longer run saves and is requeued."""
    debug_time: str = "00:30:00"
    debug_partition: str | None = None
    """By default, `partition`."""
    debug_qos: str | None = None
    """By default, `qos`."""
    gpus_per_node: NonNegativeInt = 8
    """What a node has. A job asks only for what its layout needs. 0 is a site without GPUs."""
    gpu_type: str | None = None
    """As in --gres=gpu:TYPE:N."""
    gpu_gb: PositiveFloat | None = None
    """The memory of one GPU, for `rlexp preflight` on a login node."""
    nodes: PositiveInt | None = None
    """By default, as few as hold the layout."""
    cpus: PositiveInt | None = None
    """On each node. By default, 8 for each GPU."""
    memory_gb: PositiveInt | None = None
    """On each node. By default, an estimate for a job on GPUs, and otherwise the site's."""
    warning_seconds: PositiveInt = 300
    """How long before its time limit a job starts to save."""
    offline: bool = False
    """The nodes have no internet, so jobs read models and data from the caches that preflight fills."""
    setup: list[str] = []
    """Shell lines to run first, such as `module load cuda`."""
    sbatch: dict[str, str | bool] = {}
    """Further sbatch options, as in {mail-type: END, exclusive: true}."""

    @property
    def minutes(self) -> int:
        return -(-_seconds(self.time) // 60)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if min(_seconds(self.time), _seconds(self.debug_time)) < 2 * self.warning_seconds:
            raise ValueError("time and debug_time must be twice warning_seconds or more, or a job would only requeue")
        if taken := self.sbatch.keys() & OURS.keys():
            raise ValueError(f"sbatch.{min(taken)} is set by rlexp. Use cluster.{OURS[min(taken)]}")
        return self

    @field_validator("time", "debug_time", mode="before")
    @classmethod
    def _as_slurm_writes_it(cls, value: Any) -> Any:
        # YAML reads a bare 4:00:00 as the number 14400, which Slurm would take for minutes.
        if not isinstance(value, str) or not re.fullmatch(r"(\d+-)?\d+:\d\d:\d\d", value):
            raise ValueError("must be HH:MM:SS or DAYS-HH:MM:SS, and in quotes in a YAML file")
        return value

    @field_validator("setup", mode="before")
    @classmethod
    def _one_is_a_list(cls, lines: Any) -> Any:
        return [lines] if isinstance(lines, str) else lines


def _seconds(time: str) -> int:
    days, _, clock = time.rpartition("-")
    hours, minutes, seconds = map(int, clock.split(":"))
    return ((int(days or 0) * 24 + hours) * 60 + minutes) * 60 + seconds
