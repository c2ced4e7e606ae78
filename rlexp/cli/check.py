import asyncio
from argparse import Namespace

from rlexp.cli.hydra_flags import print_config
from rlexp.config.grammar import key_of
from rlexp.core.errors import Fault, UserError
from rlexp.jobs.check.audit import audit
from rlexp.launch.sweep.request import Request
from rlexp.plan.overrides import load_settings


def run(arguments: Namespace) -> None:
    if idle := {"resume", "output_dir", "dry_run"} & set(map(key_of, arguments.words)):
        raise UserError(f"`rlexp check` keeps no run, so {min(idle)} has no effect. Leave it out.")
    jobs = Request.of(arguments.words, arguments.config_dir, True).grid() if arguments.multirun else [arguments.words]
    unsound = []
    for overrides in jobs:
        settings = load_settings(overrides, arguments.config_dir, "check")
        if arguments.cfg:
            return print_config(settings, arguments)
        report = asyncio.run(audit(settings, " ".join(overrides) if len(jobs) > 1 else ""))
        if report.findings:
            unsound.append(report.name)
    if unsound:
        raise Fault(f"The check failed for {'; '.join(unsound)}.")
