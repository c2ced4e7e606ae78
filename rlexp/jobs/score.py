"""Grades responses that already exist, with the grader that training uses."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import fmean

from rlexp.core import files
from rlexp.core.components import Clock, Environment
from rlexp.core.errors import Fault, UserError, at
from rlexp.core.records import Columns, Episode, Group
from rlexp.core.waiting import gather
from rlexp.data.fields import text
from rlexp.data.files import read_file
from rlexp.envs.sourced import hints_of, read_task
from rlexp.plan.settings import Settings
from rlexp.rollout.grader import Grader
from rlexp.rollout.opening import open_source
from rlexp.runs.folder import RunFolder, check_free, new_path, outcome

MAX_ROWS = 1_000_000


async def score(settings: Settings) -> None:
    run = settings.run
    if not run.input:
        raise UserError("rlexp score needs input=FILE, with rows of task fields plus `response`.")
    path = Path(run.output_dir) if run.output_dir else None
    if path:
        check_free(path)
    rows = _read_rows(Path(run.input), settings.env)
    async with AsyncExitStack() as stack:
        grader = (await open_source(settings.sources[0], settings.shared(Clock()), stack, with_agent=False)).grader
        episodes = [_episode(grader.env, place, row) for place, row in rows]  # it may know its tasks only now
        with at(episodes[0].task.origin):  # a reward that fits no row is a mistake; one bad row is an error
            await settings.reward.check_task(episodes[0].task)
        if run.dry_run:
            return print(f"{len(episodes)} rows can be scored. Leave out dry_run=true to score them.")
        folder = RunFolder(path or new_path(f"score_{settings.name}"), new=True)
        try:
            folder.keep_warnings()
            print(f"Scoring {len(episodes)} rows with env={settings.name}", flush=True)
            await _grade(episodes, grader, settings.name)
            folder.write_config(settings.tree)
            _write_scores(folder.path, episodes)
        finally:
            folder.close()


def _read_rows(file: Path, env: Environment) -> Sequence[tuple[str, Columns]]:
    rows = read_file(file, hints_of(env, "response"))
    if len(rows) > MAX_ROWS:
        raise UserError(f"{file} has {len(rows):,} rows, and rlexp score takes {MAX_ROWS:,}. Split it between tasks.")
    return rows


def _episode(env: Environment, place: str, row: Columns) -> Episode:
    with at(place):
        response = text(row, "response", blank=True)
    episode = Episode(task=read_task(env, place, row), response=response)
    if row["response"] is None:  # unlike empty text, it says that generation failed
        episode.fail(f"{place}: the response is null")
    return episode


async def _grade(episodes: list[Episode], grader: Grader, source: str) -> None:
    """Rows of the same task form a group, wherever they stand in the file."""
    by_task: dict[str, list[Episode]] = defaultdict(list)
    for episode in episodes:
        by_task[episode.task.id].append(episode)
    groups = [Group(episodes=own, id=task_id, source=source, split="eval") for task_id, own in by_task.items()]
    for group in groups:
        grader.prepare(group)
    await gather(map(grader.episode, episodes))
    await gather(map(grader.group, groups))


def _write_scores(path: Path, episodes: list[Episode]) -> None:
    file = path / "scores.jsonl"
    records = ({"status": episode.status, **outcome(episode), "task_id": episode.task.id} for episode in episodes)
    files.write_text(file, "".join(map(files.json_line, records)))
    rewards = [episode.score.value for episode in episodes if episode.score]
    errors = [(number, episode.error) for number, episode in enumerate(episodes, 1) if not episode.score]
    first_error = f" Row {errors[0][0]}: {errors[0][1]}" if errors else ""
    if not rewards:
        raise Fault(f"No row could be scored; see {file}.{first_error}")
    print(f"Mean reward {fmean(rewards):.4f} on {len(rewards)} rows; {len(errors)} errors.{first_error}\nSee {file}")
