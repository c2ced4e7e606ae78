"""A verdict in plain sentences."""

import shlex
from collections.abc import Iterator
from typing import Any

from rlexp.core.errors import counted, printable, shorten

OUTCOMES = {
    "improved": "The model improved.",
    "unchanged": "No change can be told from chance.",
    "worse": "The model got worse.",
    "collapsed": "The model collapsed.",
    "suspect": "The gain is suspect.",
    "unknown": "It is not known whether the model learnt.",
}
TITLES = {
    "collapse": "Collapse",
    "reward_hacking": "The reward rose without right answers",
    "runaway_length": "Length is running away",
    "too_easy": "The tasks are too easy",
    "too_hard": "The tasks are too hard",
    "overfitting": "Only the training reward rose",
    "never_moved": "The policy has not moved",
    "lost_ground": "RL lost what the warm start had taught",
    "no_better_than_control": "No better than the control",
}
PARTS = {
    "finishing": "up to {:+.3f} from finishing in time",
    "form": "{:+.3f} from answering in the right form",
    "right": "{:+.3f} from being right",
    "other_terms": "{:+.3f} from the reward's other terms",
}
# Less than this does not show in three decimals.
VISIBLE = 5e-4


def sentences(verdict: dict[str, Any], quote: bool = True) -> list[str]:
    """All but the findings. Without `quote`, they hold no text of the model's."""
    return [OUTCOMES[verdict["outcome"]], *_measured(verdict, quote)]


def _change(own: dict[str, Any]) -> str:
    interval = "[{:+.3f}, {:+.3f}]".format(*own["interval"]) if own["interval"] else "with no interval"
    return f"{own['change']:+z.3f} {interval}"


def _measured(verdict: dict[str, Any], quote: bool) -> Iterator[str]:
    if verdict["change"] is None:
        yield "No held-out task has been scored both before and after training."
        return
    yield (
        f"Held-out reward {verdict['before']:.3f} → {verdict['after']:.3f} at step {verdict['step']}: "
        f"a paired change of {_change(verdict)} (95%) on {counted(verdict['tasks'], 'task')}."
    )
    if parts := [PARTS[name].format(value) for name, value in verdict["parts"].items() if abs(value) >= VISIBLE]:
        before, after = verdict["cut_off"]
        cut_off = f" The share cut off went from {before:.0%} to {after:.0%}." if before or after else ""
        yield f"That is {', '.join(parts[:-1])}{' and ' if parts[1:] else ''}{parts[-1]}.{cut_off}"
    if own := verdict.get("after_warm_start"):
        yield f"The warm start reached {own['before']:.3f}, and RL added {_change(own)}."
    if own := verdict.get("beyond_control"):
        start = verdict.get("after_warm_start", {}).get("before", verdict["before"])
        if own["before"] < start:
            yield f"On shuffled rewards the same run fell to {own['before']:.3f}, so any gain is beyond that."
        else:
            yield f"On shuffled rewards the same run reached {own['before']:.3f}, so {_change(own)} is beyond that."
    if constant := verdict["constant"]:
        reply = f", {_quoted(constant['reply'], 60)}," if quote else ""
        earns = f"{'' if constant['measured'] else 'at least '}{constant['reward']:.3f}"
        as_good = ", which the model does not beat" if constant["reward"] >= verdict["after"] else ""
        yield f"The best constant reply found{reply} earns {earns}{as_good}."


def advice(finding: dict[str, Any]) -> str:
    override = f"Try {shlex.join(finding['overrides'])}. " if finding["overrides"] else ""
    cause, stop, rest = finding["advice"].partition(". ")
    return f"{cause}{stop or ' '}{override}{rest}".strip()


def _quoted(text: str, limit: int = 200) -> str:
    return '"' + printable(shorten(text, limit), keep="") + '"'


def describe_finding(finding: dict[str, Any], quote: bool = True) -> str:
    samples = "".join(f"\n  A reply: {_quoted(text)}" for text in finding["samples"] if quote)
    return f"{TITLES[finding['kind']]}. {finding['evidence']} {advice(finding)}{samples}"


def as_text(verdict: dict[str, Any], quote: bool = True) -> str:
    return "\n".join(
        [" ".join(sentences(verdict, quote)), *(describe_finding(one, quote) for one in verdict["findings"])]
    )
