"""`control=true`: the same run once more, on shuffled rewards, inside the run's folder."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from rlexp.config.tree import Tree
from rlexp.jobs.train.endings import Ending, Observer
from rlexp.jobs.train.recorder import tags_of
from rlexp.plan.resume import start_or_resume
from rlexp.plan.settings import Settings
from rlexp.runs.folder import CONTROL, RunFolder, read_config
from rlexp.runs.report import write_report
from rlexp.runs.summary import Summary
from rlexp.runs.trackers.background import Trackers
from rlexp.runs.trackers.base import Subject
from rlexp.runs.verdict import judge
from rlexp.runs.verdict.history import History


@dataclass(frozen=True)
class Control(Observer):
    """It forks where the run began, so both have the same warm start, settings and tasks. It ends where the run did."""

    folder: RunFolder
    summary: Summary

    def settings(self) -> Settings:
        run = self.folder.path.absolute()
        tree = read_config(run)
        if not (run / CONTROL / "checkpoints").exists():  # of a run that has gone on since
            shutil.rmtree(run / CONTROL, ignore_errors=True)
        own: Tree = {"fork": tree.get("fork") or f"{run}:0", "control": False, "name": None, "tracker": []}
        own["trainer"] = tree["trainer"] | {"shuffle_rewards": True}
        own["eval"] = tree["eval"] | {"every": 0}
        own["checkpoint"] = tree["checkpoint"] | {"keep": 1, "best": False}
        return start_or_resume(tree | own | {"stop": {"on_collapse": "continue"}}, run / CONTROL)

    async def after_step(self, step: int, metrics: dict[str, float]) -> Ending | None:
        return Ending("done", "Its run ended here.") if step >= self.summary.steps else None

    def finish(self, settings: Settings) -> None:
        """Enters it in its run's verdict."""
        run = self.folder.path
        for name in ("checkpoints", "model", "warm_start"):
            shutil.rmtree(run / CONTROL / name, ignore_errors=True)
        summary = self.summary
        summary.verdict = judge(History.read(run))
        summary.save(run)
        write_report(run)
        subject = Subject(
            id=summary.id,
            name=summary.name,
            folder=run,
            config=read_config(run),
            store=Path(summary.mlflow_store),
            sweep=summary.sweep,
            step=summary.steps,
            tags=tags_of(settings, summary),
        )
        Trackers(settings.run.tracker, subject).close(summary.status)
