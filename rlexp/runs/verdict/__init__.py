"""Whether a run learnt, what it learnt, and whether that is real. All of it is pure functions over the run's logs."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlexp.runs.verdict import change
from rlexp.runs.verdict.findings import Finding, findings
from rlexp.runs.verdict.history import History

Verdict = dict[str, Any]
# With one of these, a gain cannot be taken at its word.
DOUBTS = ("runaway_length", "lost_ground", "no_better_than_control")


def judge(history: History) -> Verdict:
    """As summary.json has it."""
    whole = change.between(history.first, history.last, history)
    found = findings(history)
    verdict: Verdict = {"outcome": _outcome(whole, found), "change": None, "interval": None}
    if whole:
        verdict |= whole.as_dict() | {"step": max(history.evaluations)}
        verdict["parts"] = change.split(history.first, history.last, history)
        verdict["cut_off"] = [change.cut_off(side) for side in (history.first, history.last)]
        verdict["constant"] = max(
            filter(None, (history.constant, change.known_constant(history))), key=_earned, default=None
        )
    for name, side in (
        ("after_warm_start", history.warm_start and history.rl_start),
        ("beyond_control", history.control),
    ):
        if side and (own := change.between(side, history.last, history)):
            verdict[name] = own.as_dict()
    return verdict | {"findings": list(map(asdict, found))}


def _earned(constant: dict[str, Any]) -> float:
    return round(constant["reward"], 9)


def _outcome(whole: change.Change | None, found: list[Finding]) -> str:
    kinds = {finding.kind for finding in found}
    if "collapse" in kinds:
        return "collapsed"
    if "reward_hacking" in kinds or (whole and whole.rose and kinds.intersection(DOUBTS)):
        return "suspect"
    if not whole or (whole.change and not whole.interval):
        return "unknown"
    return "improved" if whole.rose else "worse" if whole.fell else "unchanged"


def verdict_of(run: Path, summary: dict[str, Any]) -> Verdict | None:
    """The one that a training run has stored. A run from before there were any is judged now."""
    if summary.get("command", "train") != "train":
        return None
    return summary.get("verdict") or judge(History.read(run))
