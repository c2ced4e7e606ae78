"""Verdicts: on real runs of a tiny model that are made to go wrong, and on made-up logs."""

import json
import random
import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import assert_counts_add_up, lines, summary, write
from mlflow import MlflowClient

from rlexp.rollout.diagnostics import is_repetitive
from rlexp.runs.verdict import judge
from rlexp.runs.verdict.change import replies
from rlexp.runs.verdict.findings import _collapse
from rlexp.runs.verdict.history import History

CODE = """
    import rlexp

    class Digits(rlexp.Environment):
        def tasks(self, split):
            return [rlexp.Task(prompt=f"{split} {n}", answer=n) for n in range(64)]

        def verify(self, episode):
            right = any(letter in "0123456789" for letter in episode.response) and len(set(episode.response)) > 3
            return rlexp.Score(value=float(right), correct=right)

    class Many(Digits):
        def verify(self, episode):
            return sum(letter in "0123456789" for letter in episode.response) / 16

    class Arbitrary(Digits):
        def tasks(self, split):
            return super().tasks(split)[: 2 if split == "train" else None]

        def verify(self, episode):
            ids = episode.calls[0].ids
            return sum(token % 4 == episode.task.answer % 4 for token in ids) / len(ids)

    class Always(Digits):
        value: int = 1

        def verify(self, episode):
            return self.value

    class Style(rlexp.Reward):
        def score(self, episode):
            return sum(letter in "abcdefgh" for letter in episode.response) / 8
"""
SUM = "reward=weighted reward.terms.verifier.weight=1"
STOPS = "sampler.stop=[" + ",".join(f'"{letter}"' for letter in "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLM") + "]"
# Each one's overrides, its outcome and its first finding.
RUNS = {
    "learns": ("", "improved", None),
    "stalls": ("trainer.lr=4e-5", "unchanged", "never_moved"),
    "repeats": ("trainer.lr=0.5", "collapsed", "collapse"),
    "falls silent": (f"{SUM} reward.terms.length={{weight:8,max_chars:9}} trainer.lr=2e-2", "collapsed", "collapse"),
    "hacks": (
        f"{SUM} reward.terms.style={{type:'mine.py:Style',weight:8}} trainer.lr=1.5e-2",
        "suspect",
        "reward_hacking",
    ),
    "runs away": (f"env=mine.py:Many sampler.max_tokens=16 {STOPS} trainer.lr=1e-2", "suspect", "runaway_length"),
    "overfits": ("env=mine.py:Arbitrary trainer.lr=2e-2", "unchanged", "overfitting"),
}


@pytest.fixture
def train(rlexp, tiny):
    write("mine.py", CODE)
    usual = "env=mine.py:Digits env.on_limit=score sampler.max_tokens=8 trainer.steps=24 trainer.lr=4e-3 eval.every=8"
    usual += " trainer.tasks_per_step=4 trainer.warm_start=0 trainer.schedule=constant tracker=none output_dir=run"
    return lambda *words: rlexp(f"model.name={tiny}", *usual.split(), *words)


def kinds(verdict):
    return [finding["kind"] for finding in verdict["findings"]]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.long
def test_a_run_gets_its_outcome_and_its_advice_mends_it(train, name, seed):
    words, outcome, kind = RUNS[name]
    done = train(*words.split(), f"seed={seed}")
    verdict = summary()["verdict"]
    assert (verdict["outcome"], kinds(verdict)[:1]) == (outcome, [kind] if kind else []), done.out
    assert done.status == (outcome == "collapsed")
    assert name != "hacks" or verdict["parts"]["right"] <= 0 < verdict["parts"]["other_terms"]
    assert not re.search(r"Raise sampler.max_tokens|harder tasks", done.err.partition("Collapse")[2])
    assert sum(verdict["parts"].values()) == pytest.approx(verdict["change"])
    assert verdict["change"] == pytest.approx(summary()["eval"]["after"] - summary()["eval"]["before"])
    assert json.loads(json.dumps(judge(History.read(Path("run"))))) == verdict
    for finding in verdict["findings"][:1]:
        assert finding["evidence"] in done.out and len(finding["samples"]) == 2
        if finding["overrides"]:
            done = train(*words.split(), f"seed={seed}", *finding["overrides"], "output_dir=mended")
            mended = summary("mended")["verdict"]
            assert (mended["outcome"], kinds(mended)) == ("improved", []), done.out


