"""The warm start: a run of `trainer=sft` inside the run's folder, whose model RL then starts from."""

import filecmp
import shutil
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import fmean

from rlexp.config.tree import LABELS, Tree, matches
from rlexp.core import files
from rlexp.core.options import AUTO
from rlexp.jobs.train.loop import NoSignal
from rlexp.jobs.train.pilot_tasks import PilotTasks
from rlexp.plan import rules
from rlexp.plan.autos import WARM_START
from rlexp.plan.plan import Plan
from rlexp.plan.resume import changes_between, start_or_resume
from rlexp.plan.rules import DerivedValue
from rlexp.plan.settings import Settings, build
from rlexp.plan.tasks import FIXED_SEED
from rlexp.rollout.opening import OpenSource
from rlexp.rollout.runner import Runs
from rlexp.runs.folder import WARM_FOLDER, RunFolder, read_config
from rlexp.runs.report import write_report
from rlexp.runs.summary import RunStatus, Summary

DEMONSTRATIONS = "demonstrations.jsonl"
PROBE_EVERY = 4
# Of the run's trainer, and of its `trl`: what shapes the model or its memory.
KEPT = ("lora_rank", "lora_alpha", "lora_targets", "gradient_checkpointing", "packing", "pack_tokens", "roles")
KEPT_OF_TRL = ("model_init_kwargs", "optim", "optim_args", "tf32")


class WarmStartDue(Exception):
    """The run is saved at step 0, and its learner is to be closed."""


