"""The pilot: a few groups before step 1, which settle the token limit and show whether the run can learn."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from statistics import fmean

from rlexp.core.errors import shorten
from rlexp.core.models import Learner
from rlexp.core.options import AUTO
from rlexp.core.records import Group, Row, trajectories
from rlexp.core.waiting import deadline
from rlexp.jobs.train.pilot_tasks import PilotTasks
from rlexp.plan import rules
from rlexp.plan.autos import LIMIT, WARM_START
from rlexp.plan.plan import Plan
from rlexp.plan.rules import DerivedValue, Pilot
from rlexp.plan.settings import Settings
from rlexp.rollout import diagnostics
from rlexp.rollout.metrics import episodes_of
from rlexp.rollout.runner import CUT_OFF, Runs

# Of each reply that the learner is timed on.
TIMED_TOKENS = 64
OpenRunner = Callable[[Settings], AbstractAsyncContextManager[Runs]]


@dataclass(kw_only=True)
class PilotOutcome:
    plan: Plan
    groups: list[Group] = field(default_factory=list)
    # For summary.json.
    figures: dict[str, float] = field(default_factory=dict)
    warms: bool = False
    # Why the run cannot learn, and what to do.
    obstacle: str = ""


async def run_pilot(plan: Plan, probe: PilotTasks, open_runner: OpenRunner, learner: Learner) -> PilotOutcome:
    settings = plan.settings
    trainer = settings.trainer
    limit = settings.sampler.max_tokens
    print(f"Pilot: sampling training tasks, {probe.size} times each, with up to {limit:,} tokens…", flush=True)
    groups: list[Group] = []
    seconds = 0.0
    wanted = plan.pilot_groups
    async with open_runner(settings) as runner:
        while len(groups) < wanted:
            started = time.perf_counter()
            groups += await probe.sample(runner, range(len(groups), wanted))
            seconds += time.perf_counter() - started
            pilot = await probe.read(groups)
            wanted = _groups_wanted(plan, pilot)
    choices = plan.siblings.agree(settings.tree, "pilot", _choices(plan, pilot))
    warms = bool(choices[WARM_START].value if WARM_START in choices else trainer.warm_start)
    outcome = PilotOutcome(plan=plan.deciding(choices), groups=groups, warms=warms)
    outcome.figures = {"groups": pilot.groups, "with_signal": pilot.with_signal, "seconds": round(seconds, 1)}
    if not pilot.rewards and not any(episode.cut_off for episode in episodes_of(groups)):
        causes = diagnostics.warnings(groups, diagnostics.TokenLimit(limit)).values()
        outcome.obstacle = f"No episode of the pilot could be scored. {' '.join(causes)}"
    elif not (warms or pilot.with_signal) and _would_stall(settings):
        cause = await _cause(plan, pilot, groups, probe, open_runner)
        outcome.obstacle = f"Rewards differ in none of the pilot's {pilot.groups} groups, so RL has no signal. {cause}"
    else:
        forecast = await _forecast(outcome.plan, pilot, groups, seconds, learner, warms)
        outcome.figures["forecast_seconds"] = round(forecast)
    if pilot.rewards:
        outcome.figures["reward"] = fmean(pilot.rewards)
    outcome.figures["forecast_bytes"] = outcome.plan.disk_needed(warms)
    return outcome


def _would_stall(settings: Settings) -> bool:
    """Whether the run would go without signal until it is stopped. A curriculum may yet bring other tasks."""
    trainer = settings.trainer
    needs_differences = trainer.compares and not trainer.has_teacher and not settings.env.defines("adapt")
    return needs_differences and trainer.steps >= trainer.no_signal_patience


def _groups_wanted(plan: Plan, pilot: Pilot) -> int:
    """A warm start or a stop takes more evidence than going on does."""
    trainer = plan.settings.trainer
    if trainer.warm_start or pilot.signal >= rules.LITTLE_SIGNAL:
        return pilot.groups
    if _calls_for_warm_start(plan, pilot):
        return min(rules.GROUPS_TO_WARM, plan.settings.draws)
    if pilot.with_signal or not _would_stall(plan.settings):
        return pilot.groups
    return min(2 * pilot.groups, rules.GROUPS_TO_STOP)


def _against_warm_start(plan: Plan, pilot: Pilot) -> str:
    return rules.against_warm_start(pilot, plan.facts, plan.settings.sampler.max_tokens)


def _calls_for_warm_start(plan: Plan, pilot: Pilot) -> bool:
    return WARM_START in plan.for_pilot and not _against_warm_start(plan, pilot)


def _choices(plan: Plan, pilot: Pilot) -> dict[str, DerivedValue]:
    warms = _calls_for_warm_start(plan, pilot)
    choices = {
        LIMIT: rules.limit_after(pilot, plan.facts, warms or bool(plan.settings.trainer.warm_start)),
        WARM_START: DerivedValue(AUTO, "supervised steps until groups have signal")
        if warms
        else DerivedValue(0, _against_warm_start(plan, pilot)),
    }
    return {key: choice for key, choice in choices.items() if key in plan.for_pilot}


async def _cause(plan: Plan, pilot: Pilot, groups: list[Group], probe: PilotTasks, runs: OpenRunner) -> str:
    settings = plan.settings
    facts = plan.facts
    episodes = episodes_of(groups)
    limit = settings.sampler.max_tokens
    if any(episode.score and episode.score.right for episode in episodes):
        return diagnostics.advice(groups, diagnostics.TokenLimit(limit))
    cut = sum(episode.ending == CUT_OFF for episode in episodes)
    wider = rules.widest_limit(replace(facts, thinks=facts.thinks or pilot.thought), facts.only).value
    if cut and wider > limit:  # a higher limit is advised only once it has been seen to work
        async with runs(settings.with_values({LIMIT: wider})) as runner:
            again = await probe.sample(runner, range(min(pilot.groups, rules.GROUPS_TO_WARM)))
        if (roomier := await probe.read(again)).with_signal:
            return (
                f"{cut} of {len(episodes)} replies were cut off at {limit} tokens. With sampler.max_tokens={wider}, "
                f"{roomier.with_signal} of {roomier.groups} groups have signal. Set that."
            )
        episodes = episodes_of(again)
        limit = wider
        cut = sum(episode.ending == CUT_OFF for episode in episodes)
    scored = [(episode, episode.score) for episode in episodes if episode.score]
    shown, score = min(scored, key=lambda pair: pair[0].cut_off) if scored else (episodes[0], None)
    verdict = shorten(score.reason if score else shown.error, 120)
    seen = f"One reply was {shorten(shown.response, 100)!r}" + (f", and its verdict was {verdict!r}" if verdict else "")
    if isinstance(reference := settings.env.reference(shown.task), str) and reference not in verdict:
        seen += f". Its reference is {shorten(reference, 100)!r}"
    if pilot.demonstrated_reward is not None and pilot.demonstrated_reward <= max(pilot.rewards, default=0):
        seen = f"{seen}. A demonstration earns only {pilot.demonstrated_reward:g} too, so check the reward"
    if facts.only.demonstrations and not rules.against_warm_start(pilot, replace(facts, no_warm_start=""), limit):
        fix = "Run trainer=sft first, and name that run in model.name"
        fix = fix if facts.no_warm_start else "Leave out trainer.warm_start=0, so that the run first teaches it"
        return f"The model never replies as the demonstrations do, though they fit the limit. {seen}. {fix}."
    if cut > len(episodes) / 2 and not plan.demonstrations_fit:
        fix = f"Raise sampler.max_tokens above {limit}, ask for a shorter reply, or use a stronger model"
        return f"{cut} of {len(episodes)} replies were still going at {limit} tokens. {seen}. {fix}."
    if not cut and any(episode.cut_off for episode in episodes):
        return diagnostics.advice(groups, diagnostics.TokenLimit(limit))
    return (
        f"No reply is right, and more tokens would not help. {seen}. If it is right in another form, use a reward "
        "that reads that form, such as env.verifier=math, or show the form with env.examples=4. Otherwise use a "
        "stronger model or easier tasks, or give partial credit."
    )


async def _forecast(
    plan: Plan, pilot: Pilot, groups: list[Group], seconds: float, learner: Learner, warms: bool
) -> float:
    """The seconds of RL and its evaluations, from the pilot's pace and the learner's on one of its groups."""
    settings = plan.settings
    tasks = plan.facts.only
    trainer = settings.trainer
    options = settings.run.eval
    limit = settings.sampler.max_tokens
    episodes = episodes_of(groups)
    sampled = pilot.groups * tasks.own_prompt + sum(pilot.lengths)
    reply = fmean(tasks.demonstrations) if warms else sum(min(n, limit) for n in pilot.lengths) / len(episodes)
    evaluations = 1 + math.ceil(trainer.steps / (options.every or trainer.steps))
    evaluated = evaluations * min(options.count or math.inf, plan.facts.held_out or 0) if options.tasks else 0
    trained = settings.draws * (tasks.own_prompt + trainer.group_size * reply)
    to_sample = trained + evaluated * (tasks.own_prompt + options.samples * reply)
    passes = trainer.passes * (3 + trainer.gradient_checkpointing)  # a backward pass takes about two forward ones
    updating = (
        trained * max(pilot.signal, rules.ENOUGH_SIGNAL) * passes * await _forward_pace(groups, settings, learner)
    )
    return to_sample * seconds / max(sampled, 1) + updating


async def _forward_pace(groups: list[Group], settings: Settings, learner: Learner) -> float:
    """Seconds a token."""
    chains = next((own for group in groups if (own := [c for e in group.episodes for c in trajectories(e)])), [])
    rows = []
    for chain in chains:
        prompt = len(chain.calls[0].prompt_ids)
        rows.append(Row(ids=chain.ids, positions=list(range(prompt, len(chain.ids)))[:TIMED_TOKENS]))
    if not rows:
        return 0
    started = time.perf_counter()
    async with deadline(settings.backend.timeout, "Timing the learner", "backend.timeout"):
        await learner.logprobs(rows)
    return (time.perf_counter() - started) / (rows[0].positions[0] + sum(len(row.positions) for row in rows))