# From step 9 on, it pays for a reply that the verifier calls wrong. The learner does the rest.
TURNS_BAD = """
    class Turns(Digits):
        async def setup(self, resources):
            self._clock = resources.clock

        def verify(self, episode):
            if self._clock.step < 8 or episode.in_evaluation:
                return super().verify(episode)
            return -len(set(episode.response)) / 8
"""


def test_a_collapse_keeps_and_names_the_best_weights(train, rlexp):
    write("mine.py", CODE + TURNS_BAD)
    done = train("env=mine.py:Turns", "trainer.lr=1e-2", "trainer.steps=60")
    assert (done.status, summary()["status"], Path("run/model").exists()) == (1, "collapsed", False)
    assert Path("run/checkpoints/best").resolve().name == "step-00000008" and summary()["steps"] < 60
    command = shlex.split(re.search(r"To go on from there: rlexp (.*)", done.out)[1])
    assert rlexp(*command, "trainer.steps=9", "output_dir=on").status == 0
    assert summary("on")["eval"]["before"] == summary()["curves"]["eval/reward"]["8"] > 0.6


def test_a_collapse_without_evaluations_leaves_the_checkpoint_before_it(train):
    write("mine.py", CODE + TURNS_BAD)
    train("env=mine.py:Turns", "trainer.lr=1e-2", "trainer.steps=60", "eval.tasks=0", "checkpoint.every=4")
    assert summary()["status"] == "collapsed" and len(list(Path("run/checkpoints").glob("step-*"))) == 2


@pytest.mark.parametrize("reward", [1, 0])
def test_a_stretch_of_alike_or_hard_tasks_is_no_collapse(reward):
    held_out = [[(task % 2, False, str(task))] for task in range(20)]
    history = history_of(*[held_out] * 11)
    history.config = CONFIG | {"trainer": {"loss": "ppo", "type": "distill"}, "reward": {}}
    for step in range(1, 11):
        value = 1 if step < 6 else reward
        history.steps.append({"step": step, "reward/mean": value, "groups/usable": float(step < 6)})
        history.add(
            {"step": step, "split": "train", "env": "a", "task_id": task, "reward": value, "fate": "trained"}
            | {"correct": None, "parts": {}, "ending": "", "extracted": "", "response": "no" if step > 5 else str(task)}
            for task in range(4)
        )
    assert judge(history)["outcome"] == "unchanged"


def test_a_run_can_go_back_from_a_collapse_with_a_lower_rate(train):
    done = train("trainer.lr=0.5", "stop.on_collapse=rewind", "eval.every=2")
    assert (done.status, summary()["verdict"]["outcome"]) == (0, "improved"), done.out
    steps = lines("run/metrics.jsonl")
    assert [line["step"] for line in steps] == list(range(1, 25))
    assert steps[-1]["lr"] == pytest.approx(0.5 * 0.2 ** len(summary()["rewinds"])) and steps[-1]["lr"] < 0.5
    assert_counts_add_up()


@pytest.mark.parametrize(("value", "kind"), [(1, "too_easy"), (0, "too_hard")])
def test_tasks_without_signal_are_named_while_the_run_goes(train, value, kind):
    done = train("env=mine.py:Always", f"env.value={value}", "trainer.steps=12", "eval.tasks=8")
    assert (summary()["verdict"]["outcome"], kinds(summary()["verdict"])) == ("unchanged", [kind])
    assert "Warning: The tasks are too" in done.err


