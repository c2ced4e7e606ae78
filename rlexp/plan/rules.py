"""The rules that turn `auto` into numbers. They are pure, and read no clock and no seed.

docs/start/settings.md states each, with the published recipes that it follows.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from statistics import fmean
from typing import Any, NamedTuple

from rlexp.core.components import Suggested
from rlexp.core.errors import UserError, counted
from rlexp.core.options import MAX_EPISODES
from rlexp.plan.autos import LIMIT, USUAL_LIMIT, WARM_START, eval_limit, source_limit
from rlexp.plan.memory import GB, Footprint, Shape
from rlexp.training.trainer import groups_for

# (parameters, rate) with all weights trained. Between two, the logarithms are interpolated.
RATES = ((135e6, 2e-5), (360e6, 1e-5), (600e6, 3e-6), (1.5e9, 1e-6))
LORA_RATE = 10
SUPERVISED_RATE = 5
LEAST_SUPERVISED_RATE = 1e-5
LARGEST_TOY_MODEL = 2e8

GPU_LIMIT = 2048
THINKING_LIMIT = 4096
GPU_THINKING_LIMIT = 8192
# A limit leaves so much above the replies that it is fitted to. A pilot leaves more, to see the model's own.
HEADROOM = 1.25
PILOT_HEADROOM = 2
LEAST_LIMIT = 16

# A CPU's work is counted in parameters × tokens. Two cores sample and train about 2e10 of them in a second.
CPU_STEP_WORK = 4e11
CPU_RUN_WORK = 2e13
CPU_EVAL_WORK = 2.4e12
LEAST_STEPS = 20
USUAL_STEPS = 100
MOST_STEPS = 1000
MOST_EPOCHS = 10
# The evaluations between the first and the last take about this share of the training's tokens.
EVAL_SHARE = 0.15
MOST_EVALUATIONS = 10

# The share of the memory that the estimate may fill. The rest is for what it misses.
MEMORY_SHARE = 0.85
GPU_PACKS = (16384, 8192, 4096, 2048, 1024)
CPU_PACKS = (1024, 512, 256)
CACHES = (32768, 16384, 8192, 4096, 2048, 1024)

# Shares of groups with signal: below the first a run needs a warm start, which ends at the second.
LITTLE_SIGNAL = 0.15
ENOUGH_SIGNAL = 0.5
# It also goes on until replies earn this share of what demonstrations do, as RL cannot find a label that is never said.
ENOUGH_REWARD = 0.4
# Groups without signal after which a warm start is chosen, and after which a run is stopped.
GROUPS_TO_WARM = 8
GROUPS_TO_STOP = 32


class DerivedValue(NamedTuple):
    value: Any
    reason: str


@dataclass(frozen=True, kw_only=True)
class TaskFacts:
    """Of one environment, from a sample of its training tasks."""

    # Infinite for an iterator.
    training: float = math.inf
    # The mean tokens of a prompt, after those that all share.
    own_prompt: float = 0
    longest_prompt: int = 0
    # The tokens of each whole demonstration.
    demonstrations: Sequence[int] = ()
    suggested: Suggested = field(default_factory=Suggested)


@dataclass(frozen=True, kw_only=True)
class Facts:
    thinks: bool
    context: int | None
    gpus: int
    hosted: bool
    # By source.
    tasks: Mapping[str, TaskFacts]
    mixed: bool
    # What the files of eval.envs suggest, by name.
    evaluated: Mapping[str, Suggested]
    # The largest set. None if services bring their own.
    held_out: int | None
    # Why no warm start can be made, if none can.
    no_warm_start: str
    # None if a service's model cannot be read here.
    shape: Shape | None
    # Without what is derived. None for a back end that keeps its own memory.
    footprint: Footprint | None

    def is_toy(self, tasks: TaskFacts) -> bool:
        return tasks.suggested.toy and self.parameters < LARGEST_TOY_MODEL and not self.thinks

    @property
    def parameters(self) -> float:
        return self.shape.parameters if self.shape else math.inf

    @property
    def only(self) -> TaskFacts:
        """Of a run that is no mix."""
        return next(iter(self.tasks.values()))

    @property
    def on_cpu(self) -> bool:
        return not self.gpus and not self.hosted


@dataclass(frozen=True, kw_only=True)
class Pilot:
    """What a few groups of training tasks showed."""

    groups: int
    with_signal: int
    rewards: Sequence[float]
    # What the demonstrations of the same tasks earn. None if there are none to imitate.
    demonstrated_reward: float | None
    # The sampled tokens of each episode, and of those that earned something.
    lengths: Sequence[int]
    rewarded_lengths: Sequence[int]
    thought: bool
    several_turns: bool

    @property
    def signal(self) -> float:
        return self.with_signal / self.groups

    @property
    def mastery(self) -> float:
        """How far the mean reward is from the worst, as a share of the way to what the demonstrations earn."""
        worst = min([0, *self.rewards])
        way = (self.demonstrated_reward or 0) - worst
        return (fmean(self.rewards or [worst]) - worst) / way if way > 0 else 1


def derive(facts: Facts, settings: Mapping[str, Any], open_keys: Collection[str]) -> dict[str, DerivedValue]:
    """A choice for each open key. `settings` has the given values and the stand-ins, by key.

    Where a pilot follows, the token limit is the pilot's, and the warm start is left open.
    """
    values = dict(settings)
    chosen: dict[str, DerivedValue] = {}
    tuned = not facts.mixed and facts.is_toy(facts.only)
    kept_by_a_toy: list[object] = [_tasks_per_step, _eval_tasks, _eval_every]
    if not values["trainer.epochs"]:
        kept_by_a_toy.append(_steps)
    for rule in (_limits, _rate, _tasks_per_step, _steps, _eval_tasks, _eval_every, _memory, _warm_start):
        found = rule(facts, values, open_keys)
        if tuned and rule in kept_by_a_toy:
            found = {key: DerivedValue(values[key], "tuned for this toy") for key in found}
        for key in found.keys() & open_keys:
            values[key] = found[key].value
        chosen |= {key: choice for key, choice in found.items() if key in open_keys}
    return chosen


def _size(parameters: float) -> str:
    if parameters == math.inf:
        return "a service's model"
    return f"{parameters / 1e9:.1f}B parameters" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M parameters"


def _clamp(value: float, least: float, most: float) -> float:
    return max(least, min(value, most))


def quantile(values: Sequence[int], share: float) -> int:
    return sorted(values)[math.ceil(share * len(values)) - 1]


def _round_up(tokens: float) -> int:
    """To 16, 24, 32, 48, 64…, so that a few replies more or less do not change it."""
    power = 2 ** math.ceil(math.log2(max(tokens, LEAST_LIMIT)))
    return power * 3 // 4 if power > LEAST_LIMIT and tokens <= power * 3 / 4 else power


# The learning rate.


def full_rate(parameters: float) -> float:
    size = _clamp(parameters, RATES[0][0], RATES[-1][0])
    (small, high), (large, low) = next(pair for pair in pairwise(RATES) if size <= pair[1][0])
    rate = high * (low / high) ** (math.log(size / small) / math.log(large / small))
    return float(f"{rate:.0e}")


def supervised_rate(parameters: float, lora: bool) -> float:
    rate = max(SUPERVISED_RATE * full_rate(parameters), LEAST_SUPERVISED_RATE)
    return _for_lora(rate) if lora else float(f"{rate:.2g}")


def _for_lora(rate: float) -> float:
    return float(f"{LORA_RATE * rate:.2g}")


def _rate(facts: Facts, values: Mapping[str, Any], _: Collection[str]) -> dict[str, DerivedValue]:
    lora = bool(values["trainer.lora_rank"])
    tasks = facts.only
    if not facts.mixed and facts.is_toy(tasks) and tasks.suggested.lr:
        rate = tasks.suggested.lr
        reason = "tuned for this toy"
    elif values["trainer.loss"] == "sft":
        rate = supervised_rate(facts.parameters, lora=False)
        reason = f"supervised, for {_size(facts.parameters)}"
    else:
        rate = full_rate(facts.parameters)
        reason = f"for {_size(facts.parameters)}"
    choice = (
        DerivedValue(_for_lora(rate), f"{reason}, times {LORA_RATE} for LoRA") if lora else DerivedValue(rate, reason)
    )
    return {"trainer.lr": choice}


# The token limit.


def widest_limit(facts: Facts, tasks: TaskFacts) -> DerivedValue:
    """Before the model has been seen to reply."""
    suggested = tasks.suggested
    if facts.is_toy(tasks) and suggested.max_tokens:
        return DerivedValue(suggested.max_tokens, "tuned for this toy")
    if suggested.max_tokens and not suggested.toy:
        limit = DerivedValue(suggested.max_tokens, "the environment's file suggests it")
    elif facts.on_cpu:
        limit = DerivedValue(USUAL_LIMIT, "the most that suits a CPU")
    else:
        limit = DerivedValue(GPU_LIMIT, "room for a worked reply")
    if facts.thinks:
        limit = max(
            limit, DerivedValue(THINKING_LIMIT if facts.on_cpu else GPU_THINKING_LIMIT, "the model thinks first")
        )
    elif tasks.demonstrations:
        ample = _round_up(PILOT_HEADROOM * max(quantile(tasks.demonstrations, 0.95), LEAST_LIMIT))
        if facts.on_cpu and ample < limit.value:
            limit = DerivedValue(ample, "ample for a long demonstration")
        limit = max(limit, limit_for_demonstrations(tasks))
    return _within_context(limit, facts, tasks)


def limit_for_demonstrations(tasks: TaskFacts) -> DerivedValue:
    long = quantile(tasks.demonstrations, 0.99)
    return DerivedValue(_round_up(HEADROOM * long), f"99% of the demonstrations take {long} tokens or fewer")


def _within_context(limit: DerivedValue, facts: Facts, tasks: TaskFacts) -> DerivedValue:
    """One long prompt must not take the room of all, and a call never runs past the context anyway."""
    room = max(facts.context - tasks.longest_prompt, facts.context // 2) if facts.context else math.inf
    return limit if limit.value <= room else DerivedValue(room, "what the context leaves")


def _limits(facts: Facts, _: Mapping[str, Any], __: Collection[str]) -> dict[str, DerivedValue]:
    limits = {source_limit(name): widest_limit(facts, tasks) for name, tasks in facts.tasks.items()}
    others = {eval_limit(name): widest_limit(facts, TaskFacts(suggested=own)) for name, own in facts.evaluated.items()}
    return {LIMIT: max(limits.values())} | limits | others


def limit_after(pilot: Pilot, facts: Facts, warms: bool) -> DerivedValue:
    """Never above the pilot's own, for which the memory was planned."""
    tasks = facts.only
    widest = widest_limit(facts, tasks)
    # Thinking grows as it is trained, and a later turn may need far more than those seen so far.
    if pilot.thought or pilot.several_turns:
        return widest
    limits = [limit_for_demonstrations(tasks)] if tasks.demonstrations else []
    by_rewarded = bool(tasks.demonstrations and pilot.rewarded_lengths)
    if not warms and (seen := pilot.rewarded_lengths if by_rewarded else pilot.lengths):
        long = quantile(seen, 0.95)
        which = "rewarded replies" if by_rewarded else "replies"
        limits.append(
            DerivedValue(_round_up(HEADROOM * long), f"95% of the pilot's {which} took {long} tokens or fewer")
        )
    limit = max(limits, default=widest)
    return limit if limit.value <= widest.value else widest


