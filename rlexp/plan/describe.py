"""What a run is about to do, in words."""

import json
import math
import textwrap
from collections.abc import Collection, Iterator, Mapping

from rlexp.config.build import with_defaults
from rlexp.config.tree import flatten
from rlexp.core.errors import shorten
from rlexp.core.placement import devices
from rlexp.models.chat import AS_TEXT
from rlexp.plan.autos import LIMIT, WARM_START
from rlexp.plan.memory import GB
from rlexp.plan.placement import Placement
from rlexp.plan.plan import Plan
from rlexp.plan.rules import DerivedValue, smallest_gain
from rlexp.plan.settings import PER_COMMAND, Settings
from rlexp.rollout.mix import shares_of
from rlexp.rollout.source_spec import SourceSpec
from rlexp.rollout.sources import Source
from rlexp.runs.trained_on import unseen

WIDTH = 110
PROMPT_LINES = 16
# Fewer held-out tasks than this cannot show a gain of 0.1.
FEW_HELD_OUT = 100
# They only describe an environment.
DESCRIPTIVE = ("env.card", "env.suggested", "env.alias")


def headline(plan: Plan) -> str:
    settings = plan.now
    reason = plan.placement.reason
    trainer = settings.trainer
    kind = "QLoRA" if trainer.qlora else "LoRA"
    weights = f"{kind} of rank {trainer.lora_rank}" if trainer.lora_rank else "all weights"
    each = "demonstrations" if trainer.is_supervised else f"tasks × {trainer.group_size} episodes"
    more = f" to {trainer.groups_per_step}" if trainer.groups_per_step > trainer.tasks_per_step else ""
    return (
        f"{settings.model.name} ({weights}) on {_sources(settings)}: {trainer.steps} steps of "
        f"{trainer.tasks_per_step}{more} {each}, "
        f"with the {plan.placement.sampler.label or settings.tree['sampler']['type']} sampler"
        + (f", as {reason}" if reason else "")
    )


def _sources(settings: Settings) -> str:
    if not settings.run.sources:
        return settings.name
    return ", ".join(f"{name} ({share:.0%})" for name, share in _shares(settings).items())


def _shares(settings: Settings) -> dict[str, float]:
    sources = [Source(name=spec.name, **spec.weights) for spec in settings.sources]
    shares = shares_of(sources)
    return {source.name: shares.get(source, 0) for source in sources}


def planned_choices(plan: Plan) -> dict[str, DerivedValue]:
    """For a command that runs no pilot."""
    left = {
        LIMIT: DerivedValue(f"≤ {plan.settings.sampler.max_tokens}", "a pilot settles it before step 1"),
        WARM_START: DerivedValue("auto", plan.facts.no_warm_start or "if that pilot finds next to no signal"),
    }
    return plan.choices | {key: left[key] for key in left if key in plan.for_pilot}


def describe_plan(plan: Plan) -> str:
    settings = plan.settings
    return "".join(
        [
            _chosen(plan),
            describe_choices(planned_choices(plan)),
            describe_tasks(plan),
            describe_placement(settings, plan.placement),
            *(_first_task(plan, spec) for spec in settings.local_sources),
        ]
    )


def _chosen(plan: Plan) -> str:
    words = "  ".join(chosen(plan.settings, plan.choices))
    lines = textwrap.wrap(words, WIDTH, break_long_words=False, break_on_hyphens=False)
    return "Chosen (--cfg job has every key):\n" + "".join(f"  {line}\n" for line in lines)


def chosen(settings: Settings, derived: Collection[str]) -> list[str]:
    """Each group's choice, and each option that is neither derived nor its schema's default."""
    tree = settings.tree
    usual = {group: with_defaults(schema, {}) for group, schema in settings.schemas.items()}
    defaults = dict(flatten(usual.pop("") | usual))
    passed_over = (*DESCRIPTIVE, *PER_COMMAND, *derived, "command", "model.name", "sources.")
    words = [f"{group}={tree[group].get('alias') or tree[group]['type']}" for group in ("env", "reward", "agent")]
    words.append(f"trainer={tree['trainer']['type']}")
    for key, value in flatten(tree):
        if defaults.get(key, ()) != value and not key.startswith(passed_over) and not key.endswith(".type"):
            shown = [entry["name"] for entry in value] if key == "eval.envs" else value
            text = shown if isinstance(shown, str) and shown.isprintable() else json.dumps(shown, ensure_ascii=False)
            words.append(f"{key}={shorten(text, 80)}")
    return words


