"""Checkpoints. One appears whole or not at all, and older ones go only then."""

import logging
import shutil
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from rlexp.core import files
from rlexp.core.errors import Fault, UserError, disk_is_full

log = logging.getLogger(__name__)

# Going back from a collapse multiplies the rate by this.
REWIND_RATE = 0.2

Writer = Callable[[Path], Awaitable[None]]


@dataclass(kw_only=True)
class Progress:
    """What a run has done, apart from its weights."""

    step: int = 0
    sources: dict[str, Any] = field(default_factory=dict)
    # What rounding owes each source of a mix.
    credits: dict[str, float] = field(default_factory=dict)
    # What adaptive sampling has earned in further tasks a step.
    saved_groups: int = 0
    logs: dict[str, int] = field(default_factory=dict)
    fates: dict[str, int] = field(default_factory=dict)
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    steps_without_signal: int = 0
    skipped_updates: int = 0

    def curve(self, metric: str) -> dict[int, float]:
        """An evaluation metric, by step."""
        return {entry["step"]: entry[metric] for entry in self.evaluations if metric in entry}


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _saved(run: Path) -> list[Path]:
    return sorted(run.glob("checkpoints/step-" + "[0-9]" * 8))


def partial_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


async def write_folder(folder: Path, write: Writer) -> None:
    partial = partial_of(folder)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        await write(partial)
        for file in filter(Path.is_file, partial.iterdir()):  # safetensors leaves its files to their owner alone
            file.chmod(partial.stat().st_mode & 0o666)
        files.sync(*partial.iterdir(), partial)
    except Exception as error:
        if disk_is_full(error):  # the summary and the report need the room
            shutil.rmtree(partial, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)
    files.sync(folder.parent)


async def save(run: Path, progress: Progress, save_learner: Writer) -> None:
    folder = run / f"checkpoints/step-{progress.step:08d}"

    async def write(partial: Path) -> None:
        if progress.step:  # at step 0 the learner is the starting model
            await save_learner(partial)
        files.write_json(partial / "progress.json", asdict(progress))

    if folder.exists():  # the same weights, perhaps with an evaluation more
        files.write_json(folder / "progress.json", asdict(progress))
    else:
        await write_folder(folder, write)


def best(run: Path, curve: dict[int, float], *also: int) -> int | None:
    """The step with the highest value, of those that are saved or `also`. The earliest wins a tie."""
    steps = sorted({*map(step_of, _saved(run)), *also} & curve.keys() - {0})
    return max(steps, key=curve.__getitem__, default=None)


async def prune(run: Path, keep: int | None, best_step: int | None, forget: Writer, start: int | None) -> None:
    """Leaves the latest `keep`, the best under its link, and any `start`. `forget` deletes what one holds elsewhere."""
    saved = _saved(run)
    link = run / "checkpoints/best"
    kept = {saved[-1], *[folder for folder in saved if step_of(folder)][-(keep or 0) :]}
    if best_step:
        partial_of(link).unlink(missing_ok=True)
        partial_of(link).symlink_to(f"step-{best_step:08d}")
        partial_of(link).replace(link)
    else:
        link.unlink(missing_ok=True)
    for folder in saved:
        if folder not in kept and step_of(folder) not in (best_step, start):
            _discard(folder)
    await _delete_discarded(run, forget)


async def delete_all(run: Path, forget: Writer) -> None:
    rewind(run, -1)
    await _delete_discarded(run, forget)


async def _delete_discarded(run: Path, forget: Writer) -> None:
    for leftover in run.glob("checkpoints/.step-*"):
        try:
            await forget(leftover)
        except (Fault, UserError) as error:
            log.warning("%s stays until the next checkpoint. %s", leftover, error)
        else:
            shutil.rmtree(leftover)


def _discard(folder: Path) -> None:
    """So that none is ever seen half deleted. The next `prune` deletes it."""
    folder.rename(folder.with_name(f".{folder.name}.old"))


def is_saved(run: Path, step: int) -> bool:
    return step in map(step_of, _saved(run))


def rewind(run: Path, step: int) -> None:
    """Makes that step's checkpoint the latest."""
    for folder in _saved(run):
        if step_of(folder) > step:
            _discard(folder)


def rate_factor(rewinds: int) -> float:
    return REWIND_RATE**rewinds


def find(run: Path, which: int | str) -> Path:
    """By its step, or `latest` or `best`."""
    known = {str(step_of(folder)): folder for folder in _saved(run)}
    if known:
        known["latest"] = _saved(run)[-1]
    if (link := run / "checkpoints/best").is_dir():
        known["best"] = link.resolve()
    if str(which) not in known:
        raise UserError(
            f"{run} has no checkpoint {which}, only: {', '.join(known) or 'none'}. "
            "checkpoint.keep and checkpoint.best say which a run keeps."
        )
    return known[str(which)]


def latest(run: Path) -> tuple[Path, Progress]:
    if not (saved := _saved(run)):
        raise UserError(f"resume={run} has no checkpoint in checkpoints/. Restore it, or start a new run.")
    return saved[-1], progress_of(saved[-1])


def progress_of(checkpoint: Path) -> Progress:
    file = checkpoint / "progress.json"
    content = files.read_json(file)
    content.setdefault("saved_groups", 0)  # format 1 may leave it out
    if missing := [entry.name for entry in fields(Progress) if entry.name not in content]:
        raise UserError(f"{file} lacks {', '.join(missing)}. Restore it, or start a new run.")
    return Progress(**content)
