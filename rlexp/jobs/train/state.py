"""Where one opening of a run starts from."""

from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from rlexp.core.errors import UserError, how_to_resume
from rlexp.jobs.stopping import Stop
from rlexp.jobs.train.endings import Observer
from rlexp.jobs.train.warm_start import WarmStart
from rlexp.plan.plan import Plan
from rlexp.plan.saved import Fork
from rlexp.plan.settings import Settings
from rlexp.runs import checkpoints
from rlexp.runs.folder import RunFolder, check_free
from rlexp.runs.summary import Summary


@dataclass
class RunState:
    """Where a run starts from. A new one has no folder until its checks have passed."""

    summary: Summary
    progress: checkpoints.Progress
    folder: RunFolder | None = None
    checkpoint: Path | None = None
    stop: Stop = field(default_factory=Stop)
    # None until the tasks and the model's text side are known.
    plan: Plan | None = None
    # If this is the supervised run of one.
    warm_start: WarmStart | None = None
    # Whether this command has just made the warm start that the run goes on from.
    just_warmed: bool = False
    # If this opening starts a fork. The checkpoint is then its parent's.
    fork: Fork | None = None
    observer: Observer = field(default_factory=Observer)

    @property
    def is_new(self) -> bool:
        return bool(self.fork) or not self.checkpoint

    @property
    def gives_verdict(self) -> bool:
        """A warm start and a control are part of another run's."""
        return not (self.warm_start or self.observer.is_control)

    @property
    def is_saved(self) -> bool:
        return bool(self.folder and (self.folder.path / "checkpoints").exists())

    @property
    def hint(self) -> str:
        assert self.folder
        if self.warm_start:
            return how_to_resume(self.warm_start.run)
        return how_to_resume(self.folder.path.parent if self.observer.is_control else self.folder.path)


def take_up(settings: Settings, state: RunState, stack: AsyncExitStack) -> bool:
    """Finds where the run stands. Returns whether it has work left."""
    run = settings.run
    steps = settings.trainer.steps
    if not run.resume:
        if run.output_dir:
            check_free(Path(run.output_dir))
        if run.fork:
            _start_fork(Fork.of(run.fork), settings, state)
        return True
    state.folder = stack.enter_context(closing(RunFolder(Path(run.resume), new=False)))
    store = state.summary.mlflow_store
    state.summary = Summary.read(state.folder.path)
    state.summary.mlflow_store = store or state.summary.mlflow_store
    if state.summary.status == "done" and state.summary.steps == steps:
        print(f"{run.resume} has finished its {steps} steps. To go on, raise trainer.steps.")
        return False
    state.checkpoint, state.progress = checkpoints.latest(state.folder.path)
    state.summary.weights_version += 1  # never one that the rolled-back steps used
    if steps < state.progress.step:
        raise UserError(f"trainer.steps={steps} is below the {state.progress.step} that are done. Raise it.")
    return True


def _start_fork(fork: Fork, settings: Settings, state: RunState) -> None:
    """Its logs, counts and evaluations are its own, since its settings may score the same weights otherwise."""
    state.fork = fork
    parent = {"run": str(fork.run), "id": Summary.read(fork.run).id, "step": fork.step}
    state.summary.parent = parent | {"changes": fork.changes(settings.tree)}
    if fork.step:
        state.checkpoint = checkpoints.find(fork.run, fork.step)
        saved = checkpoints.progress_of(state.checkpoint)
        state.progress = checkpoints.Progress(
            step=saved.step, sources=saved.sources, credits=saved.credits, saved_groups=saved.saved_groups
        )
