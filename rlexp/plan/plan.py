"""A training run's plan: every `auto` a number, and every part placed. `dry_run` and `preflight` read it too."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rlexp.config.tree import flatten
from rlexp.models.chat import ChatFormat
from rlexp.plan import memory, rules
from rlexp.plan.autos import LIMIT, WARM_START, source_limit
from rlexp.plan.facts import gather_facts, without_unpaid
from rlexp.plan.placement import Placement
from rlexp.plan.rules import DerivedValue, Facts
from rlexp.plan.settings import Settings
from rlexp.plan.siblings import ALONE, Siblings
from rlexp.plan.tasks import RunTasks
from rlexp.rollout.diagnostics import TokenLimit
from rlexp.rollout.evaluation import Evaluation
from rlexp.rollout.opening import OpenSource
from rlexp.training.backend import Job

log = logging.getLogger(__name__)

# The share of the demonstrations that a sound limit lets through.
FITTING_SHARE = 0.9


@dataclass(frozen=True, kw_only=True)
class Plan:
    # With every choice filled in.
    settings: Settings
    placement: Placement
    chat: ChatFormat
    # Empty for a preflight that could not read them.
    tasks: RunTasks
    facts: Facts
    choices: dict[str, DerivedValue]
    # The keys that a pilot is still to decide, and the groups that it starts with.
    for_pilot: frozenset[str]
    pilot_groups: int
    siblings: Siblings
    # The steps that are done, which say what stage the run is in.
    step: int = 0

    @cached_property
    def now(self) -> Settings:
        return self.settings.at(self.step)

    @property
    def evaluations(self) -> list[Evaluation]:
        """The source's own says so if its demonstrations fit the limit."""
        return [replace(one, limit=self._with_fit(one.limit)) for one in self.tasks.evaluations(self.now.specs)]

    def _with_fit(self, limit: TokenLimit) -> TokenLimit:
        return limit._replace(fits_demonstrations=limit.key == LIMIT and self.demonstrations_fit)

    @property
    def limit(self) -> TokenLimit:
        """Of a training reply."""
        if self.facts.mixed:
            return TokenLimit(0, "sources.NAME.max_tokens where the metric sources/NAME/truncated is high")
        return self._with_fit(TokenLimit(self.now.sampler.max_tokens))

    @property
    def job(self) -> Job:
        """The learner's piece."""
        is_exact = self.placement.sampler.exact and not self.now.serves  # a service may sample elsewhere
        job = replace(self.now.job, off_policy=self.now.trainer.max_staleness > 0 or not is_exact)
        if not (footprint := self.footprint):
            return job
        longest = None if self.step else (footprint.prompt_tokens, footprint.reply_tokens)
        return replace(
            job,
            longest=longest,
            kept_tokens=footprint.kept_tokens,
            spare_bytes=footprint.spare_bytes,
            state_bytes=footprint.state_bytes,
        )

    async def check_tasks(self) -> None:
        """Derived settings may use more tasks than their stand-ins did."""
        await self.tasks.check(self.now.specs, self.now.draws)

    @property
    def values(self) -> dict[str, Any]:
        return values_of(self.settings)

    @property
    def footprint(self) -> memory.Footprint | None:
        return rules.footprint_of(self.facts, self.values)

    @property
    def demonstrations_fit(self) -> bool:
        """If they do, a reply that is cut off was no answer in the wanted form."""
        if self.facts.mixed or self.facts.thinks or not (lengths := self.facts.only.demonstrations):
            return False
        return rules.quantile(lengths, FITTING_SHARE) <= self.settings.sampler.max_tokens

    def check_memory(self) -> str:
        return memory.check_memory(footprint) if (footprint := self.footprint) else ""

    def disk_needed(self, warm_start: bool) -> float:
        trainer = self.settings.trainer
        options = self.settings.run.checkpoint
        if not self.facts.shape or self.facts.hosted:
            return 0
        written = -(-trainer.steps // (options.every or trainer.steps))
        # One more than is kept is there while it is written.
        kept = written if options.keep == "all" else min(written, options.keep + 1 + (options.best is not False))
        return memory.disk_needed(self.facts.shape, trainer.lora_rank, kept, warm_start)

    def deciding(self, choices: Mapping[str, DerivedValue]) -> "Plan":
        """With what the pilot has decided."""
        settings = self.settings.with_values({key: choice.value for key, choice in choices.items()})
        return replace(self, settings=settings, choices=self.choices | dict(choices), for_pilot=frozenset())


def values_of(settings: Settings) -> dict[str, Any]:
    """By key. They are typed, which those of the tree need not be."""
    groups = {name: getattr(settings, name).model_dump() for name in ("trainer", "sampler", "backend")}
    limits = {source_limit(source.name): source.share.max_tokens for source in settings.sources if source.share}
    return dict(flatten(settings.run.model_dump(exclude={"sources"}) | groups)) | limits


async def read_tasks(settings: Settings, opened: dict[str, OpenSource], may_open: bool = False) -> RunTasks:
    """With all that can be checked before anything is derived. `may_open` opens an episode of each source."""
    tasks = RunTasks.for_training(settings.specs, settings.run, settings.model.name)
    await tasks.check(settings.specs, settings.draws)
    await tasks.check_agents(settings.specs, opened, may_open)
    return tasks


async def make_plan(
    settings: Settings,
    placement: Placement,
    chat: ChatFormat,
    tasks: RunTasks | None,
    opened: dict[str, OpenSource],
    siblings: Siblings = ALONE,
    step: int = 0,
) -> Plan:
    facts = gather_facts(settings, tasks, placement, chat)
    calls_no_judge = settings.run.dry_run and settings.run.models
    if tasks and not calls_no_judge and {LIMIT, WARM_START} & settings.open:
        facts = await without_unpaid(facts, settings.sources, tasks, opened, chat)
    choices = _choose(settings, facts, siblings)
    derived = settings.with_values({key: choice.value for key, choice in choices.items()})
    groups = rules.pilot_groups(facts, values_of(derived), settings.open)
    _warn_of_short_limits(derived, facts, settings.open)
    plan = Plan(
        settings=derived,
        placement=placement.with_options_of(derived.at(step).sampler),
        chat=chat,
        tasks=tasks or RunTasks(settings.run.seed, set()),
        facts=facts,
        choices=choices,
        for_pilot=frozenset({LIMIT, WARM_START} & settings.open if groups else ()),
        pilot_groups=groups,
        siblings=siblings,
        step=step,
    )
    if (footprint := plan.footprint) and (share := footprint.server_share):  # not saved, as it follows the machine
        plan = replace(plan, placement=replace(plan.placement, sampler=plan.placement.sampler.taking(share)))
    if tasks:
        await plan.check_tasks()
    return plan


def _choose(settings: Settings, facts: Facts, siblings: Siblings) -> dict[str, DerivedValue]:
    open_keys = settings.open
    values = values_of(settings)
    choices = rules.derive(facts, values, open_keys)
    if "eval.tasks" in choices:  # a sweep ranks all its arms on the same held-out tasks
        held_out = {key: settings.tree[key] for key in ("env", "sources")}
        shared = siblings.agree(held_out, "eval", {"eval.tasks": choices["eval.tasks"]})
        choices |= shared | rules.derive(
            facts, values | {"eval.tasks": shared["eval.tasks"].value}, open_keys - {*shared}
        )
    choices = siblings.agree(settings.tree, "rules", choices)
    if settings.trainer.epochs and "trainer.steps" not in open_keys and not settings.run.resume:
        log.warning("trainer.epochs has no effect beside trainer.steps=%d. Set that to auto.", settings.trainer.steps)
    return choices


def _warn_of_short_limits(settings: Settings, facts: Facts, derived: frozenset[str]) -> None:
    if settings.trainer.is_supervised or settings.run.resume:
        return
    for source in settings.sources:
        key = source_limit(source.name) if settings.run.sources else LIMIT
        limit = source.sampler.max_tokens
        lengths = facts.tasks[source.name].demonstrations
        if key not in derived and lengths and rules.quantile(lengths, FITTING_SHARE) > limit:
            too_long = sum(length > limit for length in lengths)
            log.warning(
                "%d of %d demonstrations do not fit in %s=%d, so their tasks can hardly earn a reward. "
                "Raise it, or leave it out.",
                *(too_long, len(lengths), key, limit),
            )