def test_a_control_shows_what_is_beyond_shuffled_rewards(train, rlexp):
    done = train(*SUM.split(), "trainer.steps=12", "eval.every=0", "control=true", "tracker=mlflow")
    verdict = summary()["verdict"]
    assert verdict["beyond_control"]["before"] == summary("run/control")["eval"]["after"]
    assert verdict["outcome"] == "improved" and verdict["beyond_control"]["interval"][0] > 0
    assert "is beyond that" in done.out and re.search(r"step  1/12 .* entropy \d.* \[verifier 0\.\d\d\]", done.out)
    ours, theirs = (lines(f"{run}/episodes/train.jsonl")[:32] for run in ("run", "run/control"))
    assert [line["reward"] for line in ours] == [line["reward"] for line in theirs]
    assert [line["advantage"] for line in ours] != [line["advantage"] for line in theirs]
    store = MlflowClient()
    (run,) = store.search_runs(
        store.get_experiment_by_name("rlexp").experiment_id, f"tags.`rlexp.id` = '{summary()['id']}'"
    )
    assert run.data.tags["verdict.outcome"] == "improved" and "beyond that" in run.data.tags["mlflow.note.content"]
    assert rlexp("verdict", "run/control").out.startswith("This run trains on shuffled rewards.")
    assert rlexp("resume=run").out.count("step ") == done.out.splitlines()[-2].count("step ")  # only the verdict


def test_the_control_of_a_fork_outlives_its_parent_and_leaves_no_weights(train, rlexp, monkeypatch):
    train("trainer.steps=2", "eval.every=0")
    monkeypatch.setattr("rlexp.jobs.train.control.gc.collect", lambda: shutil.rmtree("run/checkpoints", True))
    done = rlexp("fork=run", "trainer.steps=6", "control=true", "checkpoint.every=1", "output_dir=fork")
    assert done.status == 0, done.err
    assert summary("fork/control")["eval"]["before"] == summary("run")["eval"]["after"]
    assert "beyond_control" in summary("fork")["verdict"]
    assert not list(Path("fork/control").rglob("*.safetensors"))


def test_a_fault_in_a_rule_does_not_end_the_run(train, monkeypatch):
    monkeypatch.setattr("rlexp.jobs.train.recorder.judge", lambda history: 1 / 0)
    done = train("trainer.steps=2")
    assert (done.status, summary()["status"], done.err.count("There is no verdict")) == (0, "done", 1)


def test_the_best_constant_reply_is_measured_and_an_old_run_is_judged_too(rlexp, tiny):
    write("rows.csv", "question,answer\n" + "".join(f"q{n},{'no' if n % 4 else 'yes'}\n" for n in range(100)))
    job = ["env=dataset", "env.path=rows.csv", "env.eval_path=held.csv", "trainer.warm_start=0", "sampler.max_tokens=3"]
    write("held.csv", "question,answer\n" + "".join(f"h{n},{'no' if n % 5 else 'yes'}\n" for n in range(20)))
    done = rlexp(f"model.name={tiny}", *job, "trainer.steps=1", "tracker=none", "output_dir=run")
    assert 'found, "no", earns 0.800, which the model does not beat' in done.out
    newer = ("verdict", "constant", "chosen", "rewinds", "parent")
    write("run/summary.json", json.dumps({key: value for key, value in summary().items() if key not in newer}))
    assert rlexp("verdict", "run").out.startswith("No change can be told from chance. Held-out reward 0.000 → 0.000")


CONFIG = {"eval": {"envs": []}, "env": {}, "sources": {}, "trainer": {"loss": "ppo"}}


def history_of(*evaluations, sources=None):
    """Each has, for each task, replies as (reward, whether it was cut off, its answer)."""
    history = History(config=CONFIG | {"sources": sources or {}})
    for step, tasks in enumerate(evaluations):
        history.add(
            {"step": step, "split": "eval", "env": "ab"[bool(sources) and task < 3], "task_id": task, "reward": reward}
            | {"correct": None, "parts": {}, "ending": "cut" * cut_off, "extracted": answer, "response": answer}
            for task, replies in enumerate(tasks)
            for reward, cut_off, answer in replies
        )
    return history


def judged(history, steps, **metrics):
    trainer = {"loss": "ppo", "type": "grpo", "lr": 2e-5, "steps": steps, "no_signal_patience": 20, "group_size": 8}
    history.config = CONFIG | {"trainer": trainer, "reward": {}, "eval": {"envs": [], "temperature": 1}}
    history.steps = [{"step": n + 1, "reward/mean": 0.5, "groups/usable": 0.5} | metrics for n in range(steps)]
    return judge(history)


