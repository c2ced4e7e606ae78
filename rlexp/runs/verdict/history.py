"""What a verdict needs of a run's logs. A run that is going adds to it, and any other is read from its folder."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from rlexp.config.tree import Tree
from rlexp.core import files
from rlexp.rollout.mix import shares_of
from rlexp.rollout.sources import Source
from rlexp.runs import checkpoints
from rlexp.runs.folder import CONTROL, EPISODES, METRICS, WARM_FOLDER, read_config, read_lines
from rlexp.runs.scores import Sample

# The training replies are kept of the first step, and of so many of the latest.
LATEST_STEPS = 3
REPLIES_A_STEP = 256
TAIL_BYTES = 32 << 20
TEXT_CHARS = 400
# A reward's parts that say whether the answer is right.
VERIFYING = ("verifier", "accuracy", "acc", "correct")


@dataclass(frozen=True)
class Reply:
    """One scored episode."""

    task: tuple[str, str]
    reward: float
    # What a verifier gave it, if one was asked.
    verified: float | None
    cut_off: bool
    # The extracted answer, in one spelling. Empty if there is none.
    answer: str
    parts: dict[str, float]
    # The end of all that the model wrote, and whether that is its whole reply.
    text: str
    is_whole: bool

    @classmethod
    def of(cls, line: dict[str, Any]) -> "Reply":
        calls = line.get("calls") or [{"text": line["response"]}]
        text = "".join(call["text"] or call.get("tool_calls", "") for call in calls)
        verified = next((line["parts"][name] for name in VERIFYING if name in line["parts"]), line["correct"])
        is_forfeit = line.get("ending") and line.get("reason") == line["ending"]
        sample = Sample.of(line, None)
        return cls(
            task=(line["env"], line["task_id"]),
            reward=line["reward"],
            verified=None if verified is None or is_forfeit else float(verified),
            cut_off=sample.cut_off,
            answer=sample.answer[:TEXT_CHARS],
            parts=line["parts"],
            text=text[-TEXT_CHARS:],
            is_whole=len(calls) == 1 and len(text) <= TEXT_CHARS,
        )


# By task.
Evaluation = dict[tuple[str, str], list[Reply]]


@dataclass(kw_only=True)
class History:
    config: Tree
    # The folder, as advice names it.
    run: str = "RUN"
    start: int = 0
    steps: list[dict[str, float]] = field(default_factory=list)
    # Both are by step.
    evaluations: dict[int, Evaluation] = field(default_factory=dict)
    training: dict[int, list[Reply]] = field(default_factory=dict)
    # The evaluations before a warm start, and at the end of a control.
    warm_start: Evaluation = field(default_factory=dict)
    control: Evaluation = field(default_factory=dict)
    # The best constant reply, if the run has measured it.
    constant: dict[str, Any] | None = None
    # The evaluated step to go back to, of those that are saved.
    best_step: int | None = None
    # What is left of trainer.lr after going back.
    rate_factor: float = 1

    @classmethod
    def read(cls, run: Path) -> "History":
        summary = files.read_json(run / "summary.json")
        history = cls(config=read_config(run), run=str(run), start=(summary.get("parent") or {}).get("step", 0))
        history.steps = list(read_lines(run / METRICS))
        history.constant = summary.get("constant")
        history.rate_factor = checkpoints.rate_factor(len(summary.get("rewinds", ())))
        history.add(read_lines(run / EPISODES["eval"]))
        history.add(_ends_of(run / EPISODES["train"]))
        curve = (summary.get("curves") or {}).get("eval/reward", {})
        history.best_step = checkpoints.best(run, {int(step): value for step, value in curve.items()})
        if summary.get("warm_start"):
            history.warm_start = history._evaluations_of(run / WARM_FOLDER).get(0, {})
        if has_control(run) and (others := history._evaluations_of(run / CONTROL)):
            history.control = others[max(others)] if max(others) > history.start else {}
        return history

    def _evaluations_of(self, run: Path) -> dict[int, Evaluation]:
        other = History(config=self.config)
        other.add(read_lines(run / EPISODES["eval"]))
        return other.evaluations

    def add(self, lines: Iterable[dict[str, Any]]) -> None:
        """Episodes, as the logs have them."""
        others = {entry["name"] for entry in self.config["eval"]["envs"]}
        for line in (line for line in lines if line["reward"] is not None and line["env"] not in others):
            if line["split"] == "eval":
                reply = Reply.of(line)
                self.evaluations.setdefault(line["step"], {}).setdefault(reply.task, []).append(reply)
            elif line["fate"] != "unused" and len(kept := self.training.setdefault(line["step"], [])) < REPLIES_A_STEP:
                kept.append(Reply.of(line))
        for step in sorted(self.training)[1:-LATEST_STEPS]:
            del self.training[step]

    @property
    def rl_start(self) -> Evaluation:
        return self.evaluations.get(self.start, {})

    @property
    def first(self) -> Evaluation:
        return self.warm_start or self.rl_start

    @property
    def last(self) -> Evaluation:
        """Empty until there is one after the first."""
        step = max(self.evaluations, default=self.start)
        return self.evaluations[step] if step > self.start else {}

    def weights(self, tasks: list[tuple[str, str]]) -> list[float]:
        """Their mean is 1. In a mix, each source counts by its share."""
        counts: dict[str, int] = defaultdict(int)
        for env, _ in tasks:
            counts[env] += 1
        entries = self.config.get("sources") or {}
        given = {env: {k: v for k, v in entries.get(env, {}).items() if k in ("weight", "min_share")} for env in counts}
        shares = {
            one.name: share for one, share in shares_of([Source(name=env, **given[env]) for env in counts]).items()
        }
        return [shares.get(env, 0) * len(tasks) / counts[env] if len(counts) > 1 else 1 for env, _ in tasks]


def has_control(run: Path) -> bool:
    """One that has ended, and stands for as many steps as the run now has."""
    if not (run / CONTROL / "summary.json").exists():
        return False
    own, control = (files.read_json(folder / "summary.json") for folder in (run, run / CONTROL))
    return control["status"] == "no_signal" or (control["status"] == "done" and control["steps"] == own["steps"])


def _ends_of(file: Path) -> Iterator[dict[str, Any]]:
    """The first step's lines and the last ones, of a log that may be huge."""
    if not (first := next(read_lines(file), None)):
        return
    yield from takewhile(lambda line: line["step"] == first["step"], read_lines(file))
    with open(file, "rb") as log:
        start = log.seek(max(0, log.seek(0, os.SEEK_END) - TAIL_BYTES)) + len(log.readline())
    tail = [line for line in read_lines(file, start) if line["step"] > first["step"]]
    yield from (line for line in tail if line["step"] > tail[-1]["step"] - LATEST_STEPS)
