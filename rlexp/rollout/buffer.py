"""Between sampling and training: it keeps groups in flight, and hands out each source's share of the fresh ones.

With `max_staleness` N, N + 1 steps' worth of groups are under way, so each has a step that it can still join.
A step takes the oldest that are ready. It passes over a slow group freely, until that would cost some group its
last chance. Then it waits, unless the run may still give that group up: always dropping slow groups would
train on short replies only.
"""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from rlexp.core.errors import Fault
from rlexp.core.records import Fate, Group
from rlexp.rollout.mix import SLACK, Mix, Quotas
from rlexp.rollout.sources import PendingGroup, Source

log = logging.getLogger(__name__)

# After so long, a step says which services it waits for.
QUIET_SECONDS = 30
Picks = dict[Source, list[PendingGroup]]


@dataclass(frozen=True, kw_only=True)
class Limits:
    groups: int
    # The most that adaptive sampling may add to them.
    extra_groups: int = 0
    max_staleness: int = 0
    max_stale_share: float = 0
    refills: int = 0


@dataclass
class Batch:
    groups: list[Group] = field(default_factory=list)
    # These had no signal, and fresh ones took their place.
    replaced: list[Group] = field(default_factory=list)
    stale: list[Group] = field(default_factory=list)
    # Of `groups`, in steps.
    ages: list[int] = field(default_factory=list)
    # For each source, whether the step went on without waiting for it.
    late: dict[str, bool] = field(default_factory=dict)

    @property
    def all(self) -> list[Group]:
        return self.groups + self.replaced + self.stale


