from argparse import Namespace

from rlexp.core.errors import UserError
from rlexp.launch.slurm.job import slurm_job
from rlexp.launch.sweep.driver import is_sweep
from rlexp.launch.sweep.request import is_for_the_sweep
from rlexp.plan.overrides import resumed_folder


def run(arguments: Namespace) -> None:
    overrides = arguments.words
    if arguments.multirun or any(map(is_for_the_sweep, overrides)) or is_sweep(resumed_folder(overrides)):
        raise UserError("`rlexp slurm` makes one job. For a sweep, run `rlexp -m … hydra/launcher=submitit_slurm`.")
    slurm_job(overrides, arguments.config_dir)
