"""Everything that a training run writes down, and what it takes up again on a resume."""

import logging
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rlexp.core.errors import describe
from rlexp.core.models import Learner
from rlexp.core.records import Group
from rlexp.core.secrets import redact
from rlexp.core.warnings import Once
from rlexp.plan.describe import chosen
from rlexp.plan.paths import own_sources
from rlexp.plan.settings import Settings
from rlexp.rollout.metrics import episodes_of
from rlexp.runs import checkpoints, provenance
from rlexp.runs.checkpoints import Progress
from rlexp.runs.folder import METRICS, RunFolder, read_config
from rlexp.runs.report import write_report
from rlexp.runs.summary import RunStatus, Summary, store_for
from rlexp.runs.trackers.background import Trackers
from rlexp.runs.trackers.base import Subject
from rlexp.runs.verdict import judge
from rlexp.runs.verdict.history import History

log = logging.getLogger(__name__)


def subject_of(settings: Settings, summary: Summary, run: Path, step: int) -> Subject:
    usual = {"env": settings.name, "model": settings.model.name, "trainer": settings.tree["trainer"]["type"]}
    known = {"commit": summary.git_commit, "parent": summary.parent and summary.parent["id"]}
    return Subject(
        id=summary.id,
        name=summary.name,
        folder=run,
        config=read_config(run),
        store=Path(summary.mlflow_store),
        sweep=summary.sweep,
        step=step,
        tags=usual | {name: str(value) for name, value in known.items() if value} | settings.run.tags,
    )


class Recorder:
    def __init__(
        self, settings: Settings, folder: RunFolder, summary: Summary, progress: Progress, resumed: bool
    ) -> None:
        """The start of RL after a warm start is no resume, though it opens the folder again."""
        self.folder = folder
        self.summary = summary
        self.progress = progress
        self._run = settings.run
        self._roles = settings.trainer.roles
        self._once = Once()
        self._meters = settings.models.meters
        settings.models.take_up(summary.usage)
        if resumed:
            self._take_up(settings)
        elif not settings.run.resume:
            summary.git_commit = provenance.store(self.path / "provenance", own_sources(settings.tree))
        summary.name = settings.run.name or summary.name or self.path.resolve().name
        if not (summary.sweep and Path(summary.mlflow_store).parent.is_dir()):  # a sweep chooses for its jobs
            summary.mlflow_store = store_for(self.path, summary.mlflow_store)
        config = settings.tree | {"output_dir": str(folder.path), "resume": None}
        summary.chosen = chosen(settings, summary.derived)
        summary.constant = None
        summary.write(folder.path, progress)
        folder.write_config(config)
        self.history = History.read(folder.path)
        self.history.control = {}  # it ends where the run did
        folder.keep_warnings()
        subject = subject_of(settings, summary, folder.path, progress.step)
        subject = replace(subject, history=self._history() if resumed else None)
        self._trackers = Trackers([] if summary.awaits_warm_start else settings.run.tracker, subject)

    def _history(self) -> list[tuple[int, dict[str, float]]]:
        before_training = [entry for entry in self.progress.evaluations if entry["step"] == self.summary.start]
        lines = [*before_training, *self.folder.read(METRICS)]
        return [(line["step"], {k: v for k, v in line.items() if k not in ("step", "format")}) for line in lines]

    def _take_up(self, settings: Settings) -> None:
        summary = self.summary
        progress = self.progress
        if rolled_back := self.folder.roll_back(progress.logs, len(summary.resumes)):
            progress.fates["rolled_back"] = rolled_back
        own = self.path / f"provenance/resume-{len(summary.resumes) + 1}"
        commit = provenance.store(own, own_sources(settings.tree))
        last = self.path / "provenance" / (f"resume-{len(summary.resumes)}" if summary.resumes else "")
        if edited := provenance.edited(last, own):
            log.warning("%s changed since the run was saved. Rewards before and after may differ.", ", ".join(edited))
        resume = {"step": progress.step, "git_commit": commit, "changes": settings.changes, "edited": edited}
        summary.resumes.append(resume)
        summary.status = "running"
        summary.reason = ""

    @property
    def path(self) -> Path:
        return self.folder.path

    def episodes(self, groups: list[Group]) -> None:
        self.history.add(self.folder.add_episodes(groups, self.progress.step, self._roles))
        self.progress.fates = dict(Counter(self.progress.fates) + Counter(e.fate for e in episodes_of(groups)))

    def metrics(self, metrics: dict[str, float], *, own_line: bool = True) -> None:
        """metrics.jsonl has exactly one line for each step, so an evaluation between steps gets none."""
        if own_line:
            self.folder.append(METRICS, [{"step": self.progress.step} | metrics])
            self.history.steps.append({"step": self.progress.step} | metrics)
        self._trackers.log(self.progress.step, metrics)
        self._write_summary()

    @property
    def findings(self) -> list[dict[str, Any]]:
        return self.summary.verdict["findings"] if self.summary.verdict else []

    @property
    def has_collapsed(self) -> bool:
        return any(finding["kind"] == "collapse" for finding in self.findings)

    def best_step(self) -> int | None:
        """Of the saved steps and this one."""
        metric = self._run.best_metric
        return checkpoints.best(self.path, self.progress.curve(metric), self.progress.step) if metric else None

    async def checkpoint(self, sources: dict[str, object], learner: Learner) -> None:
        self.progress.sources = sources
        self.progress.logs = self.folder.log_lengths()
        await checkpoints.save(self.path, self.progress, learner.save)
        # Collapsed weights must not take the place of the last sound ones.
        keep = "all" if self.has_collapsed and self._run.stop.on_collapse == "stop" else self._run.checkpoint.keep
        start = self.summary.start if self._run.control or self._run.stop.on_collapse == "rewind" else None
        await checkpoints.prune(self.path, None if keep == "all" else keep, self.best_step(), learner.forget, start)

    def close(self, status: RunStatus, reason: str = "") -> None:
        is_open = self.summary.status == "running"  # it is called again if a write below fails
        self.summary.status = status
        self.summary.reason = redact(reason)
        try:
            self._write_summary()
            write_report(self.path)
        finally:
            if is_open:  # last, as they take the report
                self._trackers.close(status)

    def _write_summary(self) -> None:
        self.summary.usage = {name: asdict(usage) for name, usage in self._meters.items()}
        self.history.constant = self.summary.constant
        self.history.best_step = self.best_step()
        try:
            self.summary.verdict = judge(self.history)
        except Exception as error:  # a fault in a rule must not cost the training
            self.summary.verdict = None
            self._once.warn("verdict", f"There is no verdict, and no watch for a collapse. {describe(error)}")
        self.summary.write(self.path, self.progress)
