"""Runs one job, of whichever command."""

import asyncio
import gc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.utils import configure_log
from omegaconf import OmegaConf

from rlexp.config.grammar import explained
from rlexp.jobs.evaluate.job import evaluate
from rlexp.jobs.score import score
from rlexp.jobs.train.endings import Observer
from rlexp.jobs.train.job import train
from rlexp.plan.settings import Settings
from rlexp.runs.summary import Summary


def run_job(settings: Settings, summary: Summary | None = None, observer: Observer | None = None) -> Path | None:
    """Returns the run's folder, if it has a summary. A sweep passes the one to start with."""
    return asyncio.run(job(settings, summary, observer))


async def job(settings: Settings, summary: Summary | None, observer: Observer | None) -> Path | None:
    _set_up_process(settings.run.hydra)
    with _rare_collections():
        if settings.run.command == "score":
            await score(settings)
            return None
        if settings.run.command == "train":
            return await train(settings, summary, observer)
        return await evaluate(settings, summary)


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Imports, and thousands of episodes in flight, set off garbage collections through all of torch and MLflow."""
    usual = gc.get_threshold()
    gc.set_threshold(20 * usual[0], *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _set_up_process(hydra: dict[str, Any]) -> None:
    os.environ.update({name: str(value) for name, value in hydra.get("job", {}).get("env_set", {}).items()})
    if "job_logging" in hydra or "verbose" in hydra:
        if "job_logging" not in hydra:
            logging.basicConfig(format="[%(asctime)s][%(name)s][%(levelname)s] - %(message)s")
        own = OmegaConf.create({"job_logging": {"root": None}, "verbose": False} | hydra)
        with explained():
            configure_log(own.job_logging, own.verbose)
