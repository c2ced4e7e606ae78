"""The pilot's verdict, the warm start, demonstrations and worked examples."""

import asyncio
import os
import re
import signal
from pathlib import Path

import pytest
import torch
import yaml
from helpers import assert_counts_add_up, data, lines, play, summary, write, write_rows
from safetensors.torch import load_file

from rlexp.core.errors import UserError
from rlexp.plan.overrides import load_settings
from rlexp.training.learner import TrlLearner

pytestmark = pytest.mark.long


@pytest.fixture
def labels(tiny):
    """A random model never says a label alone."""
    rows = [{"prompt": f"Ticket {n} {'xyz'[n % 3] * 3}", "answer": ("bug", "fee", "spam")[n % 3]} for n in range(120)]
    job = ["env=dataset", f"env.path={write_rows('a.jsonl', rows)}", f"model.name={tiny}", "trainer.lr=1e-2"]
    return [*job, "trainer.tasks_per_step=4", "trainer.steps=8", "tracker=none", "output_dir=run"]


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def test_a_run_without_signal_warms_up_and_goes_on(rlexp, labels):
    done = rlexp(*labels, "trainer.warmup_steps=200")  # at the warm start's rate, RL would undo it
    assert (done.status, done.err) == (0, "")
    result, steps = summary(), len(lines("run/warm_start/metrics.jsonl"))
    warm = result["warm_start"]
    assert 0 < steps < 60 and steps == warm["steps"] == result["derived"]["trainer.warm_start"]["value"]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["trainer"]["warm_start"] == steps
    assert result["eval"]["before"] == warm["before"] == 0 < warm["after"] == result["curves"]["eval/reward"]["0"]
    assert (result["status"], result["steps"], result["resumes"]) == ("done", 8, [])
    assert result["episodes"]["trained"] > 0
    assert_counts_add_up()
    assert re.search(r"(?s)Warm start: .*held-out reward after the warm start.*step 8/8.*and RL added", done.out)
    assert "Warm start (supervised)" in Path("run/report.html").read_text()
    taught = {line["task_id"] for line in lines("run/warm_start/episodes/train.jsonl")}
    assert taught and not taught & {line["task_id"] for line in lines("run/episodes/eval.jsonl")}


@pytest.mark.slow
def test_the_config_of_a_run_that_derived_its_warm_start_makes_the_same_model(rlexp, labels):
    rows = [row | {"prompt": f"{n} {row['prompt']}"} for n in range(20) for row in lines("a.jsonl")]
    write_rows("a.jsonl", rows)  # more than the warm start takes
    assert rlexp(*labels, "eval.tasks=8").status == 0
    assert summary()["derived"]["trainer.warm_start"]["reason"] == "groups then had signal"
    assert rlexp("--config-path", "run", "output_dir=again").status == 0
    torch.testing.assert_close(weights("again/model"), weights("run/model"))


@pytest.mark.parametrize("stopped_at", [2, 8], ids=["in the warm start", "in RL"])
def test_a_stopped_run_resumes_to_the_end_of_an_unbroken_one(rlexp, labels, monkeypatch, stopped_at):
    job = [*labels, "trainer.warm_start=6", "trainer.lora_rank=4", "trainer.kl=0.1", "trainer.steps=4"]
    assert rlexp(*job, "output_dir=whole").status == 0
    real, calls = TrlLearner.step, []

    async def step(self, rows):
        calls.append(1)
        if len(calls) == stopped_at:
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.sleep(0.1)
        return await real(self, rows)

    monkeypatch.setattr(TrlLearner, "step", step)
    done = rlexp(*job)
    assert (done.status, summary()["status"]) == (1, "interrupted")
    assert done.err.rstrip().endswith("To continue: rlexp resume=run")
    assert (rlexp("resume=run").status, len(calls)) == (0, 10)
    torch.testing.assert_close(weights("run/model"), weights("whole/model"))
    assert summary()["warm_start"] == summary("whole")["warm_start"]
    assert rlexp("export", "run", "output_dir=exported").status == 0  # its adapters build on the warm model
    torch.testing.assert_close(weights("exported"), weights("whole/model"))


def test_with_the_warm_start_off_the_pilot_names_the_true_cause(rlexp, labels):
    done = rlexp(*labels, "trainer.warm_start=0", "trainer.steps=20")
    assert (done.status, summary()["status"], summary()["steps"]) == (1, "no_signal", 0)
    assert re.search("never replies as the demonstrations do.*Leave out trainer.warm_start=0", done.err)
    assert "max_tokens" not in done.err
    done = rlexp("resume=run", "trainer.no_signal_patience=2")
    assert (summary()["steps"], "the model does not reply as they do" in done.err) == (2, True)


def test_a_higher_limit_is_advised_where_it_is_seen_to_work(rlexp, labels):
    rows = write_rows("b.jsonl", [{"prompt": f"Say {n}"} for n in range(60)])
    job = [*labels, f"env.path={rows}", "reward=long.py:score", "env.on_limit=zero", "trainer.steps=20"]
    job += ["env.suggested.max_tokens=128", "trainer.group_size=4"]
    write("long.py", "def score(completions, **_):\n    return [float(len(str(c)) > 60) for c in completions]")
    done = rlexp(*job, "sampler.max_tokens=2")
    assert (done.status, "With sampler.max_tokens=128" in done.err) == (1, True), done.err
    fixed = rlexp(*job, "sampler.max_tokens=128", "trainer.steps=2", "eval.tasks=0", "output_dir=fixed")
    assert (fixed.status, summary("fixed")["episodes"]["trained"] > 0) == (0, True)


