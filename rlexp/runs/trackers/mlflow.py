import json
import logging
import os
import re
import sqlite3
import time
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock

from rlexp.config.tree import flatten
from rlexp.core.errors import shorten
from rlexp.core.seeds import digest
from rlexp.runs.folder import EPISODES, read_lines
from rlexp.runs.trackers.base import Point, Tracker

MAX_PARAMETER = 250  # the smallest limit of any MLflow server
LOCK_SECONDS = 120
# MLflow has only these ends, so the tag `rlexp.status` has ours.
STATUSES = {"interrupted": "KILLED", "pruned": "KILLED", "failed": "FAILED"}
# Of the table of samples: its rows for each of the first and the last evaluation, and the characters of a text.
SAMPLES = 50
SAMPLE_CHARS = 4000


def legal_name(name: str) -> str:
    """A name that had to change gets a hash of the original, so two names never become one."""
    legal = re.sub(r"[^\w\-. /]", "_", name.replace("@", "_at_"), flags=re.ASCII)
    legal = "/".join(part if part.strip(".") else "_" for part in legal.split("/"))[:200]
    return name if legal == name else f"{legal}_{digest(name)[:6]}"


def _samples(run: Path) -> list[dict[str, Any]]:
    """The first held-out episodes of the first and the last evaluation. Without any, those of training."""
    file = next((run / EPISODES[split] for split in ("eval", "train") if (run / EPISODES[split]).exists()), run / "-")
    steps: dict[int, list[dict[str, Any]]] = {}
    for line in read_lines(file):
        if line["step"] not in steps and len(steps) > 1:
            del steps[max(steps)]
        if len(rows := steps.setdefault(line["step"], [])) < SAMPLES:
            texts = {"prompt": line["prompt"][-1]["content"], "response": line["response"], "reason": line["reason"]}
            row = {key: line[key] for key in ("step", "env", "task_id", "reward")}
            rows.append(row | {key: shorten(text or "", SAMPLE_CHARS) for key, text in texts.items()})
    return [row for rows in steps.values() for row in rows]


class Mlflow(Tracker):
    label = "MLflow"

    def open(self) -> None:
        subject = self.subject
        self._connect()
        tags = {"rlexp.id": subject.id, "rlexp.folder": str(subject.folder.resolve())}
        self._run: str = self._find(subject.id) or (
            self._client.create_run(self._experiment, run_name=subject.name, tags=tags).info.run_id
        )
        self._client.update_run(self._run, status="RUNNING", name=subject.name)
        for name, value in subject.tags.items():
            key = "mlflow.source.git.commit" if name == "commit" else legal_name(name)
            self._client.set_tag(self._run, key, shorten(value, MAX_PARAMETER))
        if parent := subject.sweep and self._find(subject.sweep):
            self._client.set_tag(self._run, "mlflow.parentRunId", parent)
        self._log_config()
        self._take_up()

    def _take_up(self) -> None:
        """After a resume, each step of the run is in the store once: those that it missed, and those done again."""
        if self._sqlite and self.subject.history is not None:  # MLflow has no call that deletes a metric
            with closing(sqlite3.connect(self._sqlite, timeout=LOCK_SECONDS)) as store, store:
                for table in ("metrics", "latest_metrics"):
                    store.execute(
                        f"DELETE FROM {table} WHERE run_uuid = ? AND step > ?", (self._run, self.subject.step)
                    )
        # The run's own list lacks a metric whose latest value was just deleted.
        names = {legal_name(name) for _, metrics in self.subject.history or () for name in metrics}
        self._held = {(name, one.step) for name in names for one in self._client.get_metric_history(self._run, name)}
        for step, metrics in self.subject.history or ():
            self.log(Point(step, metrics, time.time()))

    def log(self, point: Point) -> None:
        from mlflow.entities import Metric

        named = {legal_name(name): value for name, value in point.metrics.items()}
        new = {name: value for name, value in named.items() if (name, point.step) not in self._held}
        if new:
            stamp = int(point.time * 1000)
            self._client.log_batch(self._run, [Metric(name, value, stamp, point.step) for name, value in new.items()])

    def close(self, status: str) -> None:
        self._client.set_tag(self._run, "rlexp.status", status)
        for name, value in self.subject.verdict().items():  # the text is the run's description
            self._client.set_tag(self._run, "mlflow.note.content" if name == "text" else f"verdict.{name}", value)
        self._client.set_terminated(self._run, STATUSES.get(status, "FINISHED"))
        # Last, since a server whose artifact store is out of reach should still get the metrics.
        for name in ("config.yaml", "report.html"):
            if (file := self.subject.folder / name).exists():
                self._client.log_artifact(self._run, str(file))
        if samples := _samples(self.subject.folder):
            # In the layout of `log_table`, which would add to the rows of an earlier end.
            table = {"columns": list(samples[0]), "data": [list(row.values()) for row in samples]}
            self._client.log_dict(self._run, table, "samples.json")
            self._client.set_tag(self._run, "mlflow.loggedArtifacts", '[{"path": "samples.json", "type": "table"}]')

    def _connect(self) -> None:
        # By default one call retries for minutes. `background` tries again by itself.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        from mlflow import MlflowClient

        for library in ("mlflow", "sqlalchemy", "alembic"):  # they log a traceback of each error that they also raise
            logging.getLogger(library).setLevel(logging.CRITICAL)
        uri = os.environ.get("MLFLOW_TRACKING_URI")
        artifacts = None
        if not uri:
            store = self.subject.store
            store.parent.mkdir(exist_ok=True)
            uri = f"sqlite:///{store}"
            artifacts = store.with_name("mlflow-artifacts").as_uri()
        lock: AbstractContextManager[Any] = nullcontext()
        self._sqlite = uri.removeprefix("sqlite:///") if uri.startswith("sqlite:///") else None
        if self._sqlite:  # jobs that open a fresh store at once would each set up its schema
            lock = FileLock(f"{self._sqlite}.lock", timeout=LOCK_SECONDS)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "rlexp")
        with lock:
            self._client = MlflowClient(uri)
            found = self._client.get_experiment_by_name(name)
            self._experiment = found.experiment_id if found else self._client.create_experiment(name, artifacts)

    def _find(self, our_id: str) -> str | None:
        found = self._client.search_runs([self._experiment], f"tags.`rlexp.id` = '{our_id}'")
        return found[0].info.run_id if found else None

    def _log_config(self) -> None:
        from mlflow.entities import Param, RunTag

        logged = self._client.get_run(self._run).data.params
        texts = {k: value if isinstance(value, str) else json.dumps(value) for k, value in flatten(self.subject.config)}
        values = {legal_name(key): shorten(text, MAX_PARAMETER) for key, text in texts.items()}
        self._client.log_batch(
            self._run,
            params=[Param(key, value) for key, value in values.items() if key not in logged],
            # MLflow refuses a new value for a parameter.
            tags=[RunTag(f"changed.{k}", value) for k, value in values.items() if logged.get(k, value) != value],
        )