@dataclass(frozen=True)
class WarmStart:
    plan: Plan
    # The folder of the run that it belongs to.
    run: Path

    @property
    def folder(self) -> Path:
        return self.run.absolute() / WARM_FOLDER

    @property
    def most_steps(self) -> int:
        if self._has_begun:  # a resume may have changed what it was derived from
            return read_config(self.folder)["trainer"]["steps"]
        given = self.plan.settings.trainer.warm_start
        return given or rules.most_warm_steps(self.plan.facts, self.plan.values)

    @property
    def _has_begun(self) -> bool:
        return (self.folder / "config.yaml").exists()

    @property
    def is_fixed(self) -> bool:
        return bool(self.plan.settings.trainer.warm_start)

    @property
    def is_done(self) -> bool:
        return (self.folder / "summary.json").exists() and Summary.read(self.folder).status == "done"

    @property
    def _probed(self) -> int:
        plan = self.plan
        return max(rules.GROUPS_TO_WARM, rules.pilot_groups(plan.facts, plan.values, [WARM_START]))

    def write_demonstrations(self) -> None:
        """Where tasks are plenty, those that are probed stay unseen, like most that RL will draw."""
        (spec,) = self.plan.settings.sources
        batch = rules.demonstrations_per_step(self.plan.facts)
        # The same for any count that can be derived, so that giving that count makes the same model.
        wanted = max(self.most_steps, rules.USUAL_STEPS) * batch
        skipped = self._probed if self.plan.facts.only.training > rules.LEAST_STEPS * batch + self._probed else 0
        tasks = islice(self.plan.tasks.to_look_at(spec).epoch(0), skipped, skipped + 10 * wanted)
        rows = (
            {"task_id": task.id, "prompt": task.messages, "completion": [{"role": "assistant", "content": reply}]}
            for task in tasks
            if (reply := spec.demonstration(task))
        )
        self.folder.mkdir(exist_ok=True)
        files.write_text(self.folder / DEMONSTRATIONS, "".join(map(files.json_line, islice(rows, wanted))))

    def _tree(self) -> Tree:
        outer = self.plan.settings
        facts = self.plan.facts
        tree = outer.tree
        trainer = {key: tree["trainer"][key] for key in KEPT} | {
            "type": "sft",
            "data": str(self.folder / DEMONSTRATIONS),
            "steps": self.most_steps,
            "tasks_per_step": rules.demonstrations_per_step(facts),
            "lr": max(rules.supervised_rate(facts.parameters, bool(outer.trainer.lora_rank)), outer.trainer.lr),
            "schedule": "constant",  # as it may end at any step
            "warm_start": 0,
            "trl": {key: value for key, value in outer.trainer.trl.items() if key in KEPT_OF_TRL},
        }
        checkpoint = tree["checkpoint"] | {"keep": 1, "best": False}
        own = {
            "trainer": trainer,
            "checkpoint": checkpoint,
            "seed": FIXED_SEED,
            "stages": [],
            "tracker": [],
            "stop": {},
            "control": False,
        }
        return tree | own

    def copy_from_sibling(self) -> bool:
        """Whether another job of the sweep has made this very warm start, and it is now here too."""
        if self._has_begun:
            return False
        for job in self.plan.siblings.jobs():
            other = WarmStart(self.plan, job)
            if other.is_done and self._is_like(other):
                files.link_tree(other.folder / "model", self.folder / "model")
                left_out = shutil.ignore_patterns("model", "checkpoints", "summary.json", ".lock")
                shutil.copytree(other.folder, self.folder, ignore=left_out, dirs_exist_ok=True)
                replace(Summary.read(other.folder), usage={}).save(self.folder)  # last, as it says that all is here
                print(f"The warm start is that of job {job.name}.", flush=True)
                return True
        return False

    def _is_like(self, other: "WarmStart") -> bool:
        """The same supervised run, with the same rule for its end."""
        theirs = read_config(other.run)["trainer"]
        was_fixed = WARM_START not in Summary.read(other.run).derived and theirs["warm_start"] != AUTO
        changes = changes_between(read_config(other.folder), build(self._tree()).tree)
        return (
            all(matches(key, ("trainer.data", *LABELS)) for key in changes)
            and (was_fixed, theirs["group_size"]) == (self.is_fixed, self.plan.settings.trainer.group_size)
            and filecmp.cmp(other.folder / DEMONSTRATIONS, self.folder / DEMONSTRATIONS, shallow=False)
        )

    def settings(self) -> Settings:
        """They begin it, or take it up where it was."""
        tree = self._tree()
        if self._has_begun:  # its run's folder may have moved
            saved = read_config(self.folder)
            saved["trainer"]["data"] = tree["trainer"]["data"]
            with closing(RunFolder(self.folder, new=False)) as folder:
                folder.write_config(saved)
        return start_or_resume(tree, self.folder)

    def goal(self, own: Plan, opened: dict[str, OpenSource], runner: Runs) -> Callable[[int], Awaitable[bool]]:
        """Whether so many steps are enough. `own` is the supervised run's plan, and `runner` samples as RL will."""
        outer = self.plan.settings
        siblings = self.plan.siblings
        probe = PilotTasks(own, opened, outer.trainer)

        async def is_reached(step: int) -> bool:
            last = step >= self.most_steps
            if self.is_fixed or not step or (step % PROBE_EVERY and not last):
                return False
            if not (agreed := siblings.known(outer.tree, WARM_FOLDER)):
                seen = await probe.read(await probe.sample(runner, range(self._probed)))
                reward = f"; reward {fmean(seen.rewards):.3f}" if seen.rewards else ""
                print(f"{seen.with_signal} of {seen.groups} groups of training tasks have signal{reward}", flush=True)
                if last and not (seen.with_signal or rules.is_warm(seen)):
                    raise NoSignal(
                        f"After a warm start of {step} steps, rewards still differ in none of {seen.groups} groups. "
                        "Use a stronger model or easier tasks, give partial credit, or set a longer "
                        "trainer.warm_start in a new run."
                    )
                if not (last or rules.is_warm(seen)):
                    return False
                agreed = siblings.agree(outer.tree, WARM_FOLDER, {WARM_START: DerivedValue(step, "")})
            return step >= agreed[WARM_START].value

        return is_reached

    def finish(self, folder: RunFolder) -> Settings:
        """Records it in its run, and returns the settings that RL goes on with."""
        own = Summary.read(self.folder)
        summary = Summary.read(self.run)
        settings = self.plan.settings
        if WARM_START in settings.open:
            reason = "the most that is derived" if own.steps >= self.most_steps else "groups then had signal"
            summary.derived[WARM_START] = {"value": own.steps, "reason": reason}
            settings = settings.with_values({WARM_START: own.steps})
        for name, used in own.usage.items():
            earlier = summary.usage.get(name, {})
            summary.usage[name] = earlier | {key: n + (earlier.get(key) or 0) for key, n in used.items() if n}
        others = {name: lift["before"] for name, lift in own.eval.get("envs", {}).items()}
        summary.warm_start = {"steps": own.steps, "before": own.eval["before"], "after": None, "envs_before": others}
        folder.write_config(settings.tree | {"output_dir": str(self.run), "resume": None})
        summary.save(self.run)
        shutil.rmtree(self.folder / "checkpoints", ignore_errors=True)  # its model is all that is needed now
        return settings

    def report_end(self, reason: str) -> None:
        """Of one that did not finish: its run has stopped in the same way."""
        own = Summary.read(self.folder).status if (self.folder / "summary.json").exists() else "failed"
        status: RunStatus = "failed" if own == "running" else "interrupted" if own == "done" else own
        self.report(status, "" if status == "interrupted" else reason)

    def report(self, status: RunStatus, reason: str = "") -> None:
        """In the summary and the report of its run, whose own loop has not begun."""
        summary = Summary.read(self.run)
        summary.status = status
        summary.reason = reason
        summary.save(self.run)
        write_report(self.run)
