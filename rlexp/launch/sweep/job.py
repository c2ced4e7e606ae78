"""One job of a sweep, in its own process. It starts, or takes up where it was."""

import os
import threading
from pathlib import Path

from rlexp.jobs import run
from rlexp.jobs.stopping import PLEASE_STOP
from rlexp.launch.sweep.driver import job_subject
from rlexp.launch.sweep.halving import Halving
from rlexp.plan.resume import start_or_resume
from rlexp.runs.summary import Summary
from rlexp.runs.sweeps import Sweep


def run_job(path: Path, number: int) -> None:
    _stop_with_the_sweep()
    sweep = Sweep.read(path)
    subject = job_subject(path, sweep, number)
    settings = start_or_resume(subject.config, subject.folder)
    store = subject.folder / "mlflow.db" if sweep.submitit is not None else subject.store
    summary = Summary(id=subject.id, name=subject.name, sweep=sweep.id, mlflow_store=str(store))
    passed = sweep.jobs[number].passed
    run.run_job(settings, summary, None if passed is None else Halving(subject.folder, len(passed)))


def _stop_with_the_sweep() -> None:
    """Only the sweep holds the other end of stdin."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        os.kill(os.getpid(), PLEASE_STOP)

    threading.Thread(target=watch, daemon=True).start()
