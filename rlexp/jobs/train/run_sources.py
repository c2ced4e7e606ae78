"""Where a run's groups come from: its sources, any services, and the buffer that mixes them."""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING

from rlexp.core.errors import UserError
from rlexp.core.records import Group
from rlexp.plan.tasks import RunTasks
from rlexp.rollout.adaptive import stages_for
from rlexp.rollout.buffer import Batch, Buffer, Limits
from rlexp.rollout.metrics import train_metrics
from rlexp.rollout.mix import Mix, MixSettings
from rlexp.rollout.runner import Runs
from rlexp.rollout.source_spec import SourceSpec
from rlexp.rollout.sources import SampledSource, Source
from rlexp.rollout.task_stream import TaskStream
from rlexp.runs.checkpoints import Progress
from rlexp.training.rows import has_signal
from rlexp.training.trainer import Trainer

if TYPE_CHECKING:
    from rlexp.jobs.train.hosting import Hosting

# Each source's own, beside the step's.
BY_SOURCE = (
    "reward/mean",
    "tokens/mean",
    "truncated",
    "groups/usable",
    "episodes/error",
    "episodes/unavailable",
    "episodes/stale",
)


def task_streams(
    specs: list[SourceSpec], tasks: RunTasks, saved: Progress | None, forks: bool = False
) -> dict[str, TaskStream]:
    def fresh(spec: SourceSpec) -> TaskStream:
        return TaskStream(tasks.training[spec.name], tasks.seed, spec.env if spec.is_sampled else None)

    streams = {spec.name: fresh(spec) for spec in specs}
    for spec in specs:
        try:
            if saved:
                streams[spec.name].seek(saved.sources.get(spec.name))
        except UserError:
            if not forks:
                raise
            print(f"The tasks of {spec.name} or their order differ from the parent's, so they start from the first.")
            streams[spec.name] = fresh(spec)
    return streams


@dataclass
class RunSources:
    # Of the sources that the run samples itself.
    specs: list[SourceSpec]
    trainer: Trainer
    mix: MixSettings
    streams: dict[str, TaskStream]
    runners: dict[str, Runs]
    hosting: "Hosting | None"
    credits: dict[str, float] = field(default_factory=dict)
    saved_groups: int = 0

    def __post_init__(self) -> None:
        trainer = self.trainer
        landed = self.hosting.service.landed if self.hosting else asyncio.Event()
        self._sampled = [
            SampledSource(
                name=spec.name,
                stream=self.streams[spec.name],
                runner=self.runners[spec.name],
                group_size=trainer.group_size,
                stages=stages_for(trainer.group_size, spec.sampler.max_tokens) if trainer.adaptive else (),
                landed=landed,
                **spec.weights,
            )
            for spec in self.specs
        ]
        shared = trainer.model_dump(include={"max_staleness", "max_stale_share", "refills"})
        extra = trainer.groups_per_step - trainer.tasks_per_step
        limits = Limits(groups=trainer.tasks_per_step, extra_groups=extra, **shared)
        mix = Mix(self.mix)
        mix.credits = self.credits
        if self.hosting:
            self.hosting.service.is_late = mix.is_late
        self.buffer = Buffer(self.sources, landed, mix, limits, partial(has_signal, trainer=trainer), self.saved_groups)

    def sources(self) -> list[Source]:
        return [*self._sampled, *(self.hosting.service.sources() if self.hosting else ())]

    @property
    def is_mixed(self) -> bool:
        return bool(self.hosting) or any(spec.place for spec in self.specs)

    def advance(self, step: int) -> None:
        """The sampler has the weights of this step."""
        if self.hosting:
            self.hosting.service.steps.done = step

    def observe(self, batch: Batch) -> dict[str, float]:
        """Shows the curricula their groups. Returns the metrics of each source."""
        metrics = self.hosting.metrics() if self.hosting else {}
        for name in (source.name for source in self.sources()):
            groups = [group for group in batch.all if group.source == name]
            own = {}
            if stream := self.streams.get(name):
                stream.curriculum.observe(groups)
                own = stream.curriculum.metrics()
            if not self.is_mixed:
                return own
            if groups or stream or batch.late.get(name):
                own |= _measured(groups) | {"late": float(batch.late.get(name, False))}
                own["share"] = fmean(group.source == name for group in batch.groups)
            metrics |= {f"sources/{name}/{key}": value for key, value in own.items()}
        return metrics

    def positions(self) -> dict[str, object]:
        return {name: stream.position() for name, stream in self.streams.items()}

    def saved(self, step: int) -> None:
        if self.hosting:
            self.hosting.covered(step)

    async def finish(self) -> None:
        if self.hosting:
            await self.hosting.finish()


def _measured(groups: list[Group]) -> dict[str, float]:
    metrics = train_metrics(groups) if groups else {}
    return {key: value for key, value in metrics.items() if key in BY_SOURCE or key.startswith("reward/parts/")}
