from argparse import Namespace

from rlexp.core.errors import UserError
from rlexp.launch.slurm.job import SlurmOptions, slurm_job
from rlexp.launch.sweep.driver import is_sweep
from rlexp.launch.sweep.request import Request, is_for_the_sweep
from rlexp.plan.overrides import own_options, resumed_folder


def run(arguments: Namespace) -> None:
    overrides = arguments.words
    request = Request.of(own_options(SlurmOptions, overrides)[1], arguments.config_dir, arguments.multirun)
    if request.is_multirun or any(map(is_for_the_sweep, overrides)) or is_sweep(resumed_folder(overrides)):
        raise UserError("`rlexp slurm` makes one job. For a sweep, run `rlexp -m … hydra/launcher=submitit_slurm`.")
    slurm_job(overrides, arguments.config_dir)
