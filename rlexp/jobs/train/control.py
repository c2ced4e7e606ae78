"""`control=true`: the same run once more, on shuffled rewards, inside the run's folder."""

import gc
import logging
import shutil
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from rlexp.config.tree import Tree
from rlexp.core.errors import Fault
from rlexp.jobs.train.endings import Ending, Observer
from rlexp.jobs.train.loop import NoSignal
from rlexp.jobs.train.recorder import subject_of
from rlexp.plan.resume import start_or_resume
from rlexp.plan.settings import Settings
from rlexp.runs import checkpoints
from rlexp.runs.folder import CONTROL, WARM_FOLDER, RunFolder, read_config
from rlexp.runs.report import write_report
from rlexp.runs.summary import Summary
from rlexp.runs.trackers.background import Trackers
from rlexp.runs.verdict import judge
from rlexp.runs.verdict.history import History

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Control(Observer):
    """It forks where the run began, so both have the same warm start, settings and tasks. It ends where the run did."""

    folder: RunFolder
    summary: Summary
    is_control = True

    def settings(self) -> Settings:
        run = self.folder.path.absolute()
        tree = read_config(run)
        rate = tree["trainer"]["lr"] * checkpoints.rate_factor(len(self.summary.rewinds))
        has_begun = any(run.glob(f"{CONTROL}/checkpoints/step-*"))
        if not has_begun or read_config(run / CONTROL)["trainer"]["lr"] != rate:  # its run may have gone on since
            shutil.rmtree(run / CONTROL, ignore_errors=True)
        start = self.summary.start
        # A fork has kept its start, unless the control came with a resume.
        fork = tree["fork"] if start and not checkpoints.is_saved(run, start) else f"{run}:{start}"
        own: Tree = {"fork": fork, "control": False, "name": None, "tracker": []}
        own["trainer"] = tree["trainer"] | {"shuffle_rewards": True, "lr": rate}
        own["eval"] = tree["eval"] | {"every": 0}
        own["checkpoint"] = tree["checkpoint"] | {"keep": 1, "best": False}
        return start_or_resume(tree | own | {"stop": {"on_collapse": "continue"}}, run / CONTROL)

    async def after_step(self, step: int, metrics: dict[str, float]) -> Ending | None:
        return Ending("done", "Its run ended here.") if step >= self.summary.steps else None

    def finish(self, settings: Settings) -> None:
        """Enters it in its run's verdict."""
        run = self.folder.path
        shutil.rmtree(run / CONTROL / WARM_FOLDER, ignore_errors=True)
        summary = self.summary
        summary.verdict = judge(History.read(run))
        summary.save(run)
        write_report(run)
        Trackers(settings.run.tracker, subject_of(settings, summary, run, summary.steps)).close(summary.status)


async def run_control(
    settings: Settings, run: Path, summary: Summary, train: Callable[[Settings, None, Observer], Awaitable[object]]
) -> None:
    gc.collect()
    print("Now the control: the same run, on shuffled rewards.", flush=True)
    with closing(RunFolder(run, new=False)) as folder:
        folder.write_config(read_config(run) | {"control": True})
        control = Control(folder, summary)
        try:
            await train(control.settings(), None, control)
        except NoSignal as stop:
            log.warning("The control ended early. %s", stop)
        except Fault as fault:
            fault.add_note("That was the control.")
            raise
        control.finish(settings)
