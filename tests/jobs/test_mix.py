"""Several sources in one run: their shares, their patience, their config and their own processes."""

import asyncio
import os
import random
from collections import Counter

import pytest
from helpers import assert_counts_add_up, lines, summary, write, write_rows
from simulated import Numbers, buffer_of, without_waiting

from rlexp import Call, Score, UserError
from rlexp.plan.overrides import load_settings
from rlexp.rollout.runner import new_group
from rlexp.rollout.task_stream import TaskStream
from rlexp.rollout.tasks import Tasks


def simulate(steps, sources, **limits):
    """Each source is (seconds of a group at a step, weight), or has a minimum share too."""
    batches, times = [], []

    def player(name, seconds):
        async def run(task, split, draw, size, seed, stages):
            group, version = new_group(name, task, split, draw, size), len(batches)
            await asyncio.sleep(seconds(version))
            for index, episode in enumerate(group.episodes):
                episode.calls, episode.score = [Call(ids=[0], versions=[version])], Score(value=index)
            return group

        return run

    async def main():
        played = {n: (TaskStream(Tasks(Numbers(), 0), 0), player(n, own[0]), *own[1:]) for n, own in sources.items()}
        buffer = buffer_of(played, **{"groups": 4, "max_stale_share": 0.01} | limits)
        for version in range(steps):
            batches.append(await buffer.take(version))
            times.append(asyncio.get_running_loop().time())
        await buffer.close()

    without_waiting(main())
    return batches, times


def shares(batches):
    counts = Counter(group.source for batch in batches for group in batch.groups)
    return {name: count / counts.total() for name, count in counts.items()}


@pytest.mark.parametrize("seed", range(24))
def test_three_to_one_holds_though_the_heavier_source_is_five_times_slower(seed):
    rng = random.Random(seed)
    sources = {"slow": (lambda _: 5 * rng.expovariate(1), 3), "fast": (lambda _: rng.expovariate(1), 1)}
    limits = {"groups": rng.randint(1, 9), "max_staleness": seed % 4, "max_stale_share": rng.choice([0, 0.01, 1])}
    batches, _ = simulate(60, sources, **limits)
    assert shares(batches)["slow"] == pytest.approx(0.75, abs=0.01)
    assert all(len(batch.groups) == limits["groups"] and max(batch.ages) <= seed % 4 for batch in batches)


def test_a_minimum_share_beats_the_weights():
    batches, _ = simulate(50, {"a": (lambda _: 1, 99), "b": (lambda _: 1, 1, 0.3), "c": (lambda _: 1, 0)})
    assert shares(batches) == pytest.approx({"a": 0.7, "b": 0.3})


def test_a_step_waits_its_patience_once_and_a_source_that_returns_has_its_share_back(caplog):
    sources = {"stuck": (lambda step: 100 if step == 2 else 1, 1), "steady": (lambda _: 10, 1)}
    batches, times = simulate(30, sources, patience=20)
    late = [step for step, batch in enumerate(batches) if batch.late["stuck"]]
    assert late[0] == 2 and times[2] - times[1] + 1e-6 >= 40 and times[4] - times[3] == pytest.approx(10)
    assert shares(batches[3:5]) == {"steady": 1} and shares(batches[late[-1] + 1 :]) == {"stuck": 0.5, "steady": 0.5}
    assert "stuck is over 20 s late" in caplog.text and "stuck delivers again" in caplog.text


@pytest.mark.parametrize(
    "words",
    [
        ["sources={arithmetic:3,countdown:1}"],
        ["sources=[arithmetic,countdown]", "sources.arithmetic.weight=3"],
        ["sources.arithmetic=3", "sources.countdown.env=countdown"],
        ["experiment=both"],
        ["sources={arithmetic:3,countdown:{min_share:0,weight:9}}", "sources.countdown=1"],
        ["experiment=both", "sources.trail=1", "~sources.trail"],
    ],
)
def test_ways_to_write_a_mix(words, tmp_path):
    write("conf/experiment/both.yaml", "# @package _global_\nsources:\n  arithmetic: 3\n  countdown:\n")
    settings = load_settings(words, [tmp_path / "conf"])
    assert [(one.name, one.share.weight) for one in settings.sources] == [("arithmetic", 3), ("countdown", 1)]
    alone = [load_settings([f"env={one.name}"]).sampler.max_tokens for one in settings.sources]
    assert [one.sampler.max_tokens for one in settings.sources] == alone
    assert settings.trainer.lr == 1e-6  # not the default environment's


