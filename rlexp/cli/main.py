"""Picks the command, and turns errors into a message and an exit status."""

import argparse
import gc
import importlib
import io
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from rlexp.core import warnings
from rlexp.core.errors import Fault, UserError, disk_is_full, suggest
from rlexp.core.machine import switch_off_telemetry

# name → module
COMMANDS = dict.fromkeys(("train", "eval", "rollout", "datagen", "score"), "jobs") | {"list": "listing"}
COMMANDS |= {
    name: name for name in ("export", "view", "compare", "preflight", "slurm", "show", "check", "new", "serve")
}
COMMANDS |= {name: name for name in ("install", "docs", "verdict")}
TAKE_A_CONFIG = ("train", "eval", "rollout", "datagen", "score", "check", "preflight", "slurm", "serve")
INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")

HELP = """\
Reinforcement learning on language models, from composed YAML.

commands:
  train          train a model (the default)
  eval           score a model on an environment, or on eval.envs=[A,B]
  rollout        a few episodes and their report, with no trainer
  datagen        write verified SFT data and preference pairs
  score          grade the responses in input=FILE
  check          audit an environment and try to cheat its reward; with model=…, would it learn?
  new NAME       write an environment as a pip package: [kind=single_turn|multi_turn|tool]
  install [NAME] set up Lean, vLLM, a back end or a plugin that comes with rlexp
  docs [PAGE]    list the manual's pages, or print one
  serve KIND     run a service on its own: env, buffer or gateway
  export RUN     write a checkpoint as plain weights: [checkpoint=latest|best|STEP] [adapter=true] [output_dir=DIR]
  view [RUN]     follow a run in the browser
  verdict [RUN]  say whether a run has learnt, and what went wrong
  compare DIR... compare a sweep's jobs, or any runs
  preflight      report all that a job would die of: [fetch=true] also fills the caches
  slurm          print an sbatch script: [profile=debug|full] [submit=true]
  list [KIND]    what is installed: env, benchmarks [CATEGORY], reward, trainer, sampler, model, experiment…
  show NAME      one item's options; `rlexp show run` has the keys outside the groups
"""
EXAMPLES = """\
examples:
  rlexp                                         a small model learns sums, on a CPU
  rlexp env=lean reward=verifier trainer=grpo   the same, on Lean proofs
  rlexp env=gsm8k trainer.lr=2e-6 dry_run=true  check a config and print the plan
  rlexp env=dataset env.path=my.csv reward=my.py:score
                                                your own data and reward
  rlexp -m trainer=grpo,rloo seed=0,1           a sweep
  rlexp resume=outputs/RUN                      continue a run or a sweep
  rlexp fork=outputs/RUN trainer.lr=1e-6        a new run from its checkpoint
  rlexp score env=math input=answers.jsonl      grade existing responses

exit status: 0 done, 2 the config or input is wrong, 1 anything else
"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rlexp",
        usage="rlexp [COMMAND] [KEY=VALUE ...] [options]",
        description=HELP,
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("words", nargs="*", help=argparse.SUPPRESS)
    add("-m", "--multirun", action="store_true", help="run each combination of the listed values")
    add("-cd", "--config-dir", action="append", type=Path, default=[], metavar="DIR", help="your own configs")
    add("-cp", "--config-path", type=Path, metavar="DIR", help="the folder of your own primary config, or of a run")
    add("-cn", "--config-name", metavar="NAME", help="that config's name, if it is not `config`")
    add("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config and exit")
    add("-p", "--package", metavar="KEY", help="with --cfg, only this part")
    add("--resolve", action="store_true", help="with --cfg, also fill in the interpolations of Hydra's keys")
    add("-i", "--info", nargs="?", const="all", choices=INFO, help="print how Hydra composed the config")
    add("-sc", "--shell-completion", action="store_true", help='as in: eval "$(rlexp -sc install=bash)"')
    add("--hydra-help", action="store_true", help="print Hydra's own help")
    add("-r", "--run", action="store_true", help=argparse.SUPPRESS)
    add("--version", action="version", version=f"rlexp {version('rlexp')}")
    return parser


def exit_status(command: Callable[[], None]) -> int:
    switch_off_telemetry()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a batch job's locale may be ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.show()
    try:
        command()
    except (UserError, Fault) as error:
        print(f"rlexp: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("rlexp: interrupted", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    except Exception as error:
        if not disk_is_full(error):
            raise
        print("rlexp: The disk is full. Free some space.", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 1
    return 0


def _dispatch(argv: Sequence[str]) -> None:
    arguments, unknown = _parser().parse_known_intermixed_args(argv)
    if "--experimental-rerun" in unknown:
        raise UserError("A run has no pickle of its config. To run it again: rlexp --config-path RUN_DIR")
    if (arguments.package or arguments.resolve) and not arguments.cfg:
        raise UserError("--package and --resolve go with --cfg. Add --cfg job.")
    if unknown:
        raise UserError(f"There is no flag {unknown[0]}. Settings are KEY=VALUE, as in dry_run=true.")
    command = "train"
    if arguments.words and "=" not in arguments.words[0] and not arguments.words[0].startswith("~"):
        command = arguments.words.pop(0)
    if command not in COMMANDS:
        raise UserError(f"There is no command {command!r}. {suggest(command, COMMANDS)} Settings are KEY=VALUE.")
    arguments.command = command
    if arguments.config_path or arguments.config_name:
        if command not in TAKE_A_CONFIG:
            raise UserError(f"`rlexp {command}` takes no config. For your config groups, use --config-dir.")
        importlib.import_module("rlexp.cli.hydra_flags").name_primary(arguments)
    if arguments.info or arguments.hydra_help or arguments.shell_completion:
        return importlib.import_module("rlexp.cli.hydra_flags").show(arguments)
    importlib.import_module(f"rlexp.cli.{COMMANDS[command]}").run(arguments)


def run(argv: Sequence[str]) -> int:
    return exit_status(lambda: _dispatch(argv))


def leave(status: int) -> NoReturn:
    gc.freeze()  # or Python's last collections take seconds over torch's objects
    sys.exit(status)


def main() -> None:
    gc.set_threshold(50_000)  # at the usual 700, collections take a fifth of the time to import torch and TRL
    leave(run(sys.argv[1:]))