def test_bare_answers_are_never_taught(rlexp, labels):
    rows = write_rows("b.jsonl", [{"prompt": f"What is {n} * 17?", "answer": 17 * n} for n in range(60)])
    job = [*labels, f"env.path={rows}", "trainer.steps=20", "env.suggested.max_tokens=16"]
    done = rlexp(*job)
    assert (done.status, summary()["steps"], Path("run/warm_start").exists()) == (1, 0, False)
    done = rlexp(*job, "trainer.warm_start=5", "output_dir=other")
    assert (done.status, "there are no whole demonstrations" in done.err) == (2, True)


def test_demonstrations_that_the_reward_does_not_pay_are_not_taught(rlexp, labels):
    done = rlexp(*labels, "reward=format", "reward.pattern=never", "trainer.steps=20", "env.suggested.max_tokens=40")
    assert (done.status, "A demonstration earns only 0 too" in done.err) == (1, True), done.err
    assert "with up to 40 tokens" in done.out  # nor do they set the limit
    assert not Path("run/warm_start").exists()


def first_demonstration(rows, *job):
    env = load_settings([*job, f"env.path={write_rows('rows.jsonl', rows)}"]).env
    return env.demonstration(env.tasks("train")[0])


@pytest.mark.parametrize(
    ("row", "job", "whole"),
    [
        (lambda n: {"answer": ("bug", "fee")[n % 2]}, ["env=dataset"], True),
        (lambda n: {"answer": n % 5}, ["env=dataset"], True),
        (lambda n: {"answer": f"Le chat numéro {n}"}, ["env=dataset"], True),
        (lambda n: {"answer": 7 * n}, ["env=dataset"], False),
        (lambda n: {"answer": f"\\frac{{{n}}}{{7}}"}, ["env=dataset"], False),
        (lambda n: {"answer": n % 5}, ["env=dataset", "env.verifier=math"], False),
        (lambda n: {"answer": "AB"[n % 2]}, ["env=dataset", "env.prompt={question} Think step by step."], False),
        (lambda n: {"answer": n}, ["env=math"], False),
        (lambda n: {"answer": n, "solution": f"\\boxed{{{n}}}"}, ["env=math"], False),
        (lambda n: {"answer": n, "solution": f"Add one to the number before it, for {n}."}, ["env=math"], True),
        (lambda n: {"answer": "A", "choices": ["x", "y"]}, ["env=benchmark", "env.scorer=choice"], False),
    ],
)
def test_only_a_whole_reply_is_a_demonstration(row, job, whole):
    assert bool(first_demonstration([{"question": f"Q{n}"} | row(n) for n in range(60)], *job)) == whole


@pytest.mark.parametrize(
    "job",
    [
        "env=gsm8k @gsm8k",
        "env=hendrycks_math @benchmark-rows/hendrycks_math/rows.jsonl",
        "env=mbpp @mbpp-sanitized/problems.jsonl",
        "env=humaneval @humaneval/test.jsonl",
        "env=bfcl @function-calling/simple.jsonl",
        "env=lean @lean-core-tpil/theorems.jsonl",
    ],
)
def test_real_rows_demonstrations_earn_the_reward(job, tiny, lean_installed):
    name, file = job.split(" @")
    words = [name, f"env.path={data(file)}", f"model.name={tiny}"]
    env = load_settings(words).env
    shown = {task.messages[-1]["content"]: env.demonstration(task) for task in env.tasks("train")[:6]}
    groups = play(words, lambda prompt: next(reply for asked, reply in shown.items() if asked in prompt), tasks=6)
    assert [group.rewards for group in groups] == [[1]] * 6
    assert not any("<<" in reply for reply in shown.values() if name == "env=gsm8k")


def test_examples_come_from_the_training_rows_and_change_no_task(labels):
    plain, env = (
        load_settings([*labels, "env.system_prompt=Be brief.", *more]).env for more in ([], ["env.examples=3"])
    )
    held_out = {task.prompt for task in plain.tasks("eval")}
    for split in ("train", "eval"):
        assert [(t.id, t.content) for t in env.tasks(split)] == [(t.id, t.content) for t in plain.tasks(split)]
        for task, own in zip(env.tasks(split), plain.tasks(split), strict=True):
            system, *turns, last = task.messages
            assert [system, last] == own.messages
            assert not {turn["content"] for turn in turns} & {*held_out, last["content"]}
    assert sorted(turn["content"] for turn in env.tasks("eval")[0].messages[2::2]) == ["bug", "fee", "spam"]


def test_examples_leave_a_reward_function_its_form(labels):
    write(
        "own.py", "def score(completions, prompts, **_):\n    return [float(c.strip() == 'bug') for c in completions]"
    )
    (group,) = play([*labels, "env.examples=2", "reward=own.py:score"], lambda prompt: "bug")
    assert (group.rewards, len(group.episodes[0].calls[0].messages)) == ([1], 5)


def test_examples_need_replies_to_show():
    rows = write_rows("a.jsonl", [{"prompt": str(n)} for n in range(30)])
    with pytest.raises(UserError, match="needs training rows with a reply"):
        load_settings(["env=dataset", f"env.path={rows}", "env.examples=2"]).env.tasks("train")
