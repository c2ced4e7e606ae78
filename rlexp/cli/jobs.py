"""What the commands that run a config share."""

from argparse import Namespace

from rlexp.cli.hydra_flags import print_config
from rlexp.config.grammar import is_sweep
from rlexp.core.errors import UserError
from rlexp.launch.command import run_command
from rlexp.plan.overrides import load_settings


def run(arguments: Namespace) -> None:
    if arguments.cfg and arguments.multirun and any(map(is_sweep, arguments.words)):
        raise UserError("--cfg prints one job's config. To see each job of a sweep, use dry_run=true in its place.")
    if arguments.cfg:
        print_config(load_settings(arguments.words, arguments.config_dir, arguments.command), arguments)
    else:
        run_command(arguments.command, arguments.words, arguments.config_dir, arguments.multirun)
