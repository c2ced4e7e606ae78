"""The buffer on a simulated clock, the importance correction, and whole runs with staleness."""

import asyncio
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from builders import random_rows
from helpers import assert_counts_add_up, lines, make_learner, summary, write
from simulated import Numbers, buffer_of, without_waiting
from stock import gradient_of

from rlexp import Call, Score
from rlexp.rollout.metrics import staleness
from rlexp.rollout.runner import new_group
from rlexp.rollout.task_stream import TaskStream
from rlexp.rollout.tasks import Tasks
from rlexp.training.learner import TrlLearner


def simulate(steps, seconds_of, signal_of=lambda draw: True, position=None, **limits):
    """Each group samples a token as it starts, and has as many more as it takes seconds."""
    seen = SimpleNamespace(batches=[], version=0, source=TaskStream(Tasks(Numbers(), 0), 0))

    async def run(task, split, draw, size, seed, stages):
        group, oldest = new_group("n", task, split, draw, size), seen.version
        await asyncio.sleep(seconds := seconds_of(draw))
        for index, episode in enumerate(group.episodes):
            episode.calls = [Call(ids=[0] * int(1 + seconds), versions=[oldest, seen.version])]
            episode.score = Score(value=index * signal_of(draw))
        return group

    async def main():
        if position:
            seen.source.seek(position)
        buffer = buffer_of({"n": (seen.source, run, 1)}, **{"groups": 4, "max_stale_share": 0.01} | limits)
        for _ in range(steps):
            seen.batches.append(await buffer.take(seen.version))
            await asyncio.sleep(0.1)
            seen.version += 1
        seen.seconds = asyncio.get_running_loop().time()
        await buffer.close()

    without_waiting(main())
    return seen


def draws(groups):
    return [int(group.id.rpartition("-")[2]) for group in groups]


def one_in_ten_is_slow(draw):
    return 20 if random.Random(draw).random() < 0.1 else 1


@pytest.mark.parametrize("seed", range(30))
def test_no_group_is_too_old_and_each_draw_is_consumed_once_across_a_resume(seed):
    rng = random.Random(seed)
    limits = {"groups": rng.randint(1, 5), "max_staleness": seed % 4, "refills": rng.randrange(3)}
    limits["max_stale_share"] = rng.choice([0, 0.05, 1])
    work = (lambda draw: rng.expovariate(1) ** 3, lambda draw: draw % 3 > 0)
    first = simulate(15, *work, **limits)
    second = simulate(15, *work, position=first.source.position(), **limits)
    for version, batch in [*enumerate(first.batches), *enumerate(second.batches)]:
        assert len(batch.groups) == limits["groups"]
        assert all(version - group.oldest_version <= limits["max_staleness"] for group in batch.groups)
        assert all(version - group.oldest_version > limits["max_staleness"] for group in batch.stale)
        assert len(batch.replaced) <= limits["refills"] * limits["groups"]
        assert not (batch.stale and limits["max_staleness"] * limits["max_stale_share"] == 0)
    position = second.source.position()
    consumed = [draw for batch in first.batches + second.batches for draw in draws(batch.all)]
    assert sorted(consumed + position["pending"]) == list(range(position["drawn"]))


def test_without_staleness_a_step_has_the_next_draws_whatever_their_timing():
    assert [draws(batch.groups) for batch in simulate(2, lambda draw: 9 - draw).batches] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_one_slow_group_holds_up_no_step_and_is_counted_by_its_length():
    seen = simulate(100, lambda draw: 30 if draw == 5 else 1, max_staleness=2)
    assert seen.seconds < 1.1 * simulate(100, lambda draw: 1, max_staleness=2).seconds
    (batch,) = [batch for batch in seen.batches if batch.stale]
    assert (draws(batch.stale), batch.stale[0].episodes[0].fate) == ([5], "stale")
    shares = {name: value for name, value in staleness(batch).items() if "share" in name}
    assert shares == {"stale_share": 0.2, "stale_share/tokens_up_to_16": 0, "stale_share/tokens_up_to_32": 1}


