"""What went wrong in groups, and why they have nothing to learn from, in words."""

from collections import Counter
from collections.abc import Sequence
from operator import eq
from typing import NamedTuple

from rlexp.core.errors import shorten
from rlexp.core.records import Group
from rlexp.rollout.metrics import episodes_of, kind_of
from rlexp.rollout.runner import CUT_OFF

# The kind of warning for replies that are cut off, though the demonstrations fit.
RUNS_ON = "runs_on"
BROKEN = "If training made them so, lower trainer.lr. If they began so, check the model and its chat template."
NEARLY_ALL = 0.8
# Of a step's replies, so many are looked at.
SAMPLE = 48


class TokenLimit(NamedTuple):
    """For advice on replies that are cut off."""

    # 0 where there is no single one.
    tokens: int
    key: str = "sampler.max_tokens"
    fits_demonstrations: bool = False


def is_repetitive(text: str) -> bool:
    """Whether its last few hundred characters nearly all repeat those a short way before them."""
    tail = text[-400:]
    periods = range(1, len(tail) // 4 + 1) if len(tail) >= 6 else ()
    return any(sum(map(eq, tail, tail[period:])) >= NEARLY_ALL * (len(tail) - period) for period in periods)


def degeneration(texts: Sequence[str], tasks: int) -> str:
    """How nearly all the replies to so many tasks have broken down, in words. Empty if they have not."""
    texts = texts[:: len(texts) // SAMPLE + 1]
    most = NEARLY_ALL * max(len(texts), 1)
    if sum(not text.strip() for text in texts) >= most:
        return "empty"
    if sum(not text.strip() or is_repetitive(text) for text in texts) >= most:
        return "one piece of text over and over"
    if tasks >= 4 and max(Counter(texts).values()) >= most:
        return "the same whatever the task"
    return ""


def _broken(groups: list[Group]) -> str:
    """A constant reply may be a sound one, so that does not count here."""
    played = [episode for episode in episodes_of(groups) if episode.calls]
    return degeneration(
        ["".join(call.text or str(call.reply.get("tool_calls", "")) for call in e.calls) for e in played], 0
    )


def warnings(groups: list[Group], limit: TokenLimit) -> dict[str, str]:
    """By kind, so that each is shown once."""
    groups = [group.as_whole() for group in groups]
    episodes = episodes_of(groups)
    found = {}
    if failed := [episode for episode in episodes if episode.status == "error"]:
        found["error"] = (
            f"{len(failed)} episodes are errors, and have no reward. The first: {shorten(failed[0].error, 500)}"
        )
    if failed := [episode for episode in episodes if episode.status == "unavailable"]:
        found["unavailable"] = f"{len(failed)} episodes have no reward, as {shorten(failed[0].error, 500)}"
    if long := [episode for episode in episodes if episode.status == "too_long"]:
        found["too_long"] = f"Left out {long[0].task.label}: {long[0].error}. Shorten it, or change model."
    if any(episode.fate == "non_finite" for episode in episodes):
        found["non_finite"] = "A gradient was not finite, so its update was skipped. Lower trainer.lr."
    if crashed := [episode for episode in episodes if episode.status == "crashed"]:
        found["crashed"] = (
            f"{len(crashed)} episodes crashed, and are graded (agent.on_crash). In the first, {crashed[0].ending}"
        )
    ending, cut = (
        Counter(e.ending for e in episodes if e.ending and e.status != "crashed").most_common() or [("", 0)]
    )[0]
    if cut > len(episodes) / 2 and ending == CUT_OFF and (broken := _broken(groups)):
        found["broken"] = f"{cut} of {len(episodes)} episodes were cut off, and the replies are {broken}. {BROKEN}"
    elif cut > len(episodes) / 2 and ending == CUT_OFF and limit.fits_demonstrations:
        found[RUNS_ON] = (
            f"{cut} of {len(episodes)} episodes were cut off, though the demonstrations fit in "
            f"{limit.key}={limit.tokens}: the model does not reply as they do. "
            "trainer.warm_start or env.examples can teach it that. "
            f"If its longer replies are sound, raise {limit.key}."
        )
    elif cut > len(episodes) / 2 and ending == CUT_OFF:
        now = f" (now {limit.tokens})" if limit.tokens else ""
        found[limit.key] = f"{cut} of {len(episodes)} episodes were cut off. Raise {limit.key}{now}."
    elif cut > len(episodes) / 2:
        found["limit"] = f"{cut} of {len(episodes)} episodes hit a limit ({ending}). Raise it, or set env.on_limit."
    return found


def why_no_signal(groups: list[Group], limit: TokenLimit) -> str:
    groups = [group.as_whole() for group in groups]
    fates = Counter(episode.fate for episode in episodes_of(groups))
    counts = ", ".join(f"{count} {fate}" for fate, count in fates.most_common())
    return f"The last step had nothing to learn from ({counts}). " + advice(groups, limit)


def advice(groups: list[Group], limit: TokenLimit) -> str:
    """For groups that have no signal."""
    episodes = episodes_of(groups)
    kinds = Counter(map(kind_of, groups))
    if causes := warnings(groups, limit):
        words = " ".join(causes.values())
    elif any(episode.fate == "filtered" for episode in episodes):
        words = "Check what trainer.filter leaves out."
    elif not kinds["all_right"] and (broken := _broken(groups)):
        words = f"The replies are {broken}. {BROKEN}"
    elif kinds["all_right"] and _broken(groups) == "empty":
        words = "The replies are empty, and the reward pays for that. Make it ask for an answer."
    elif kinds["all_right"]:
        words = "A task is either always right or always wrong. " if kinds["all_wrong"] else "Every attempt is right. "
        words += "Use harder tasks, or raise sampler.temperature or trainer.group_size."
    elif kinds["all_wrong"] == len(groups):
        sample = next(episode for episode in episodes if episode.score)
        reason = sample.score.reason if sample.score else ""
        words = (
            "Every attempt is wrong. Use easier tasks, a stronger model or a larger trainer.group_size, and check "
            f"that the reward reads the replies. One was {shorten(sample.response, 80)!r}: {shorten(reason, 120)}"
        ).removesuffix(": ")
    else:
        words = "No trained role's reward varies within a group. Check the reward, trainer.advantage and trainer.roles."
    return words
