"""From the words of a command that runs a config to one job, or to a sweep of them."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from rlexp.core.errors import UserError
from rlexp.jobs.run import run_job
from rlexp.launch.sweep.driver import is_sweep, run_sweep
from rlexp.launch.sweep.request import Request, is_for_the_sweep
from rlexp.plan.options import Command
from rlexp.plan.overrides import load_settings, resumed_folder
from rlexp.plan.settings import Settings

log = logging.getLogger(__name__)


def run_command(
    command: Command,
    words: Sequence[str],
    own_folders: Sequence[Path],
    multirun: bool = False,
    run: Callable[[Settings], Path | None] = run_job,
    sweep: Callable[[Command, Request], Path | None] = run_sweep,
) -> Path | None:
    """Returns the folder of the run or the sweep, if there is one."""
    request = Request.of(words, own_folders, multirun)
    resumed = resumed_folder(words)
    if is_sweep(resumed) or (multirun if resumed else request.is_multirun):
        return sweep(command, request)
    if any(map(is_for_the_sweep, words)):
        raise UserError("A launcher and a sweeper are for the jobs of a sweep. Add -m.")
    if request.sweeper_options["params"] and not resumed:
        log.warning("hydra.sweeper.params is for a sweep, and this is one run. To sweep, add -m.")
    settings = load_settings(words, own_folders, command)
    return sweep(command, request) if settings.run.against and not resumed else run(settings)