def test_each_source_has_its_own_options_reward_and_agent():
    words = ["sources.a={env:dataset,path:a.csv,reward:length,agent:react,max_tokens:9}", "sources.b.env=dataset"]
    words += ["sources.b.env.path=b.csv", "sources.a.reward.max_chars=7", "reward=format", "reward.pattern=x"]
    words += ["sources.a=2"]  # which keeps the rest
    a, b = load_settings(words).sources
    assert (a.env.path, a.reward.max_chars, type(a.agent).__name__, a.share.max_tokens) == ("a.csv", 7, "React", 9)
    assert (b.env.path, b.reward.pattern) == ("b.csv", "x")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("sources=[trail] env=countdown", "no effect beside sources"),
        ("sources={nope:1}", "sources.nope: env=nope does not exist"),
        ("sources={trail:0}", "weight of 0"),
        ("sources={trail:-1}", "sources.trail.weight"),
        ("sources.trail.min_share=0.6 sources.countdown.min_share=0.6", "add up to 1.2"),
        ("sources.trail.wieght=2", "sources.trail.wieght: .* Did you mean weight"),
        ("sources.trail.flagz=2", "sources.trail.env.flagz: .* Did you mean flags"),
        ("sources=[trail] trainer=sft", "one environment"),
        ("sources=[trail] eval.envs=[trail]", "name trail is taken"),
        ("sources=trail:3", "write a map"),
        ("sources=3", "names no environment"),
    ],
)
def test_mistakes(words, cause):
    with pytest.raises(UserError, match=cause):
        load_settings(words.split())


def test_a_mix_trains_resumes_and_is_evaluated_by_source(rlexp, toy):
    write_rows("rows.jsonl", [{"prompt": f"Say {n}", "answer": str(n)} for n in range(80)])
    mix = ["sources={arithmetic:2,own:{env:dataset,path:rows.jsonl}}", "sampler.max_tokens=4", "eval.tasks=4"]
    mix += [f"sources.{name}.on_limit=score" for name in ("arithmetic", "own")]
    job = [word for word in toy if not word.startswith("env.")] + mix + ["trainer.schedule=constant", "tracker=none"]
    job.append("trainer.tasks_per_step=4")
    assert "The first task of own" in rlexp(*job, "dry_run=true").out
    assert "arithmetic (67%), own (33%)" in (out := rlexp(*job, "output_dir=whole").out)
    first = lines("whole/metrics.jsonl")[0]
    assert f"(arithmetic {first['sources/arithmetic/reward/mean']:.2f}, own " in out
    before = [episode for episode in lines("whole/episodes/eval.jsonl") if not episode["step"]]
    assert f"Sampling {len(before)} held-out episodes" in out and out.count("Sampling ") == 1
    assert rlexp(*job, "trainer.steps=1").status == rlexp("resume=run", "trainer.steps=3").status == 0
    whole, resumed = (
        [(e["group_id"], e["response"]) for e in lines(f"{r}/episodes/train.jsonl")] for r in ("whole", "run")
    )
    assert whole == resumed and Counter(name.partition("-")[0] for name, _ in whole) == {"arithmetic": 64, "own": 32}
    last, scores = lines("run/metrics.jsonl")[-1], summary()["eval"]
    assert last["sources/own/share"] + last["sources/arithmetic/share"] == 1 and "sources/own/reward/mean" in last
    assert scores["after"] == pytest.approx((2 * last["eval/arithmetic/reward"] + last["eval/own/reward"]) / 3)
    assert scores["envs"].keys() == {"arithmetic", "own"}
    assert rlexp("eval", *mix, "model.name=run", "output_dir=scored").status == 0
    assert summary("scored")["results"].keys() == {"arithmetic", "own"}


CRASHING = """
import os, pathlib, rlexp
class Crashing(rlexp.Environment):
    def tasks(self, split):
        return [rlexp.Task(prompt=f"{split} {n}") for n in range(50)]
    async def setup(self, resources):
        self._clock = resources.clock
    def verify(self, episode):
        with open("pids", "a") as file:
            print(os.getpid(), file=file)
        if self._clock.step == 1 and not pathlib.Path("crashed").exists():
            pathlib.Path("crashed").touch()
            os._exit(1)
        return len(episode.response) % 2
"""


def test_an_isolated_source_that_crashes_is_restarted(rlexp, tiny, caplog):
    write("own.py", CRASHING)
    own = "sources.own={env:'own.py:Crashing',isolate:true,on_limit:score}"
    done = rlexp(f"model.name={tiny}", own, "sources.arithmetic=1", "sampler.max_tokens=4", "trainer.steps=3",
                 "eval.tasks=0", "tracker=none", "output_dir=run")  # fmt: skip
    assert done.status == 0 and "the process of own" in caplog.text + done.err, done.err
    with open("pids") as file:
        assert len(pids := set(map(int, file))) == 2 and os.getpid() not in pids
    assert [line["sources/own/share"] for line in lines("run/metrics.jsonl")] == [0.5] * 3
    assert "error" not in summary()["episodes"]
    assert_counts_add_up()
