"""How a sweep starts one job: `python -m rlexp.cli.sweep_job SWEEP_DIR NUMBER`. It is not a public command."""

import sys
from pathlib import Path

from rlexp.cli.main import exit_status, leave
from rlexp.launch.sweep.job import run_job

if __name__ == "__main__":
    leave(exit_status(lambda: run_job(Path(sys.argv[1]), int(sys.argv[2]))))
