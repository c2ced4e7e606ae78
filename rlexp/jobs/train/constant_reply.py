"""What the held-out tasks pay for one reply that ignores them: the level that a score has to be read against."""

import asyncio
from collections import Counter
from contextlib import suppress
from itertools import islice
from statistics import fmean
from typing import Any

from rlexp.config.tree import Tree
from rlexp.core.waiting import gather
from rlexp.plan.facts import score_reply
from rlexp.plan.plan import Plan
from rlexp.rollout.opening import OpenSource
from rlexp.runs.verdict.change import known_constant, replies
from rlexp.runs.verdict.history import TEXT_CHARS, History

# Of the model's last replies, and of the references of so many training tasks, the commonest are tried.
EACH = 2
REFERENCES = 500
# It may take this share of the time that the steps took, and always so many seconds.
TIME_SHARE = 0.1
LEAST_SECONDS = 10
# These rewards cost nothing, unlike a judge or a function that may call one.
FREE = ("verifier", "format", "length", "weighted")


async def measure_constant(plan: Plan, opened: dict[str, OpenSource], history: History) -> dict[str, Any] | None:
    """None where a reply is not all that an episode has, or where not one could be scored on every task in time."""
    spec = plan.now.sources[0]
    last = list(replies(history.last))
    is_single_turn = last and spec.has_plain_agent and all(step.get("turns/mean", 1) == 1 for step in history.steps)
    if plan.facts.mixed or plan.now.run.models or not is_single_turn or not _is_free(spec.nodes["reward"]):
        return None
    tasks = [task for task in plan.evaluations[0].tasks if (spec.name, task.id) in history.last]
    earned = {}
    seconds = max(LEAST_SECONDS, TIME_SHARE * sum(step["time/step"] for step in history.steps))
    with suppress(Exception):  # it must not fail a finished run: the verdict then gives what the logs show, and says so
        references = map(spec.env.reference, islice(plan.tasks.to_look_at(spec).epoch(0), REFERENCES))
        known = Counter(text for text in references if isinstance(text, str))
        own = Counter(reply.text for reply in last if reply.is_whole and not reply.cut_off)
        common = [text for counts in (own, known) for text, _ in counts.most_common(EACH)]
        logged = known_constant(history)
        async with asyncio.timeout(seconds):
            for text in dict.fromkeys([*common, *([logged["reply"]] if logged else [])]):
                grader = opened[spec.name].grader
                scores = await gather(score_reply(spec, grader, task, plan.chat, text, True) for task in tasks)
                if all(scores):
                    earned[text] = fmean(score.value for score in scores if score)
    best = max(earned, key=earned.__getitem__, default=None)
    return None if best is None else {"reply": best[:TEXT_CHARS], "reward": earned[best], "measured": True}


def _is_free(reward: Tree) -> bool:
    terms = reward.get("terms", {})
    return reward["type"] in FREE and all(_is_free({"type": name} | term) for name, term in terms.items())