# The batch, and the run's length.


def _limit_of(name: str, values: Mapping[str, Any]) -> int:
    return values.get(source_limit(name)) or values[LIMIT]


def task_tokens(facts: Facts, values: Mapping[str, Any], episodes: int) -> float:
    """What a task with so many episodes is expected to hold."""

    def reply(name: str, tasks: TaskFacts) -> float:
        limit = _limit_of(name, values)
        return min(limit, fmean(tasks.demonstrations)) if tasks.demonstrations and not facts.thinks else limit / 2

    return fmean(tasks.own_prompt + episodes * reply(name, tasks) for name, tasks in facts.tasks.items())


def _training_tasks(facts: Facts) -> float:
    return sum(tasks.training for tasks in facts.tasks.values())


def _tasks_per_step(facts: Facts, values: Mapping[str, Any], _: Collection[str]) -> dict[str, DerivedValue]:
    size = values["trainer.group_size"]
    supervised = values["trainer.loss"] == "sft"
    if facts.hosted:
        count = values["trainer.tasks_per_step"]
        reason = "a service bills each token"
    elif supervised:
        count = demonstrations_per_step(facts)
        reason = "demonstrations, for " + ("GPUs" if facts.gpus else "a CPU")
    elif facts.gpus:
        episodes = _clamp(128 * facts.gpus, 256, 1024)
        count = episodes // size
        reason = f"{episodes:,} episodes for {counted(facts.gpus, 'GPU')}"
    else:
        tokens = task_tokens(facts, values, size)
        affordable = CPU_STEP_WORK / (facts.parameters * tokens)
        count = _clamp(2 ** round(math.log2(max(affordable, 1))), 4 if affordable >= 1 else 2, 256 // size)
        reason = f"on a CPU, at about {tokens:,.0f} new tokens a group"
    if count > _training_tasks(facts):
        count = _training_tasks(facts)
        reason = "all the training tasks"
    count = min(count, MAX_EPISODES // (size * (values["trainer.max_staleness"] + 1)))
    count = max(count, math.ceil(values["trainer.updates_per_step"] / size))
    return {"trainer.tasks_per_step": DerivedValue(int(count), reason)}


def demonstrations_per_step(facts: Facts) -> int:
    return 64 if facts.gpus else 16


def _step_tokens(facts: Facts, values: Mapping[str, Any]) -> float:
    return values["trainer.tasks_per_step"] * task_tokens(facts, values, values["trainer.group_size"])


def _steps(facts: Facts, values: Mapping[str, Any], open_keys: Collection[str]) -> dict[str, DerivedValue]:
    an_epoch = _training_tasks(facts) / values["trainer.tasks_per_step"]
    if (epochs := values["trainer.epochs"]) and "trainer.steps" in open_keys:
        if an_epoch == math.inf:
            raise UserError("trainer.epochs counts passes over the tasks, and these may be endless. Set trainer.steps.")
        steps = DerivedValue(epochs * an_epoch, f"trainer.epochs={epochs:g} over {_training_tasks(facts):,} tasks")
    else:
        if facts.hosted:
            steps = DerivedValue(USUAL_STEPS, "a service bills each token")
        elif facts.on_cpu:
            affordable = CPU_RUN_WORK / (facts.parameters * _step_tokens(facts, values))
            steps = DerivedValue(
                _clamp(5 * round(affordable / 5), LEAST_STEPS, USUAL_STEPS), "what a CPU does in good time"
            )
        elif USUAL_STEPS < an_epoch <= MOST_STEPS:
            steps = DerivedValue(an_epoch, "one pass over the tasks")
        else:
            reason = "the least that suits GPUs" if an_epoch <= USUAL_STEPS else "the most that is derived"
            steps = DerivedValue(_clamp(an_epoch, USUAL_STEPS, MOST_STEPS), reason)
        if steps.value > max(LEAST_STEPS, MOST_EPOCHS * an_epoch):
            steps = DerivedValue(max(LEAST_STEPS, MOST_EPOCHS * an_epoch), "more would only repeat so few tasks")
        if (last := max((stage["after"] for stage in values["stages"]), default=0)) >= steps.value:
            steps = DerivedValue(last + steps.value, f"{math.ceil(steps.value)} after the last stage starts")
    return {"trainer.steps": DerivedValue(math.ceil(round(steps.value, 6)), steps.reason)}


# Evaluation.


def _eval_tasks(facts: Facts, values: Mapping[str, Any], _: Collection[str]) -> dict[str, DerivedValue]:
    if facts.hosted:
        count = DerivedValue(values["eval.tasks"], "a service bills each token")
    elif facts.on_cpu:
        affordable = CPU_EVAL_WORK / (facts.parameters * task_tokens(facts, values, values["eval.samples"]))
        count = DerivedValue(int(_clamp(50 * round(affordable / 50), 50, 500)), "what a CPU samples in good time")
    else:
        count = DerivedValue(1000, "enough to show a gain of 0.03")
    if facts.held_out and facts.held_out <= count.value:
        count = DerivedValue(facts.held_out, "all that are held out")
    return {"eval.tasks": count}


def _eval_every(facts: Facts, values: Mapping[str, Any], _: Collection[str]) -> dict[str, DerivedValue]:
    steps = values["trainer.steps"]
    wanted = values["eval.tasks"]
    count = min(math.inf if wanted == "all" else wanted, facts.held_out or 1000)
    if not count:
        return {"eval.every": DerivedValue(0, "nothing is evaluated")}
    tokens = count * task_tokens(facts, values, values["eval.samples"])
    between = min(int(EVAL_SHARE * steps * _step_tokens(facts, values) / tokens), MOST_EVALUATIONS - 1)
    if values["checkpoint.best"]:  # it needs some to choose from
        between = max(between, 4)
    if values["stop.target"] is not None or values["stop.plateau"]:
        between = MOST_EVALUATIONS - 1
    if not between:
        return {"eval.every": DerivedValue(0, "only before and after, as one costs much beside the run")}
    every = math.ceil(steps / (between + 1))
    return {"eval.every": DerivedValue(every, f"{math.ceil(steps / every) + 1} evaluations in all")}


def smallest_gain(tasks: int) -> float:
    """Half of a paired change's 95% interval, if a quarter of the tasks change their verdict."""
    return 1 / math.sqrt(tasks)


# Memory.


def footprint_of(facts: Facts, values: Mapping[str, Any]) -> Footprint | None:
    if not (base := facts.footprint):
        return None
    limits = [_limit_of(name, values) for name in facts.tasks] + [one["max_tokens"] or 0 for one in values["stages"]]
    if values["trainer.loss"] == "sft":
        limits = [max(tasks.demonstrations, default=values[LIMIT]) for tasks in facts.tasks.values()]
    limits.append(base.episode_tokens - base.prompt_tokens)
    reply = min(max(limits), (facts.context or math.inf) - base.prompt_tokens)
    own_prompt = max(tasks.own_prompt for tasks in facts.tasks.values())
    held = facts.held_out or 0
    evaluated = held if values["eval.tasks"] == "all" else min(values["eval.tasks"], held)
    groups = groups_for(values["trainer.tasks_per_step"], values["trainer.adaptive"])
    step = groups * (own_prompt + values["trainer.group_size"] * reply)
    episodes = max(groups * values["trainer.group_size"], evaluated * values["eval.samples"])
    return replace(
        base,
        max_batch=min(base.max_batch, episodes),
        reply_tokens=int(reply),
        batch_tokens=int(max(step, evaluated * (own_prompt + values["eval.samples"] * reply))),
        step_tokens=int(step),
        pack_tokens=values["trainer.pack_tokens"],
        checkpointing=values["trainer.gradient_checkpointing"],
        sharded=values.get("backend.parallel") == "fsdp",
        cache_tokens=base.cache_tokens and values["sampler.cache_tokens"],
    )


def _memory(facts: Facts, values: Mapping[str, Any], open_keys: Collection[str]) -> dict[str, DerivedValue]:
    """The fastest settings that fit. If none do, the leanest, so that the refusal names what else would."""
    keys = ("backend.parallel", "trainer.gradient_checkpointing", "trainer.pack_tokens", "sampler.cache_tokens")
    if not (base := footprint_of(facts, values)):
        return {key: DerivedValue(values[key], "the back end keeps its own memory") for key in keys if key in values}
    packs = GPU_PACKS if facts.gpus else CPU_PACKS
    options: dict[str, Sequence[Any]] = {
        "backend.parallel": ("ddp", "fsdp") if base.ranks > 1 and not base.qlora else ("ddp",),
        "trainer.gradient_checkpointing": (False, True),
        "trainer.pack_tokens": packs,
        "sampler.cache_tokens": CACHES,
    }
    if facts.gpus and not base.room:
        options |= {"trainer.gradient_checkpointing": (True,), "trainer.pack_tokens": (4096,)}
    if (facts.gpus and not base.room) or base.sequence_parallel > 1:
        options["backend.parallel"] = options["backend.parallel"][-1:]
    options = {key: own if key in open_keys else (values.get(key),) for key, own in options.items()}
    candidates = [dict(zip(keys, candidate, strict=True)) for candidate in product(*options.values())]
    # Small packs leave the device idle, which costs more than computing each layer twice.
    candidates.sort(key=lambda one: one["trainer.pack_tokens"] < packs[len(packs) // 2])
    footprints = [(one, footprint_of(facts, {**values, **one}) or base) for one in candidates]
    fitting = [pair for pair in footprints if pair[1].fits(MEMORY_SHARE)]
    # Where only sampling lacks room, a slower update would gain nothing.
    least_cached = [pair for pair in footprints if pair[1].cache_tokens == footprints[-1][1].cache_tokens]
    fitting += [pair for pair in least_cached if replace(pair[1], cache_tokens=None).fits(MEMORY_SHARE)]
    best, footprint = fitting[0] if fitting else footprints[-1]
    update = sampling = "the GPUs' size is not known here; set cluster.gpu_gb"
    if footprint.room:
        update = f"the update takes about {footprint.update / GB:.1f} of {footprint.room / GB:.0f} GB"
        sampling = f"sampling takes about {footprint.sampling / GB:.1f} of {footprint.room / GB:.0f} GB"
    unknown = "" if footprint.room else update
    parallel = unknown or _whether(footprint.sharded, "a whole model on each rank")
    if base.ranks == 1:
        parallel = "there is one rank"
    elif base.sequence_parallel > 1:
        parallel = "backend.sequence_parallel needs it"
    reasons = (
        parallel,
        unknown or _whether(footprint.checkpointing, f"keeping all layers of a {footprint.row:,}-token row"),
        update,
        sampling if base.cache_tokens else "only the local sampler reads it",
    )
    return {key: DerivedValue(best[key], reason) for key, reason in zip(keys, reasons, strict=True)}


def _whether(saves: bool, what: str) -> str:
    return f"{what} {'leaves too little room' if saves else 'fits'}"


# The pilot and the warm start.


def pilot_groups(facts: Facts, values: Mapping[str, Any], open_keys: Collection[str]) -> int:
    """How many a pilot starts with: about a twentieth of the run's tokens. 0 if there is none."""
    if facts.mixed or values["trainer.loss"] == "sft" or facts.is_toy(facts.only):
        return 0
    if not {LIMIT, WARM_START} & set(open_keys):
        return 0
    size = values["trainer.group_size"]
    steps = values["trainer.steps"]
    affordable = steps * _step_tokens(facts, values) / 20 / (facts.only.own_prompt + size * values[LIMIT] / 2)
    count = min(_clamp(affordable, 4, 64 if facts.gpus else 16), steps * values["trainer.tasks_per_step"] / 4)
    return int(count) if count >= 2 else 0


def _warm_start(facts: Facts, values: Mapping[str, Any], open_keys: Collection[str]) -> dict[str, DerivedValue]:
    if WARM_START not in open_keys and values[WARM_START] and facts.no_warm_start:
        raise UserError(f"trainer.warm_start={values[WARM_START]} cannot be made: {facts.no_warm_start}. Leave it out.")
    if pilot_groups(facts, values, open_keys):
        return {}
    if not facts.mixed and facts.is_toy(facts.only):
        return {WARM_START: DerivedValue(0, "tuned for this toy")}
    return {WARM_START: DerivedValue(0, facts.no_warm_start or "the run is too short for a pilot")}


def against_warm_start(pilot: Pilot, facts: Facts, limit: int) -> str:
    """Why the pilot calls for none. Empty if it calls for one."""
    if pilot.signal >= LITTLE_SIGNAL:
        return f"{pilot.signal:.0%} of the pilot's groups have signal"
    if facts.no_warm_start:
        return facts.no_warm_start
    if pilot.thought:
        return "the model thinks first, and the demonstrations would teach it not to"
    if pilot.demonstrated_reward is None:
        return "the demonstrations cannot be scored as replies to the agent's prompts"
    if pilot.mastery >= 0.5 or pilot.demonstrated_reward <= min(pilot.rewards, default=0):
        return "the demonstrations earn little more than the model's replies"
    if quantile(facts.only.demonstrations or [limit + 1], 0.5) > limit:
        return "most demonstrations do not fit the token limit"
    return ""


def most_warm_steps(facts: Facts, values: Mapping[str, Any]) -> int:
    """About as much work as the run's RL, and no more than a few passes over the demonstrations."""
    batch = demonstrations_per_step(facts)
    affordable = values["trainer.steps"] * _step_tokens(facts, values) / (batch * task_tokens(facts, values, 1))
    return int(_clamp(min(affordable, MOST_EPOCHS * facts.only.training / batch), LEAST_STEPS, USUAL_STEPS))


def is_warm(probe: Pilot) -> bool:
    """Whether a warm start has done its part."""
    return (probe.signal >= ENOUGH_SIGNAL and probe.mastery >= ENOUGH_REWARD) or probe.mastery >= 2 * ENOUGH_REWARD