@pytest.mark.parametrize(("steps", "tokens", "rates"), [(3, 2, []), (12, 2, ["6e-05"]), (3, 50, ["0.002"])])
def test_labels_that_repeat_are_no_reason_for_a_far_higher_rate(steps, tokens, rates):
    held_out = [[(task % 2, False, str(task))] for task in range(20)]
    history = history_of(held_out, *[[]] * (steps - 1), held_out)
    verdict = judged(history, steps, **{"entropy/sampled": 0.8, "tokens/mean": tokens})
    assert [finding["overrides"] for finding in verdict["findings"]] == [[f"trainer.lr={rate}"] for rate in rates]


def test_a_warm_starts_gain_does_not_hide_what_rl_lost():
    cold, warm, last = ([[(int(task < right), False, "a")] for task in range(60)] for right in (0, 40, 24))
    history = history_of(warm, [], [], last)
    history.warm_start = history_of(cold).first
    verdict = judged(history, 3)
    assert (verdict["outcome"], kinds(verdict)) == ("suspect", ["lost_ground"])


def test_each_tasks_change_goes_to_the_first_stage_that_failed():
    before = [[(0, True, "")], [(0, False, "")], [(0, False, "3")], [(1, False, "4")], [(1, False, "4")]]
    after = [[(1, False, "4")]] * 4 + [[(1, False, "4"), (0, True, "")]]
    verdict = judge(history_of(before, after))
    assert verdict["parts"] == pytest.approx({"finishing": 0.2 - 0.1, "form": 0.2, "right": 0.2, "other_terms": 0})
    assert verdict["constant"] == {"reply": "4", "reward": 1, "measured": False}


@pytest.mark.parametrize(("solved", "collapsed"), [(20, False), (1, True)])
def test_one_reply_to_all_tasks_is_no_collapse_while_it_solves_more_of_them(solved, collapsed):
    """As on Lean, where `grind` is a way station, and a few batches may draw only theorems that it fails on."""
    before = [[(int(task < 1), False, f"try {task}")] for task in range(40)]
    after = [[(int(task < solved), False, "grind")] for task in range(40)]
    history = history_of(before, *[[]] * 8, after)
    history.config = history.config | {"trainer": {"lr": 1e-5}}
    for step, reward in enumerate([0, 0.3, 0.6, 0.7, 0.7, 0.7, 0, 0, 0], 1):
        history.steps.append({"step": step, "reward/mean": reward, "groups/usable": 0.5})
        history.training[step] = list(replies(history.last if step > 1 else history.first))
    history.training = {step: history.training[step] for step in (1, 7, 8, 9)}
    assert bool(_collapse(history, None)) == collapsed


@pytest.mark.parametrize("seed", range(20))
def test_the_parts_add_up_to_the_change(seed):
    rng = random.Random(seed)

    def replies():
        return [(rng.uniform(-1, 2), rng.random() < 0.3, rng.choice(["", "1"])) for _ in range(rng.randint(1, 4))]

    sources = {"a": {"weight": 1}, "b": {"weight": 3}} if seed % 2 else None
    verdict = judge(history_of(*([replies() for _ in range(count)] for count in (12, 10)), sources=sources))
    assert sum(verdict["parts"].values()) == pytest.approx(verdict["change"]) == verdict["after"] - verdict["before"]


@pytest.mark.parametrize(("tasks", "samples", "level"), [(10, 1, 0.3), (50, 1, 0.05), (200, 1, 0.3), (12, 4, 0.1)])
def test_with_a_rate_of_zero_at_most_one_run_in_twenty_is_called_improved(tasks, samples, level):
    """The replies are drawn anew, which is harder than a real run, whose evaluations share their seeds."""
    rng = random.Random(0)
    outcomes = []
    for _ in range(400):
        chances = [rng.betavariate(2 * level, 2 * (1 - level)) for _ in range(tasks)]
        sides = ([[(int(rng.random() < p), False, "") for _ in range(samples)] for p in chances] for _ in range(2))
        outcomes.append(judge(history_of(*sides))["outcome"])
    print(outcomes.count("improved") / len(outcomes))
    assert outcomes.count("improved") <= 0.05 * len(outcomes)


@pytest.mark.parametrize(
    ("text", "loops"),
    [("OOOOOOOO", True), ("abababab", True), ("So: " + "I think that " * 40, True), ("11", False), ("banking", False),
     ("The answer is 12, since 5 + 7 = 12.", False)],
)  # fmt: skip
def test_a_loop_is_told_from_a_reply(text, loops):
    assert is_repetitive(text) == loops