@dataclass
class Buffer:
    # It may give more as services join.
    sources: Callable[[], Sequence[Source]]
    # A feed sets it whenever it has news.
    landed: asyncio.Event
    mix: Mix
    limits: Limits
    has_signal: Callable[[Group], bool]
    # The most whole groups' worth of episodes that a step has skipped.
    saved_groups: int = 0
    _taken: int = 0
    _given_up: int = 0

    @property
    def _groups(self) -> int:
        """It never falls, so no group that is under way loses its place."""
        return self.limits.groups + min(self.saved_groups, self.limits.extra_groups)

    async def take(self, version: int) -> Batch:
        """One step's groups, for the weights of `version`. If it is interrupted, none is consumed."""
        kept: Picks = defaultdict(list)
        replaced: Picks = defaultdict(list)
        for refills_left in range(self.limits.refills, -1, -1):
            plan, picks = await self._next(version, kept, replaced)
            for source, pending_groups in picks.items():
                for pending in pending_groups:
                    idle = refills_left and not self.has_signal(source.group(pending))
                    (replaced if idle else kept)[source].append(pending)
            if sum(map(len, kept.values())) >= self._groups:
                break
        sources = self.sources()
        stale = {
            source: [f for f in source.pending_groups if f.done and self._is_spent(source, f, version)]
            for source in sources
        }
        stale = {source: [f for f in own if f not in kept[source] + replaced[source]] for source, own in stale.items()}
        batch = Batch(_fated(kept, "unused"), _fated(replaced, "no_signal"), _fated(stale, "stale"))
        # After a roll-back, a service's group may come from weights that were further on.
        batch.ages = [abs(version - pending.version) for own in kept.values() for pending in own if pending.scored]
        batch.late = {source.name: self.mix.is_late(source) for source in sources}
        for source in sources:
            source.consume(kept[source] + replaced[source] + stale[source])
        self.mix.settle(plan.rates, plan.quotas, bound=len(sources))
        taken = batch.groups + batch.replaced
        self._taken += len(taken)
        saved = math.fsum(one.skipped / (one.skipped + len(one.episodes)) for one in taken if one.skipped)
        self.saved_groups = max(self.saved_groups, math.floor(saved + SLACK))
        return batch

    def start_ahead(self, version: int) -> None:
        """Sets the next step's groups going, as `take` would."""
        sources = self.sources()
        for source, quota in self.mix.plan(sources, self._groups, dict.fromkeys(sources, 0)).quotas.items():
            source.top_up(quota - len(source.pending_groups), version)

    async def close(self) -> list[Group]:
        return [group for source in self.sources() for group in await source.close()]

    async def _next(self, version: int, kept: Picks, replaced: Picks) -> tuple[Quotas, Picks]:
        """What each source still owes the step."""
        now = asyncio.get_running_loop().time
        due = now() + self.mix.settings.timeout
        tell = now() + QUIET_SECONDS
        while True:
            self.landed.clear()
            free = {source: _collected(source, {*kept[source], *replaced[source]}) for source in self.sources()}
            ready = {source: [f for f in self._live(source, own, version) if f.done] for source, own in free.items()}
            plan = self.mix.plan(list(free), self._groups, {f: len(kept[f]) + len(ready[f]) for f in free})
            needs = {source: max(0, plan.quotas[source] - len(kept[source])) for source in free}
            short = [source for source in free if not self._serve(source, free[source], needs[source], plan, version)]
            if plan.rates and not short:
                return plan, {source: ready[source][: needs[source]] for source in free}
            able = any(source not in short and (ready[source] or not self.mix.is_away(source)) for source in plan.rates)
            idle = [source.name for source in short if all(pending.done for pending in source.pending_groups)]
            if idle and now() >= tell:
                log.warning("The step is waiting for groups from %s (mix.patience, mix.timeout).", ", ".join(idle))
                tell = math.inf
            await self._wait(min(self.mix.watch(short, able), tell - now() if idle else math.inf), short, due)

    def _serve(self, source: Source, free: list[PendingGroup], need: int, plan: Quotas, version: int) -> bool:
        """Keeps enough of its groups under way. Returns whether the step can have those that it needs."""
        if self.mix.is_away(source) and sum(f.done for f in self._live(source, free, version)) >= need:
            source.top_up(int(len(free) == need), version)  # one at a time shows when it is back
            return True
        each_step = math.floor(plan.rates.get(source, 0) + SLACK)
        known = len(source.pending_groups)
        source.top_up(self.limits.max_staleness * each_step + need - len(self._live(source, free, version)), version)
        live = self._live(source, free + source.pending_groups[known:], version)
        ready = [pending for pending in live if pending.done][:need]
        return len(ready) == need and self._may_pass_over([f for f in live if f not in ready], each_step, version)

    async def _wait(self, seconds: float, short: list[Source], due: float) -> None:
        # Episodes have deadlines of their own, but those of a source that is away may fail one after another for ever.
        if all(pending.done for source in short if not self.mix.is_away(source) for pending in source.pending_groups):
            if (left := due - asyncio.get_running_loop().time()) <= 0:
                raise Fault(
                    f"A step waited {self.mix.settings.timeout:g} s for fresh groups from "
                    f"{', '.join(source.name for source in short) or 'any service'}. Start the services and read their "
                    "logs, or raise mix.timeout or trainer.max_staleness."
                )
            seconds = min(seconds, left)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds if seconds < math.inf else None):
                await self.landed.wait()

    def _live(self, source: Source, pending_groups: list[PendingGroup], version: int) -> list[PendingGroup]:
        """Those that a step may still take, the oldest first."""
        live = [
            pending
            for pending in pending_groups
            if not pending.given_up and not self._is_spent(source, pending, version)
        ]
        return sorted(live, key=lambda pending: (pending.version, pending.number))

    def _is_spent(self, source: Source, pending: PendingGroup, version: int) -> bool:
        failed = pending.done and not pending.scored and self.mix.is_late(source)
        return failed or self._steps_left(pending, version) < 0

    def _may_pass_over(self, others: list[PendingGroup], each_step: int, version: int) -> bool:
        """Gives up the running groups that no later step would have room for, if the run's allowance covers them."""
        # In order of age, the group at place i would be trained 1 + i // each_step steps from now.
        late = max((i + 1 - self._steps_left(f, version) * each_step for i, f in enumerate(others)), default=0)
        slowest = [pending for pending in others if not pending.done][: max(0, late)]
        share = self.limits.max_stale_share
        if slowest and (not share or self._given_up + len(slowest) > 1 + share * (self._taken + len(others))):
            return False
        self._given_up += len(slowest)
        for pending in slowest:
            pending.given_up = True
        return True

    def _steps_left(self, pending: PendingGroup, version: int) -> int:
        return pending.version + self.limits.max_staleness - version


def _collected(source: Source, chosen: set[PendingGroup]) -> list[PendingGroup]:
    source.collect()
    return [pending for pending in source.pending_groups if pending not in chosen]


def _fated(picks: Picks, fate: Fate) -> list[Group]:
    groups = [source.group(pending) for source, pending_groups in picks.items() for pending in pending_groups]
    for episode in (episode for group in groups for episode in group.episodes):
        episode.fate = fate if episode.score else episode.unscored_fate
    return groups
