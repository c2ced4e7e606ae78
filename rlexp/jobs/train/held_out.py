"""The evaluations between a run's steps."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from rlexp.core.errors import Fatal, Fault
from rlexp.core.records import Group
from rlexp.jobs.train.display import Display
from rlexp.jobs.train.run_sources import RunSources
from rlexp.rollout.evaluation import Evaluation, set_fates
from rlexp.rollout.mix import shares_of
from rlexp.rollout.runner import Runs
from rlexp.runs.scores import held_out_metrics
from rlexp.training.teacher import Teacher

log = logging.getLogger(__name__)

# The metrics that the summary follows, and that are weighed over the sources.
FOLLOWED = ("reward", "teacher/kl", "teacher/kl_per_byte")


@dataclass
class Evaluated:
    evaluation: Evaluation
    groups: list[Group] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    fault: Fault | None = None


@dataclass
class Evaluator:
    # Services add theirs as they join.
    evaluations: list[tuple[Evaluation, Runs]]
    threshold: float | None
    sources: RunSources
    teacher: Teacher | None
    display: Display

    async def sample(self, is_first: bool) -> list[Evaluated]:
        hosting = self.sources.hosting
        due = self.evaluations + (await hosting.evaluations() if hosting else [])
        if due and is_first:
            self.display.first_evaluation(sum(len(one.tasks) * one.samples for one, _ in due))
        with self.display.evaluating(sum(len(one.tasks) for one, _ in due)) as task_done:
            return [await self._sample(evaluation, runner, task_done) for evaluation, runner in due]

    async def _sample(self, evaluation: Evaluation, runner: Runs, task_done: Callable[[], None]) -> Evaluated:
        result = Evaluated(evaluation)
        by_draw: dict[int, Group] = {}

        def keep(draw: int, group: Group) -> None:
            by_draw[draw] = group
            task_done()

        try:
            await evaluation.run(runner, keep)
            groups = result.groups = [by_draw[draw] for draw in sorted(by_draw)]
            taught = await self.teacher.grade(groups) if self.teacher else {}
            for group in groups:  # the teacher may have failed on some
                set_fates(group)
            if not any(group.rewards for group in groups):
                raise Fault(f"No held-out episode of {evaluation.name} could be scored. {groups[0].episodes[0].error}")
            result.metrics = held_out_metrics(groups, evaluation.samples, self.threshold) | taught
        except Fatal:
            raise
        except Fault as fault:
            result.fault = fault
        return result

    def report(self, results: list[Evaluated], step: int) -> tuple[dict[str, float], dict[str, float]]:
        """All metrics, and those that the summary follows. Only a source of a mix may go without its evaluation."""
        trained = {source.name: source for source in self.sources.sources()}
        metrics: dict[str, float] = {}
        prefixes = ["eval"]
        for result in results:
            name = result.evaluation.name
            if result.fault and not (self.sources.is_mixed and name in trained):
                raise result.fault
            if result.fault:
                log.warning("%s has no evaluation at step %d. %s", name, step, result.fault)
                continue
            shown = name if self.sources.is_mixed or name not in trained else ""
            prefixes.append(f"eval/{shown}".removesuffix("/"))
            metrics |= {f"{prefixes[-1]}/{key}": value for key, value in result.metrics.items()}
            self.display.evaluation(step, shown, result.metrics, result.evaluation.samples)
        if not step and not metrics and len(results) > 1 and all(result.groups for result in results):
            raise Fault(f"No source's held-out episodes could be scored. {results[0].fault}")
        if (
            self.sources.is_mixed
        ):  # its own scores, by the sources' shares. With one missing they compare with no other.
            sources = [trained[one.evaluation.name] for one in results if one.evaluation.name in trained]
            shares = shares_of(sources)
            for key in (key for key in FOLLOWED if shares and all(f"eval/{f.name}/{key}" in metrics for f in sources)):
                metrics[f"eval/{key}"] = sum(share * metrics[f"eval/{f.name}/{key}"] for f, share in shares.items())
        followed = (f"{prefix}/{key}" for prefix in prefixes for key in FOLLOWED)
        return metrics, {name: metrics[name] for name in followed if name in metrics}
