"""Scored groups to weighted rows. Nothing after this normalises again."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean

from rlexp.config.code import is_code
from rlexp.core.records import Call, Group, Row, Trajectory, trajectories
from rlexp.rewards.verifier import dealt_at_random
from rlexp.training import custom
from rlexp.training.credit import Rollout, assign
from rlexp.training.trainer import Trainer


def make_rows(groups: list[Group], trainer: Trainer, max_tokens: int) -> list[Row]:
    """The rows that have a gradient. Sets the fate of every episode."""
    with _shuffled(groups if trainer.shuffle_rewards else []):
        return _rows(groups, trainer, max_tokens)


@contextmanager
def _shuffled(groups: list[Group]) -> Iterator[None]:
    """The logs keep the true scores."""
    true = {episode: episode.score for group in groups for episode in group.episodes if episode.score}
    for group in groups:
        scored = [episode for episode in group.episodes if episode in true]
        for episode, score in zip(scored, dealt_at_random([true[one] for one in scored], group), strict=True):
            episode.score = score
    try:
        yield
    finally:
        for episode, score in true.items():
            episode.score = score


def _rows(groups: list[Group], trainer: Trainer, max_tokens: int) -> list[Row]:
    places = {episode: place for place, episode in enumerate(e for group in groups for e in group.episodes)}
    for episode in places:
        episode.fate = "no_signal" if episode.score else episode.unscored_fate
    counted: list[tuple[Rollout, list[float], list[Trajectory]]] = []
    for rollout, advantages in _advantages([_kept(group, trainer) for group in groups], trainer):
        if trainer.mask_truncated and rollout.episode.cut_off:
            rollout.episode.fate = "masked"
        elif rollout.calls:
            counted.append(
                (rollout, advantages, [c for c in trajectories(rollout.episode) if c.role == rollout.calls[0].role])
            )
    all_tokens = sum(one.tokens for one, _, _ in counted)
    all_rows = sum(len(chains) for _, _, chains in counted)
    rows = []
    always = trainer.kl or trainer.entropy_bonus or is_code(trainer.loss)
    for rollout, advantages, chains in counted:
        by_call = {id(c): _by_token(c, value, trainer) for c, value in zip(rollout.calls, advantages, strict=True)}
        means = {key: own[0] if len(set(own)) == 1 else fmean(own) for key, own in by_call.items()}
        rollout.episode.advantage = fmean(means.values())
        numbered = enumerate(map(id, rollout.episode.calls))
        rollout.episode.call_advantages |= {number: means[key] for number, key in numbered if key in means}
        taught = trainer.distill_weight and any(any(call.guidance.top) for call in rollout.calls)
        if not (any(map(any, by_call.values())) or taught or always):
            continue  # skipped only now, so that it stays in the denominator
        rollout.episode.fate = "trained"
        for chain in chains:
            divisor = {
                "token_mean": all_tokens,
                "rollout_mean": len(counted) * rollout.tokens,
                "turn_mean": len(counted) * len(rollout.calls),  # and the tokens of each turn
                "rollout_sum": len(counted),
                "row_mean": all_rows * sum(len(call.ids) for call in chain.calls),
                "row_sum": all_rows,
                "constant": len(counted) * max_tokens,
            }[trainer.normaliser]
            weights = [1 / divisor / (len(c.ids) if trainer.normaliser == "turn_mean" else 1) for c in chain.calls]
            rows.append(_row(chain, [by_call[id(call)] for call in chain.calls], weights, places[rollout.episode]))
    return rows


def has_signal(group: Group, trainer: Trainer) -> bool:
    """Whether the rollouts of a trained role differ in what they earned or, with per-step credit, in when."""

    def earned(rollout: Rollout) -> tuple[float, ...]:
        return (rollout.reward,) if trainer.credit == "episode" else tuple(rollout.returns(trainer.discount))

    guided = any(call.guidance for episode in group.episodes for call in episode.calls)
    return guided or any(len(set(map(earned, _rollouts(group, role)))) > 1 for role in trainer.roles)


def _by_token(call: Call, earned: float, trainer: Trainer) -> list[float]:
    guidance = call.guidance
    if guidance.imitate:  # an advantage of 1 has the gradient of cross-entropy
        return [1.0] * len(call.ids)
    own = list(guidance.advantages) or [earned * trainer.reward_weight] * len(call.ids)
    if not guidance.gaps:
        return own
    return [value + trainer.distill_weight * gap for value, gap in zip(own, guidance.gaps, strict=True)]


def _kept(group: Group, trainer: Trainer) -> Group:
    """The episodes that count. The others are in no baseline and no denominator."""
    scored = replace(group, episodes=[episode for episode in group.episodes if episode.score])
    if not is_code(trainer.filter) or not scored.episodes:
        return scored
    kept = custom.kept(trainer.filter, scored)
    for episode in set(scored.episodes) - set(kept):
        episode.fate = "filtered"
    return replace(group, episodes=kept)


def _advantages(groups: list[Group], trainer: Trainer) -> list[tuple[Rollout, list[float]]]:
    pairs: list[tuple[Rollout, list[float]]] = []
    for role in dict.fromkeys(trainer.roles):
        rollouts = [_rollouts(group, role) for group in groups]
        for own, values in zip(rollouts, assign(rollouts, trainer), strict=True):
            pairs += zip(own, values, strict=True)
    return pairs


def _rollouts(group: Group, role: str) -> list[Rollout]:
    return [
        Rollout(
            episode,
            episode.score.roles.get(role, episode.score.value),
            [call for call in episode.calls if call.role == role and call.ids],
        )
        for episode in group.episodes
        if episode.score
    ]


def _row(chain: Trajectory, advantages: list[list[float]], weights: list[float], episode: int) -> Row:
    """From each call's advantages and weight."""
    turns = [turn for turn, call in enumerate(chain.calls) for _ in call.ids]
    sampled = [logprob for call in chain.calls if not call.guidance.imitate for logprob in call.logprobs]
    taught = any(any(call.guidance.top) for call in chain.calls)
    return Row(
        ids=chain.ids,
        positions=[len(call.prompt_ids) + i for call in chain.calls for i in range(len(call.ids))],
        weights=[weights[turn] for turn in turns],
        advantages=[value for own in advantages for value in own],
        logprobs=sampled if len(sampled) == len(turns) else [],
        temperature=chain.calls[0].temperature,
        top=[top for call in chain.calls for top in call.guidance.top or [{}] * len(call.ids)] if taught else [],
        versions=[version for call in chain.calls for version in call.versions],
        episode=episode,
    )
