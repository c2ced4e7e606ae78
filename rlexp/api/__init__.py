"""`rlexp.train`, `rlexp.evaluate` and `rlexp.load`. They run the same jobs as the command line."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rlexp.api.arguments import as_overrides
from rlexp.api.result import Result
from rlexp.api.thread import OnStep, run_on_a_thread
from rlexp.config.grammar import quoted
from rlexp.core import warnings
from rlexp.core.errors import UserError
from rlexp.core.machine import switch_off_telemetry
from rlexp.launch.command import run_command
from rlexp.launch.sweep.driver import run_sweep
from rlexp.launch.sweep.request import Request
from rlexp.plan.options import Command

Folder = str | os.PathLike[str]
Rewards = Callable[..., Any] | Sequence[Callable[..., Any]]


def train(
    *overrides: str,
    reward: Rewards | None = None,
    dataset: Any = None,
    eval_dataset: Any = None,
    on_step: OnStep | None = None,
    config_dir: Folder | None = None,
) -> Result:
    """Trains, as `rlexp OVERRIDES…` does.

    `reward` is a function, or a list of them to add up. `dataset` is a `datasets.Dataset`, a `DatasetDict`, a data
    frame or a list of rows. `on_step` gets each step's metrics, and ends the run by returning True.
    """
    return _run("train", as_overrides(overrides, reward, dataset, eval_dataset), config_dir, on_step)


def evaluate(
    *overrides: str | os.PathLike[str],
    reward: Rewards | None = None,
    dataset: Any = None,
    config_dir: Folder | None = None,
) -> Result:
    """Scores a model, as `rlexp eval OVERRIDES…` does. A result or a path stands for `model.name`."""
    words = [f"model.name={quoted(os.fspath(one))}" if isinstance(one, os.PathLike) else one for one in overrides]
    return _run("eval", as_overrides(words, reward, dataset, None, evaluates=True), config_dir, None)


def load(folder: Folder) -> Result:
    """A run or a sweep, finished or not."""
    return Result.of(Path(folder).expanduser())


def _run(command: Command, words: list[str], config_dir: Folder | None, on_step: OnStep | None) -> Result:
    def sweep(command: Command, request: Request) -> Path | None:
        if on_step:
            raise UserError("A sweep's jobs run in other processes, where on_step is not. Call train in a loop.")
        return run_sweep(command, request)

    switch_off_telemetry()
    warnings.show()
    folders = [Path(config_dir).expanduser()] if config_dir else []
    folder = run_command(command, words, folders, run=partial(run_on_a_thread, on_step=on_step), sweep=sweep)
    return Result.of(folder) if folder else Result(None)
