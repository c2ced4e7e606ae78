"""What groups measure, as the metrics of a step or an evaluation."""

from collections import Counter, defaultdict
from statistics import fmean, pstdev

from rlexp.core.records import Episode, Group
from rlexp.rollout.buffer import Batch


def episodes_of(groups: list[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def episode_means(episodes: list[Episode]) -> dict[str, float]:
    """With no score there is no `reward/…` key at all, rather than a zero."""
    values: dict[str, list[float]] = defaultdict(list)
    charged = {charge.name for episode in episodes for charge in episode.ledger}
    for episode in episodes:
        for name in charged:
            values[f"ledger/uses/{name}"].append(sum(charge.name == name for charge in episode.ledger))
        if charged:
            values["ledger/dollars"].append(episode.dollars)
            values["ledger/latency"].append(episode.latency)
        values["truncated"].append(episode.cut_off)
        if episode.calls:
            values["tokens/mean"].append(episode.tokens)
            values["turns/mean"].append(len(episode.calls))
        if episode.score:
            values["reward/mean"].append(episode.score.value)
            for name, value in episode.score.parts.items():
                values[f"reward/parts/{name}"].append(value)
    return {name: fmean(numbers) for name, numbers in values.items()}


def train_metrics(groups: list[Group]) -> dict[str, float]:
    episodes = episodes_of(groups)
    fair = episodes_of([group.as_whole() for group in groups])
    metrics = episode_means(fair)
    if rewards := [episode.score.value for episode in fair if episode.score]:
        metrics["reward/std"] = pstdev(rewards)
    if sampled := [logprob for episode in fair for call in episode.calls for logprob in call.logprobs]:
        metrics["entropy/sampled"] = -fmean(sampled)
    kinds = Counter(map(kind_of, groups))
    metrics |= {f"groups/{kind}": kinds[kind] / len(groups) for kind in ("usable", "all_right", "all_wrong")}
    metrics["groups/ended_early"] = fmean(group.skipped > 0 for group in groups)
    return metrics | {f"episodes/{fate}": n for fate, n in Counter(e.fate for e in episodes).items()}


def staleness(batch: Batch) -> dict[str, float]:
    """How old the step's groups are, and the share of episodes dropped as stale, among those of each length."""
    ages = batch.ages or [0]
    dropped: dict[str, list[bool]] = defaultdict(list)
    for groups, stale in ((batch.groups + batch.replaced, False), (batch.stale, True)):
        for episode in episodes_of(groups):
            dropped["stale_share"].append(stale)
            if len(batch.stale) or max(ages):
                dropped[f"stale_share/tokens_up_to_{1 << max(4, (episode.tokens - 1).bit_length())}"].append(stale)
    shares = {name: fmean(marks) for name, marks in dropped.items()}
    return shares | {"staleness/mean": fmean(ages), "staleness/max": max(ages), "groups/replaced": len(batch.replaced)}


def kind_of(group: Group) -> str:
    if group.rewards_differ:
        return "usable"
    scores = [episode.score for episode in group.episodes if episode.score]
    if {score.is_right() for score in scores} == {True}:
        return "all_right"
    return "all_wrong" if {score.right for score in scores} == {False} else "other"