def test_a_slow_tenth_stays_in_training_unless_the_user_would_rather_not_wait():
    def outcome(**limits):
        seen = simulate(400, one_in_ten_is_slow, **limits)
        trained = Counter(one_in_ten_is_slow(draw) for batch in seen.batches for draw in draws(batch.groups))
        return seen.seconds, trained[20] / trained.total()

    strict, overlapped, hasty = outcome(), outcome(max_staleness=2), outcome(max_staleness=2, max_stale_share=1)
    assert (strict[0] / overlapped[0] > 1.8, strict[1] - overlapped[1] < 0.011, hasty[1] < 0.02) == (True, True, True)


def test_groups_without_signal_are_replaced_within_a_bound():
    (batch,) = simulate(1, lambda draw: 1, lambda draw: draw in (1, 5, 7), refills=2).batches
    assert (draws(batch.groups), draws(batch.replaced)) == ([1, 5, 7, 8], [0, 2, 3, 4, 6])
    assert {episode.fate for group in batch.replaced for episode in group.episodes} == {"no_signal"}


@pytest.mark.parametrize("loss", ["ppo", "cispo", "own.py:loss"])
def test_each_token_counts_by_its_capped_importance_ratio(tiny, loss):
    write("own.py", "def loss(logprobs, advantages): return -logprobs * advantages")
    plain, corrected = (make_learner(tiny, kl=0.1, loss=loss) for _ in range(2))
    corrected._job = replace(corrected._job, off_policy=True)
    rng, stale, by_hand = random.Random(0), [], []
    rows = random_rows(0, 5)
    for row, own in zip(rows, asyncio.run(plain.logprobs(rows)), strict=True):
        ratios = [rng.choice([0.1, 1, 1.5, 40]) for _ in own]
        stale.append(replace(row, logprobs=(torch.tensor(own) - torch.tensor(ratios).log()).tolist()))
        by_hand.append(replace(row, advantages=[row.advantages[0] * min(ratio, 2) for ratio in ratios]))
    metrics = corrected.backward(stale)
    plain.backward(by_hand)
    torch.testing.assert_close(gradient_of(corrected.trl.model), gradient_of(plain.trl.model), atol=1e-5, rtol=1e-4)
    assert 0.1 < metrics["importance/capped"] < 0.4


def test_a_run_with_staleness_learns_and_resumes(rlexp, toy):
    job = [*toy, "trainer.max_staleness=2", "trainer.refills=1", "eval.tasks=64", "trainer.schedule=constant"]
    assert rlexp(*job, "trainer.steps=10").status == 0
    assert rlexp("resume=run", "trainer.steps=20").status == 0
    assert summary()["eval"]["after"] > summary()["eval"]["before"] + 0.3
    assert_counts_add_up()
    metrics = lines("run/metrics.jsonl")
    assert max(line["staleness/max"] for line in metrics) == 2
    assert max(metrics[step - 1]["logprob_gap/fresh"] for step in (1, 2, 4, 8, 16)) < 1e-3
    assert sum(line["groups/replaced"] for line in metrics) > 0
    for line in metrics:
        parts = sum(line[f"time/{phase}"] for phase in ("sample", "update", "publish", "record"))
        assert (parts <= line["time/step"], 0 < line["learner/idle_share"] < 1) == (True, True)
    used = Counter(line["group_id"] for line in lines("run/episodes/train.jsonl") if line["fate"] != "unused")
    assert set(used.values()) == {8}


def test_a_sampler_that_ignores_new_weights_is_noticed_despite_staleness(rlexp, toy, tiny, monkeypatch):
    frozen, publish = make_learner(tiny).network, TrlLearner.publish

    async def without_effect(self, version):
        return replace(await publish(self, version), handle=frozen)

    monkeypatch.setattr(TrlLearner, "publish", without_effect)
    assert "logprobs differ" in rlexp(*toy, "trainer.max_staleness=2", "trainer.steps=4", "eval.tasks=0").err
