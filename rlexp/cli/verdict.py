from argparse import Namespace

from rlexp.core import files
from rlexp.core.errors import UserError
from rlexp.jobs.view import find_run
from rlexp.runs.folder import read_config
from rlexp.runs.verdict import verdict_of, wording
from rlexp.runs.verdict.history import has_control


def run(arguments: Namespace) -> None:
    if len(arguments.words) > 1:
        raise UserError("Name one run, as in `rlexp verdict outputs/RUN`. `rlexp compare` takes several.")
    folder = find_run(next(iter(arguments.words), None))
    summary = files.read_json(folder / "summary.json")
    if not (verdict := verdict_of(folder, summary)):
        raise UserError(f"{folder} trained nothing, so it has no verdict. Name a training run.")
    config = read_config(folder)
    if summary["status"] in ("running", "interrupted", "failed"):
        print(f"The run has not reached its end: its status is {summary['status']}, at step {summary['steps']}.")
    elif config.get("control") and not has_control(folder):
        print("Its control has not ended, so it is not counted here.")
    if config["trainer"].get("shuffle_rewards"):
        print("This run trains on shuffled rewards.")
    print(wording.as_text(verdict))
