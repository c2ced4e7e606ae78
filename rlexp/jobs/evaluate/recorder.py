"""The folder of a command that only samples: what is done, what is left, and what it came to."""

from collections import Counter, defaultdict
from dataclasses import asdict
from statistics import fmean
from typing import Any

from rlexp.core import files
from rlexp.core.chat_models import Usage
from rlexp.core.errors import UserError
from rlexp.core.records import FAILED, Group
from rlexp.core.secrets import redact
from rlexp.jobs.evaluate import datagen
from rlexp.plan.describe import chosen
from rlexp.plan.paths import own_sources
from rlexp.plan.resume import changes_scoring
from rlexp.plan.settings import Settings
from rlexp.rollout.evaluation import Evaluation
from rlexp.rollout.runner import group_id
from rlexp.rollout.task_stream import describe_task
from rlexp.runs import provenance
from rlexp.runs.folder import EPISODES, JOURNAL, PAIRS, SFT, RunFolder
from rlexp.runs.scores import Sample, results
from rlexp.runs.summary import RunStatus, Summary
from rlexp.runtime.store import Store, key_for


class EvalRecorder:
    """Each reply goes to the journal as it arrives, and each group to the episode log once it is scored."""

    def __init__(
        self, settings: Settings, folder: RunFolder, summary: Summary, evaluations: list[Evaluation], usage: Usage
    ) -> None:
        self.path = folder.path
        self.summary = summary
        self.evaluations = evaluations
        self._settings = settings
        self._folder = folder
        self.journal = Store(self.path / JOURNAL)
        self._meters = {"sampler": usage} | settings.models.meters
        self._done: dict[str, list[Sample]] = {}
        self._fates: Counter[str] = Counter()
        for evaluation in evaluations:
            self._check_tasks(evaluation)
        if settings.run.resume:
            self._take_up(usage)
        else:
            summary.git_commit = provenance.store(self.path / "provenance", own_sources(settings.tree))
        summary.command = settings.run.command
        unused = ("trainer", "checkpoint.", "backend.", "eval.every")
        summary.chosen = [word for word in chosen(settings, ()) if not word.startswith(unused)]
        summary.name = settings.run.name or summary.name or self.path.resolve().name
        self.save("running")
        folder.write_config(settings.tree | {"output_dir": str(self.path), "resume": None})

    def _check_tasks(self, evaluation: Evaluation) -> None:
        key = f"tasks of {evaluation.name}"
        found = {"tasks": key_for(*map(describe_task, evaluation.tasks))}
        if self.journal.get(key) not in (None, found):
            raise UserError(
                f"The tasks of {evaluation.name} have changed since this run began. Restore them, or start anew."
            )
        self.journal.put(key, found)

    def _take_up(self, usage: Usage) -> None:
        """Keeps the groups that are whole and have no error. The others run again, on the replies that they had."""
        self._settings.models.take_up(self.summary.usage)
        vars(usage).update(self.summary.usage.get("sampler", {}))
        for entry in self.journal.since(self.summary.journalled):
            if "reply_tokens" in entry:
                usage.add(entry["prompt_tokens"], entry["reply_tokens"], entry["cost"])
        self.summary.resumes.append({"changes": self._settings.changes})
        for log in EPISODES.values():
            if (self.path / log).exists():
                self._keep_finished(log)

    def _keep_finished(self, log: str) -> None:
        sizes = {evaluation.name: evaluation.samples for evaluation in self.evaluations}
        groups: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for line in () if changes_scoring(self._settings) else self._folder.read(log):
            groups[line["group_id"]].append(line)
        kept = [
            lines
            for lines in groups.values()
            if len(lines) == sizes[lines[0]["env"]] and all(line["status"] not in FAILED for line in lines)
        ]
        files.write_text(self.path / log, "".join(files.json_line(line) for lines in kept for line in lines))
        for lines in kept:
            self._count(lines)

    def left(self, evaluation: Evaluation) -> list[int]:
        return [draw for draw, key in enumerate(self._keys(evaluation)) if key not in self._done]

    def add(self, group: Group) -> None:
        if (run := self._settings.run).command == "datagen":
            self.journal.put(group.id, datagen.pick(group, run.datagen, self._settings.trainer.roles))
        self._count(self._folder.add_episodes([group], 0))

    def _count(self, lines: list[dict[str, Any]]) -> None:
        self._done[lines[0]["group_id"]] = [Sample.of(line, self._settings.run.eval.threshold) for line in lines]
        self._fates.update(line["fate"] for line in lines)

    def _keys(self, evaluation: Evaluation) -> list[str]:
        return [group_id(evaluation.name, evaluation.split, draw) for draw in range(len(evaluation.tasks))]

    def save(self, status: RunStatus, reason: str = "") -> None:
        summary = self.summary
        summary.status = status
        summary.reason = redact(reason)
        summary.episodes = dict(self._fates)
        summary.usage = {name: asdict(usage) for name, usage in self._meters.items()}
        summary.journalled = self.journal.position()
        summary.results = {
            evaluation.name: results(filter(None, map(self._done.get, self._keys(evaluation))), evaluation.samples)
            | {"trained_on": evaluation.trained_on}
            for evaluation in self.evaluations
        }
        means = [found["scores"]["reward"]["mean"] for found in summary.results.values() if found["scores"]]
        summary.eval["after"] = fmean(means) if status == "done" and len(means) == len(self.evaluations) else None
        summary.save(self.path)

    def write_data(self) -> dict[str, int]:
        """The rows in each of datagen's files."""
        for name in (SFT, PAIRS):  # of an earlier try, with other options
            (self.path / name).unlink(missing_ok=True)
        picks = [self.journal.get(key) for key in self._keys(self.evaluations[0]) if key in self._done]
        return {
            name: datagen.write_rows(self.path, name, (r for own in picks for r in own[name])) for name in (SFT, PAIRS)
        }

    def close(self) -> None:
        self.journal.close()
