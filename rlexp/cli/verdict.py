from argparse import Namespace

from rlexp.core import files
from rlexp.core.errors import UserError
from rlexp.jobs.view import find_run
from rlexp.runs.verdict import verdict_of, wording


def run(arguments: Namespace) -> None:
    if len(arguments.words) > 1:
        raise UserError("Name one run, as in `rlexp verdict outputs/RUN`. `rlexp compare` takes several.")
    folder = find_run(next(iter(arguments.words), None))
    if not (verdict := verdict_of(folder, files.read_json(folder / "summary.json"))):
        raise UserError(f"{folder} trained nothing, so it has no verdict. Name a training run.")
    print(wording.as_text(verdict))