def describe_choices(choices: Mapping[str, DerivedValue], title: str = "Derived") -> str:
    if not choices:
        return ""
    shown = {key: json.dumps(choice.value, ensure_ascii=False).strip('"') for key, choice in choices.items()}
    left = {key: f"{key} = {value}" for key, value in shown.items()}
    width = max(map(len, left.values()))
    return f"{title}:\n" + "".join(f"  {left[key]:<{width}}  {choice.reason}\n" for key, choice in choices.items())


def describe_tasks(plan: Plan) -> str:
    return "Tasks:\n" + "".join(f"  {line}\n" for line in _task_lines(plan))


def _task_lines(plan: Plan) -> Iterator[str]:
    settings = plan.settings
    for name, share in _shares(settings).items():
        drawn = round(share * settings.draws)
        draws = f"draws {'about ' * settings.trainer.adaptive}{drawn:,}"
        count = plan.facts.tasks[name].training
        if count == math.inf:
            yield f"{name}: the run {draws} training tasks, from a stream that has no known end."
        else:
            seen = f"{100 * drawn / count:.3g}% of them" if drawn <= count else f"each about {drawn / count:.1f} times"
            yield f"{name}: {count:,} training tasks. The run {draws}: {seen}."
    used = {one.name: len(one.tasks) for one in plan.evaluations}
    for name, held_out in plan.tasks.evaluable.items():
        available = len(unseen(held_out, plan.tasks.seen))
        count = used.get(name, 0)
        yield f"{name}: {available:,} held-out tasks. Each evaluation uses {count:,}."
        if 0 < count < FEW_HELD_OUT:
            fix = "Raise eval.tasks" if count < available else "Hold out more, as with env.holdout or env.eval_path"
            yield f"  That is too few to show a gain below about {smallest_gain(count):.2f}. {fix}."


def describe_pilot(figures: Mapping[str, float], warms: bool) -> str:
    text = f"Pilot: {figures['with_signal']} of {figures['groups']} groups have signal"
    if "reward" in figures:
        text += f", and the mean reward is {figures['reward']:.3f}"
    if "forecast_seconds" not in figures:
        return f"{text}."
    minutes = figures["forecast_seconds"] / 60
    time = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{max(1, round(minutes))} min"
    disk = f", and {max(0.1, figures['forecast_bytes'] / GB):.1f} GB of disk" if figures["forecast_bytes"] else ""
    after = " after the warm start" if warms else ""
    return f"{text}. The run should take about {time}{after}{disk}."


def describe_placement(settings: Settings, placement: Placement) -> str:
    tree = settings.tree
    gpus = placement.learner_gpus
    workers = settings.runtime.workers
    ranks = "1 rank" if placement.ranks == 1 else f"{placement.ranks} ranks ({tree['backend'].get('parallel', 'ddp')})"
    rows = {
        "learner": f"{ranks} on {devices(0, gpus)}",
        "sampler": placement.sampler.where(gpus),
        "episodes": {0: "in the driver", None: "in a worker on each node"}.get(workers, f"in {workers} workers"),
    }
    if settings.backend.sampler:
        where = f"on {devices(0, gpus)}" if gpus else "elsewhere"
        rows |= dict.fromkeys(("learner", "sampler"), f"that of backend={tree['backend']['type']}, {where}")
    if isolated := [spec.name for spec in settings.sources if spec.is_isolated]:
        rows["isolated"] = f"{', '.join(isolated)}, each in a process of its own"
    lines = "".join(f"  {part:<9} {place}\n" for part, place in rows.items())
    return f"Placement, under runtime={tree['runtime']['type']}:\n{lines}"


def _first_task(plan: Plan, spec: SourceSpec) -> str:
    chat = plan.chat
    task = next(plan.tasks.training[spec.name].training())
    prompt = chat.render(task.messages).replace(AS_TEXT, "")
    plain = spec.has_plain_agent and not (spec.env.defines("open") or spec.env.tools or spec.env.mcp)
    form = "as the model sees it" if plain else "before the agent adds any tools or text of its own"
    whose = f" of {spec.name}" if spec.place else ""
    return (
        f"The first task{whose}, {task.id}, {form} ({len(chat.encode(prompt))} tokens; "
        f"the context holds {chat.context or 'any number'}):\n\n{_abridged(prompt)}\n"
    )


def _abridged(prompt: str) -> str:
    """Its start and its end, as they would fill a terminal's lines."""
    pieces = [
        line[start : start + WIDTH] for line in prompt.splitlines(keepends=True) for start in range(0, len(line), WIDTH)
    ]
    if len(pieces) <= PROMPT_LINES:
        return prompt
    head = "".join(pieces[: PROMPT_LINES // 2 - 1])
    tail = "".join(pieces[-PROMPT_LINES // 2 :])
    left_out = len(prompt) - len(head) - len(tail)
    return f"{head.rstrip()}\n[… {left_out:,} characters; `rlexp rollout` shows a whole episode …]\n{tail}"
