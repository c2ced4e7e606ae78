"""What can go wrong in a run. Each rule names its evidence, and what to try."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from statistics import fmean

from rlexp.core.errors import counted, shorten
from rlexp.rollout.diagnostics import degeneration
from rlexp.runs.checkpoints import REWIND_RATE
from rlexp.runs.verdict import change
from rlexp.runs.verdict.history import LATEST_STEPS, VERIFYING, History, Reply

# A trend compares so many steps at each end, at most. It is read after every step, so it must stand far out.
WINDOW = 10
STANDARD_ERRORS = 4
# A run is not said to stand still before so many steps.
PATIENCE = 10
# Of the way from the worst to the best that a run has been, a collapse keeps less than this share.
RUINED = 0.25
CRASH_STEPS = 5
# After a collapse in the first steps, the rate was far too high. The advice errs low, which ruins no weights.
SUDDEN_RATE = 0.01
# Of groups: with less signal than this, the tasks are at fault.
LITTLE_SIGNAL = 0.1
SAMPLE_CHARS = 160
# In nats. A reply with less entropy than this comes again word for word, even from a policy that has moved.
SURE_REPLY = 5


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: str
    evidence: str
    advice: str
    # To add to the run's command, where an override may mend it.
    overrides: list[str] = field(default_factory=list)
    samples: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Trend:
    """Of a metric, from the first steps to the latest."""

    early: float = 0
    late: float = 0
    # 1 or -1 if the difference is beyond doubt.
    sign: int = 0

    @classmethod
    def of(cls, history: History, metric: str) -> "Trend":
        values = [step[metric] for step in history.steps if metric in step]
        if (size := min(WINDOW, len(values) // 3)) < 3:
            return cls(fmean(values[:1] or [0]), fmean(values[-1:] or [0]))
        early = values[:size]
        late = values[-size:]
        gap = fmean(late) - fmean(early)
        # From one step to the next, so that the trend itself does not count as noise.
        noise = math.sqrt(fmean((b - a) ** 2 for part in (early, late) for a, b in pairwise(part)) / size)
        return cls(
            fmean(early), fmean(late), int(math.copysign(1, gap)) if abs(gap) > STANDARD_ERRORS * noise + 1e-9 else 0
        )


def findings(history: History) -> list[Finding]:
    if not history.steps or history.config["trainer"]["loss"] == "sft":
        return []
    hack = _reward_hacking(history)
    if collapse := _collapse(history, hack):  # all else follows from it
        return [collapse, *filter(None, [hack])]
    if (is_taught := history.config["trainer"]["type"] == "distill") or hack:
        return list(filter(None, [hack, None if is_taught else _runaway_length(history)]))
    rules = (_runaway_length, _hardness, _overfitting, _standing_still, _lost_ground, _control)
    return [found for rule in rules if (found := rule(history))]


def _samples(replies: Sequence[Reply]) -> list[str]:
    """To two tasks, where there are two."""
    by_task = {reply.task: reply for reply in replies}
    return [
        shorten(reply.text, SAMPLE_CHARS) for reply in (list(by_task.values()) if len(by_task) > 1 else replies)[:2]
    ]


def _latest(history: History) -> list[Reply]:
    return history.training[max(history.training)] if history.training else []


def _rate(history: History, factor: float) -> str:
    return f"trainer.lr={history.config['trainer']['lr'] * history.rate_factor * factor:.2g}"


def _degeneration(replies: Sequence[Reply]) -> str:
    return degeneration([reply.text for reply in replies], len({reply.task for reply in replies}))


def _collapse(history: History, hack: Finding | None) -> Finding | None:
    first, *later = history.training.values() or [[]]
    metric = next((key for name in VERIFYING if (key := f"reward/parts/{name}") in history.steps[0]), "reward/mean")
    values = [step.get(metric, 0) for step in history.steps if "reward/mean" in step]
    if len(later) < LATEST_STEPS or len(values) <= LATEST_STEPS:
        return None
    now = fmean(values[-LATEST_STEPS:])
    start = values[0]
    peak = max(fmean(values[place : place + LATEST_STEPS]) for place in range(len(values) - LATEST_STEPS + 1))
    kinds = list(map(_degeneration, later))
    # A reply that is the same for all tasks may be a way station, or even the solution, if it earns more.
    floor = min(0, *values)
    is_ruined = now <= start + RUINED * (peak - start) and now - floor <= (peak - floor) / 2
    is_broken = all(kinds) and not _degeneration(first) and (is_ruined or kinds[-1] == "empty")
    if is_broken and (kinds[-1] == "empty" or not hack):
        name = metric.removeprefix("reward/parts/") + " part" if "parts" in metric else "reward"
        evidence = (
            f"For {LATEST_STEPS} steps, the replies have been {kinds[-1]}. "
            f"The training {name} is {now:.3f}, and was {max(start, peak):.3f} at its best."
        )
    elif _has_crashed(history):
        evidence = f"The training reward has been near {now:.3f} for {CRASH_STEPS} steps, after {peak:.3f} at its best."
    else:
        return None
    if _holds_up(history):
        return None
    if hack or Trend.of(history, "reward/mean").sign > 0 or (kinds[-1] == "empty" and now > start):
        advice = "The reward pays for that, so make it ask for an answer."
        overrides = hack.overrides if hack else []
    else:
        advice = "Too high a rate is the usual cause."
        ruined = [value - floor <= RUINED * (peak - floor) for value in values]
        began = len(values) - len(list(takewhile(bool, reversed(ruined))))
        overrides = [_rate(history, SUDDEN_RATE if began <= PATIENCE else REWIND_RATE)]
    if (step := step_to_return_to(history)) > history.start:
        kept = shlex.join([f"fork={history.run}:{step}", *overrides])
        advice += f" The best weights are kept, in checkpoints/best at step {step}. To go on from there: rlexp {kept}"
    else:
        advice += " No saved step is known to be better than the start, so begin a new run rather than a fork."
    return Finding(kind="collapse", evidence=evidence, advice=advice, overrides=overrides, samples=_samples(later[-1]))


def _holds_up(history: History) -> bool:
    """A few steps may just have drawn hard or alike tasks. The held-out tasks then show nothing wrong."""
    if not _is_up_to_date(history):
        return False
    if kind := _degeneration(list(change.replies(history.last))):  # one reply for all tasks may be a way station
        gain = change.between(history.rl_start, history.last, history, _correctness)
        if kind == "empty" or not (gain and gain.rose):
            return False
    changes = (change.between(one, history.last, history) for one in history.evaluations.values())
    return not any(one and one.fell for one in changes)


def _correctness(reply: Reply) -> float:
    return reply.reward if reply.verified is None else reply.verified


def _has_crashed(history: History) -> bool:
    """The reward has lost nearly all that it had, and no group has signal to win it back."""
    steps = [step for step in history.steps if "reward/mean" in step]
    earlier = [step["reward/mean"] for step in steps[:-CRASH_STEPS]]
    late = steps[-CRASH_STEPS:]
    if len(earlier) < LATEST_STEPS or fmean(step["groups/usable"] for step in late) > LITTLE_SIGNAL:
        return False
    floor = min(0, *(step["reward/mean"] for step in steps))
    had_signal = fmean(step["groups/usable"] for step in steps[:LATEST_STEPS]) > 3 * LITTLE_SIGNAL
    return had_signal and max(step["reward/mean"] for step in late) - floor < RUINED * (fmean(earlier) - floor)


def step_to_return_to(history: History) -> int:
    """The best that is saved, unless the start was as good."""
    best = history.evaluations.get(history.best_step or history.start, {})
    gain = change.between(history.rl_start, best, history)
    return history.best_step if history.best_step and gain and gain.change > 0 else history.start


def _reward_hacking(history: History) -> Finding | None:
    def verdict(reply: Reply) -> float:
        return reply.verified or 0

    is_verified = any(reply.verified is not None for reply in change.replies(history.last))
    # Both often rise together at first.
    earlier = list(history.evaluations.values())[:-1]
    since = max(earlier, key=lambda one: fmean(map(verdict, change.replies(one))), default={})
    reward = change.between(since, history.last, history)
    verified = change.between(since, history.last, history, verdict)
    trained = Trend.of(history, "reward/mean")
    checked = next((trend for name in VERIFYING if (trend := Trend.of(history, f"reward/parts/{name}")).sign), Trend())
    if is_verified and reward and reward.rose and verified and (verified.fell or not verified.after):
        figures = ("held-out", reward.before, reward.after, verified.before, verified.after)
    elif trained.sign > 0 and checked.sign < 0:
        figures = ("training", trained.early, trained.late, checked.early, checked.late)
    else:
        return None
    evidence = "The {} reward rose from {:.3f} to {:.3f}, while its verifier went from {:.3f} to {:.3f}.".format(
        *figures
    )
    terms = [name for name in history.config["reward"].get("terms", ()) if name not in VERIFYING]
    gains = {name: (trend := Trend.of(history, f"reward/parts/{name}")).late - trend.early for name in terms}
    paying = max(
        gains, key=lambda name: gains[name] * history.config["reward"]["terms"][name].get("weight", 1), default=""
    )
    return Finding(
        kind="reward_hacking",
        evidence=evidence,
        advice=f"The term {paying} pays without a right answer."
        if paying
        else "Make the reward pay only right answers.",
        overrides=[f"reward.terms.{paying}.weight=0"] if paying else [],
        samples=_samples(_latest(history)),
    )


def _runaway_length(history: History) -> Finding | None:
    tokens = Trend.of(history, "tokens/mean")
    cut = Trend.of(history, "truncated")
    if tokens.sign <= 0 or cut.late < max(0.5, cut.early + 0.25):
        return None
    if history.config["trainer"]["mask_truncated"]:
        advice = "Nothing pushes back, as replies that are cut off are not trained on."
        overrides = ["trainer.mask_truncated=false"]
    elif any(reply.cut_off and reply.reward > 0 for reply in _latest(history)):
        advice = "A reply earns its reward even if it never ends."
        overrides = [f"sources.{name}.env.on_limit=zero" for name in history.config["sources"]] or ["env.on_limit=zero"]
    else:
        advice = "If the longer replies are sound, give them room."
        overrides = [f"sampler.max_tokens={2 * history.config['sampler']['max_tokens']}"]
    evidence = (
        f"Replies grew from {tokens.early:.0f} to {tokens.late:.0f} tokens, and the share that is cut off "
        f"from {cut.early:.0%} to {cut.late:.0%}."
    )
    cut_off = [reply for reply in _latest(history) if reply.cut_off]
    return Finding(
        kind="runaway_length", evidence=evidence, advice=advice, overrides=overrides, samples=_samples(cut_off)
    )


def _share(history: History, metric: str) -> float:
    return fmean(step.get(metric, 0) for step in history.steps)


def _is_time_to_tell(history: History) -> bool:
    """Whether the run has had its chance: it has ended, or has done a good part of its steps."""
    planned = history.config["trainer"]["steps"] - history.start
    return len(history.steps) >= min(planned, max(PATIENCE, min(planned / 4, 100)))


def _hardness(history: History) -> Finding | None:
    usable, right, wrong = (_share(history, f"groups/{kind}") for kind in ("usable", "all_right", "all_wrong"))
    patience = history.config["trainer"]["no_signal_patience"]
    if usable >= LITTLE_SIGNAL or right + wrong < 0.5 or history.config["trainer"]["group_size"] == 1:
        return None
    if not _is_time_to_tell(history) and len(history.steps) < patience:
        return None
    evidence = f"{usable:.0%} of the groups had signal: {right:.0%} were all right, and {wrong:.0%} all wrong."
    samples = _samples(_latest(history))
    if right > wrong:
        return Finding(kind="too_easy", evidence=evidence, advice="Use harder tasks.", samples=samples)
    if _share(history, "truncated") > 0.5 and not _degeneration(_latest(history)) and not history.config["sources"]:
        overrides = [f"sampler.max_tokens={4 * history.config['sampler']['max_tokens']}"]
        advice = f"{_share(history, 'truncated'):.0%} of the replies were cut off."
        return Finding(kind="too_hard", evidence=evidence, advice=advice, overrides=overrides, samples=samples)
    advice = "Check that the reward reads the replies, or use easier tasks, a stronger model or a warm start."
    return Finding(kind="too_hard", evidence=evidence, advice=advice, samples=samples)


def _is_up_to_date(history: History) -> bool:
    """Whether the last evaluation is of the weights that the latest steps sampled from."""
    return bool(history.last) and history.steps[-1]["step"] - max(history.evaluations) < LATEST_STEPS


def _overfitting(history: History) -> Finding | None:
    trained = Trend.of(history, "reward/mean")
    held_out = change.between(history.rl_start, history.last, history)
    if not (trained.sign > 0 and held_out and _is_up_to_date(history)) or held_out.rose:
        return None
    if not held_out.interval or held_out.interval[1] >= trained.late - trained.early:  # too few tasks to tell
        return None
    evidence = (
        f"The training reward rose from {trained.early:.3f} to {trained.late:.3f}, but the held-out reward went "
        f"from {held_out.before:.3f} to {held_out.after:.3f}."
    )
    advice = "Train on more tasks, and on ones that are like the held-out tasks."
    if history.config["eval"]["temperature"] == 0:
        advice += " Or the model has only grown surer of what greedy decoding already found."
    return Finding(
        kind="overfitting", evidence=evidence, advice=advice, samples=_samples(list(change.replies(history.last)))
    )


def _standing_still(history: History) -> Finding | None:
    held_out = change.between(history.rl_start, history.last, history)
    if not held_out or held_out.rose or held_out.fell or not (_is_time_to_tell(history) and _is_up_to_date(history)):
        return None
    if _share(history, "groups/usable") < LITTLE_SIGNAL or Trend.of(history, "reward/mean").sign:
        return None
    # Each evaluation has the same seeds, so a model that has not changed gives the same replies.
    tasks = [task for task in history.last if task in history.rl_start]
    same = fmean(history.last[task][0].text == history.rl_start[task][0].text for task in tasks)
    trends = [Trend.of(history, metric) for metric in ("entropy/sampled", "tokens/mean")]
    is_flat = len(history.steps) >= PATIENCE and all(abs(one.late - one.early) <= 0.1 * one.early for one in trends)
    entropy = _share(history, "entropy/sampled") * _share(history, "tokens/mean")
    is_sure = entropy < SURE_REPLY or history.config["eval"]["temperature"] == 0
    if (same < 0.8 and not is_flat) or (is_sure and len(history.steps) < PATIENCE):
        return None
    with_signal = counted(sum(bool(step.get("groups/usable")) for step in history.steps), "step")
    evidence = (
        f"After {with_signal} with signal, the reward is within chance of where it was, and {same:.0%} of the "
        "held-out replies are word for word those of the start."
    )
    factor = 3 if is_sure else 10 if same < 0.3 else 30 if same < 0.9 else 100
    rate = _rate(history, factor) if history.config["trainer"]["lr"] else "trainer.lr=auto"
    samples = _samples(list(change.replies(history.last)))
    return Finding(
        kind="never_moved",
        evidence=evidence,
        advice="Raise the rate, or train for longer.",
        overrides=[rate],
        samples=samples,
    )


def _lost_ground(history: History) -> Finding | None:
    """The warm start's gain would hide it."""
    own = history.warm_start and change.between(history.rl_start, history.last, history)
    if not (own and own.fell):
        return None
    return Finding(
        kind="lost_ground",
        evidence=f"The held-out reward fell from {own.before:.3f} after the warm start to {own.after:.3f}.",
        advice="Too high a rate is the usual cause. The warm start's weights are in warm_start/model.",
        overrides=[_rate(history, REWIND_RATE)],
        samples=_samples(list(change.replies(history.last))),
    )


def _control(history: History) -> Finding | None:
    gain = change.between(history.rl_start, history.last, history)
    beyond = change.between(history.control, history.last, history)
    if not (gain and gain.rose and beyond) or beyond.rose:
        return None
    return Finding(
        kind="no_better_than_control",
        evidence=f"On shuffled rewards the run reached {beyond.before:.3f}, against its own {beyond.after:.3f}.",
        advice="The gain may not come from the reward. Train for longer, or evaluate on more tasks.",
        samples=_samples(list(change.replies(history.last))),
    )
