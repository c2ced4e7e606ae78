"""`trainer.adaptive`, on a tiny model."""

import json
import random
from collections import Counter, defaultdict
from math import log
from statistics import fmean

import pytest
from helpers import assert_counts_add_up, lines, write

from rlexp import Environment
from rlexp.core.records import Call, Episode, Group, Score, Task
from rlexp.models.network import Network
from rlexp.rollout.adaptive import is_settled, stages_for
from rlexp.rollout.curriculum import Curriculum
from rlexp.rollout.diagnostics import TokenLimit, why_no_signal
from rlexp.rollout.metrics import train_metrics
from rlexp.rollout.runner import CUT_OFF
from rlexp.rollout.task_stream import RETRY, TaskStream
from rlexp.rollout.tasks import Tasks

CODE = """
    import rlexp

    class Half(rlexp.Environment):
        def tasks(self, split):
            return [rlexp.Task(id=f"t{n}", prompt=f"{split} {n}", answer=n % 2) for n in range(8) if split == "train"]

        def verify(self, episode):
            return not episode.task.answer or episode.calls[0].ids[0] % 2 == 1

    class Ranks(rlexp.Reward):
        def score_group(self, group):
            return list(range(len(group.episodes)))
"""


@pytest.fixture
def train(rlexp, tiny):
    write("mine.py", CODE)
    usual = "env=mine.py:Half env.on_limit=score sampler.max_tokens=2 trainer.lr=1e-4 trainer.schedule=constant"
    usual += " trainer.tasks_per_step=4 trainer.warm_start=0 trainer.adaptive=true eval.tasks=0 tracker=none"

    def run(*words):
        done = rlexp(f"model.name={tiny}", *usual.split(), *words)
        assert done.status == 0, done.err
        return done.out

    return run


def groups_of(run):
    groups = defaultdict(list)
    for line in lines(f"{run}/episodes/train.jsonl"):
        groups[line["step"], line["group_id"], line["task_id"]].append(line["reward"])
    return groups


def test_rollouts_go_to_the_tasks_that_teach_and_a_resume_is_exact(train, rlexp):
    train("trainer.steps=24", "output_dir=run")
    assert_counts_add_up("run")
    groups = groups_of("run")
    assert all(len(own) == (4 if all(own[:4]) else 8) for own in groups.values())  # no reply is likely
    sizes = Counter(step for step, _, _ in groups)
    assert (sizes[1], sizes[9], sizes[24]) == (4, 5, 5)
    drawn = Counter(int(task[1:]) % 2 for step, _, task in groups if step > 6)
    assert 0 < drawn[0] < drawn[1] / 3
    for line in lines("run/metrics.jsonl"):
        fair = [fmean(own) for key, own in groups.items() if key[0] == line["step"]]
        assert line["reward/mean"] == pytest.approx(fmean(fair))
        assert line["groups/ended_early"] == fmean(
            len(own) < 8 for key, own in groups.items() if key[0] == line["step"]
        )
    train("trainer.steps=9", "output_dir=halves")
    assert rlexp("resume=halves", "trainer.steps=24").status == 0
    assert groups_of("halves") == groups


def test_groups_that_were_replaced_count_as_a_saving(train):
    train("trainer.steps=2", "trainer.refills=3", "output_dir=run")
    assert lines("run/metrics.jsonl")[1]["episodes/trained"] == 5 * 8


def test_the_first_episodes_are_those_of_a_plain_run_also_in_workers(train):
    train("trainer.steps=1", "trainer.adaptive=false", "output_dir=plain")
    train("trainer.steps=1", "runtime.workers=1", "output_dir=run")
    expected = {key: own[:4] if all(own[:4]) else own for key, own in groups_of("plain").items()}
    assert groups_of("run") == expected != groups_of("plain")


@pytest.mark.parametrize(("limit", "size"), [(2, 1), (65, 4)])
def test_a_sure_model_stops_after_one_short_reply_or_half_of_its_long_ones(train, monkeypatch, limit, size):
    logits = Network.logits
    monkeypatch.setattr(Network, "logits", lambda *given, samples=False: logits(*given) * (1e5 if samples else 1))
    train("trainer.steps=1", f"sampler.max_tokens={limit}", "output_dir=run")
    assert [len(own) for own in groups_of("run").values()] == [size] * 4
    assert_counts_add_up("run")


def reply(text, probability=None, reward=1, others=()):
    logprobs = [] if probability is None else [log(probability) / 2]
    episode = Episode(task=Task(prompt=""), calls=[Call(text=text, logprobs=logprobs)] * 2 + [*others])
    episode.score = None if reward is None else Score(value=reward)
    return episode


@pytest.mark.parametrize(
    ("episodes", "settled"),
    [
        ([reply("a", 0.91)], True),
        ([reply("a", 0.89)], False),
        ([reply("a", 0.5)] * 4, False),
        ([reply("a", 0.5)] * 3 + [reply("b", 0.45)], True),
        ([reply("a", 0.5)] * 3 + [reply("b", 0.45, reward=0)], False),
        ([reply(text, 0.01) for text in "abcd"], True),
        ([reply(text, 0.01) for text in "abcc"], False),
        ([reply(text, 0.01, reward=0) for text in "abcd"], False),
        ([reply("a", 0.91, reward=0)], True),
        ([reply("a", 0.99, reward=None)], False),
        ([reply("a")], False),
        ([reply("a", 0.99, others=[Call(text="a helper's")])], False),
    ],
)
def test_a_group_is_settled_once_its_replies_are_the_likely_ones_or_are_right_and_all_differ(episodes, settled):
    assert is_settled(Group(episodes=episodes, skipped=8 - len(episodes))) == settled


