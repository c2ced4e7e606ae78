"""A model knows what it was trained on, and an evaluation leaves that out."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import lines, summary, write_rows

from rlexp import Environment, Task
from rlexp.envs.demonstrations import Demonstrations
from rlexp.plan.overrides import load_settings
from rlexp.rollout.tasks import Tasks

ROWS = [
    {"problem": f"What is {n} and one?", "answer": str(n + 1), "solution": f"\\boxed{{{n + 1}}}"} for n in range(20)
]
SMALL = ["sampler.max_tokens=2", "tracker=none"]


@pytest.fixture
def trained(rlexp, toy):
    """On 9 of the first 10 rows."""
    job = ["env=math", f"env.path={write_rows('first.jsonl', ROWS[:10])}", "trainer.steps=1", "eval.tasks=0"]
    assert rlexp(*toy, *job, *SMALL).status == 0


def counts(rlexp, model, *job):
    shutil.rmtree("scored", ignore_errors=True)
    done = rlexp("eval", f"model.name={Path(model).absolute()}", *job, *SMALL, "output_dir=scored")
    assert done.status == 0, done.err
    (found,) = summary("scored")["results"].values()
    return found["tasks"], found["trained_on"]


def test_it_holds_for_an_export_a_pruned_run_a_copy_and_another_environment(rlexp, trained):
    write_rows("all.jsonl", ROWS[::-1])
    assert rlexp("export", "run", "output_dir=exported").status == 0
    shutil.rmtree("run/checkpoints")
    shutil.copytree("run/model", "moved")
    for model in ("exported", "run", "moved"):
        assert counts(rlexp, model, "env=math", "env.path=all.jsonl") == (11, 9)
    assert counts(rlexp, "exported", "env=hendrycks_math", "env.path=all.jsonl", "env.prompt=Do: {question}") == (11, 9)
    assert counts(rlexp, "exported", "env=math", "env.path=all.jsonl", "eval.split=all") == (20, 0)


def test_it_passes_to_the_next_run_which_holds_none_of_it_out(rlexp, toy, trained):
    job = ["env=math", f"env.path={write_rows('next.jsonl', ROWS[15:])}", "trainer.steps=1", "eval.tasks=all"]
    job += [f"env.eval_path={write_rows('held.jsonl', ROWS[:15])}", f"model.name={Path('run').absolute()}"]
    done = rlexp(*toy, *job, *SMALL, "output_dir=next")
    assert "trained on 9 of the 15 held-out tasks" in done.err
    assert len({line["task_id"] for line in lines("next/episodes/eval.jsonl")}) == 6
    assert counts(rlexp, "next", "env=math", f"env.path={write_rows('all.jsonl', ROWS)}") == (6, 14)


def test_a_run_from_before_the_record_is_known_by_its_episodes(rlexp, trained):
    for file in Path("run").rglob("trained_on.json"):
        file.unlink()
    episodes = [{k: v for k, v in line.items() if k != "content"} for line in lines("run/episodes/train.jsonl")]
    Path("run/episodes/train.jsonl").write_text("".join(json.dumps(line) + "\n" for line in episodes))
    drawn = len({line["task_id"] for line in episodes})
    assert counts(rlexp, "run", "env=math", f"env.path={write_rows('all.jsonl', ROWS)}") == (20 - drawn, drawn)


def test_nothing_left_to_score_is_refused(rlexp, trained):
    seen = {line["prompt"][-1]["content"] for line in lines("run/episodes/train.jsonl")}
    write_rows("seen.jsonl", [row for row in ROWS if any(row["problem"] in prompt for prompt in seen)])
    done = rlexp("eval", f"model.name={Path('run').absolute()}", "env=math", "env.path=seen.jsonl")
    assert (done.status, "eval.include_trained=true" in done.err) == (2, True)


def test_no_source_draws_a_benchmarks_problem():
    write_rows("all.jsonl", ROWS)
    benchmark = load_settings(["env=hendrycks_math", f"env.path={write_rows('test.jsonl', ROWS[:15])}"]).env
    source = load_settings(["env=math", "env.path=all.jsonl", "env.holdout=0"]).env
    reserved = list(benchmark.all_tasks())
    as_a_service = Tasks(source, 0).without(alias for task in reserved for alias in task.aliases)
    for tasks in (Tasks(source, 0, reserved), as_a_service):
        assert sorted(int(task.answer) for task in tasks.epoch(0)) == [16, 17, 18, 19, 20]


def test_a_demonstration_of_a_games_opening_gives_no_held_out_game_away():
    games = [Task(prompt="Guess the word.", id=word, content=word) for word in ("apple", "crane")]
    held_out = [*games, Task(prompt="Name a fruit.", content="one"), Task(prompt="Name a fruit.", content="one")]
    rows = [{"prompt": task.prompt, "completion": "pear"} for task in held_out[1:3]]
    write_rows("sft.jsonl", [*rows, rows[0] | {"task_id": "apple", "completion": "apple"}])
    benchmark = [Task(prompt="Name a fruit.", content="another")]
    kept = Tasks(Demonstrations(Environment(), "sft.jsonl", held_out, benchmark), 0).epoch(0)
    assert [(task.messages[0]["content"], task.answer[0]["content"]) for task in kept] == [("Guess the word.", "pear")]