class Numbered(Environment):
    def tasks(self, split):
        return (Task(id=str(n), prompt=f"{split} {n}") for n in range(1000) if split == "train")


def take(stream, rights, count=4):
    """A step's draws with their tasks. `rights` says how many of each draw's eight episodes are right."""
    draws = [stream.draw_by_history() for _ in range(count)]
    taken = {draw: stream._pending[draw].id for draw in draws}
    stream.note({draw: Group(episodes=[reply("a", reward=n < rights(draw)) for n in range(8)]) for draw in draws})
    stream.consume(draws)
    return taken


@pytest.mark.parametrize(
    ("rights", "retries"), [([0], 0), ([3], 0), ([8], 0), ([2, 3], 1), ([1, 0, 0, 2, 8], 4), ([1] + [0] * 20, 8)]
)
def test_a_task_with_a_rare_success_comes_again_until_it_is_learnt_or_has_had_its_turns(rights, retries):
    stream = TaskStream(Tasks(Numbered(), 0), 0)
    steps = [take(stream, lambda draw: 4 if draw % RETRY else rights[draw // RETRY]) for _ in range(12)]
    assert [steps[0][0] in step.values() for step in steps] == [True] * (1 + retries) + [False] * (11 - retries)
    assert all(len(set(step.values())) == 4 for step in steps)


def test_a_task_that_is_drawn_often_waits_for_one_retry_at_most():
    class One(Environment):
        def tasks(self, split):
            return [Task(prompt="only")] if split == "train" else []

    stream = TaskStream(Tasks(One(), 0), 0)
    take(stream, lambda _: 1)
    assert stream.position()["retries"] == [RETRY + 3]
    take(stream, lambda _: 4)
    assert not stream.position()["retries"]


def test_nothing_is_retried_without_a_success_amid_much_signal_or_under_a_curriculum():
    class Adapting(Numbered):
        def adapt(self, task, progress):
            return task

    stream = TaskStream(Tasks(Numbered(), 0), 0)
    stream.note({stream.draw(): Group(episodes=[reply("a", reward=-n / 10) for n in range(8)])})
    assert not stream.position()["retries"]
    take(stream, lambda _: 1, count=5)
    assert not stream.position()["retries"]
    stream = TaskStream(Tasks(Adapting(), 0), 0, Adapting())
    take(stream, lambda _: 1)
    assert not stream.position()["retries"]


def test_retries_take_a_quarter_of_the_draws_and_the_least_tried_go_first():
    stream = TaskStream(Tasks(Numbered(), 0), 0)
    steps = [take(stream, lambda _: 1) for _ in range(30)]
    assert all(Counter(draw // RETRY for draw in step) == {0: 3, 1: 1} for step in steps[1:])
    assert len(stream.position()["retries"]) == 64
    assert sum(draw >= RETRY for draw in take(stream, lambda _: 1, count=16)) == 4


@pytest.mark.parametrize("seed", range(10))
def test_retries_resume_exactly_whether_they_wait_or_are_under_way(seed):
    def rights(draw):
        return random.Random(f"{seed} {draw}").choice([0, 0, 1, 2, 5])

    whole, first, second = (TaskStream(Tasks(Numbered(), 0), 0) for _ in range(3))
    expected = [take(whole, rights, count=5) for _ in range(20)]
    found = [take(first, rights, count=5) for _ in range(5 + seed)]
    for _ in range(seed % 6):
        first.draw_by_history()
    second.seek(json.loads(json.dumps(first.position())))
    found += [take(second, rights, count=5) for _ in range(15 - seed)]
    assert found == expected
    assert second.position() == whole.position()


def test_a_group_that_ended_early_weighs_as_a_whole_one_in_means_and_curricula():
    class Counts(Environment):
        def observe(self, group, progress):
            progress["rewards"] = progress.get("rewards", []) + group.rewards

    groups = [Group(episodes=[reply("a")], skipped=7), Group(episodes=[reply("b", reward=n % 2) for n in range(8)])]
    metrics = train_metrics(groups)
    assert (metrics["reward/mean"], metrics["episodes/unused"]) == (0.75, 9)
    curriculum = Curriculum(Counts(), lambda _: False)
    curriculum.observe(groups)
    assert fmean(curriculum.progress["rewards"]) == 0.75


def test_groups_that_ran_on_are_not_taken_for_most_of_a_step():
    cut_off = Episode(task=Task(prompt=""), ending=CUT_OFF, score=Score(value=0))
    long = Group(episodes=[cut_off] * 8)
    short = Group(episodes=[reply("a")], skipped=7)
    assert "cut off" not in why_no_signal([long, short, short], TokenLimit(12))
    assert "16 of 24 episodes were cut off" in why_no_signal([long, long, short], TokenLimit(12))


def test_half_of_an_odd_group_is_rounded_up():
    assert stages_for(5, 64) == (1, 3)


def test_a_reward_for_whole_groups_sees_them_whole(train):
    train("trainer.steps=1", "reward=mine.py:Ranks", "output_dir=run")
    assert list(groups_of("run").values()) == [list(range(8))] * 4


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("trainer=reinforce", "advantage=reinforce"),
        ("trainer=sft", "demonstrations"),
        ("trainer.group_size=3", "group_size"),
        ("trainer.credit=discounted", "credit=discounted"),
    ],
)
def test_it_is_refused_where_it_would_lose_signal_or_save_nothing(rlexp, word, cause):
    done = rlexp(word, "trainer.adaptive=true")
    assert done.status == 2 and "adaptive" in done.err and cause in done.err


def test_the_plan_gives_its_draws_as_an_estimate(train):
    assert "The run draws about 50:" in train("trainer.steps=10", "dry_run=true")
