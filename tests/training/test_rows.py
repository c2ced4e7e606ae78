import math
from dataclasses import replace

import pytest
from builders import call, episode, rows_of

from rlexp import Group, Score
from rlexp.rollout.diagnostics import TokenLimit, why_no_signal
from rlexp.rollout.metrics import train_metrics
from rlexp.training.advantages import BASELINES
from rlexp.training.credit import Rollout, assign
from rlexp.training.trainer import Trainer


def estimate(name, scale, groups, **more):
    rollouts = [[Rollout(episode(reward), reward, [call([1], [2])]) for reward in group] for group in groups]
    return [[a for (a,) in group] for group in assign(rollouts, Trainer(advantage=name, advantage_scale=scale, **more))]


@pytest.mark.parametrize(
    ("name", "winner", "loser"),
    [("grpo", 1.4997, -0.4999), ("dr_grpo", 0.75, -0.25), ("rloo", 1, -1 / 3), ("reinforce", 1, 0),
     ("reinforce_pp", 1.6036, -0.5345), ("prpo", 1.2910, -0.7746)],
)  # fmt: skip
def test_estimators(name, winner, loser):
    assert estimate(name, "auto", [[1, 0, 0, 0], [1, 1, 0, 0]])[0] == pytest.approx([winner, *[loser] * 3], abs=1e-4)


@pytest.mark.parametrize("name", sorted(set(BASELINES) - {"reinforce"}))
def test_equal_lone_and_missing_rewards_give_exactly_zero(name):
    assert estimate(name, "auto", [[0.1] * 3, [1.0], []]) == [[0, 0, 0], [0], []]


def test_the_spreads_conventions_and_the_clip():
    for options, expected in (
        ({"advantage_std": "population"}, [1.7320, -0.5773]),
        ({"advantage_std": "sample"}, [1.5, -0.5]),
        ({"advantage_std": "sample", "advantage_clip": 1}, [1, -0.5]),
        ({"advantage_clip": 0.3}, [0.3, -0.3]),
    ):
        assert estimate("grpo", "auto", [[1, 0, 0, 0]], **options)[0][:2] == pytest.approx(expected, abs=1e-4)
    assert estimate("reinforce_pp", "auto", [[1, 0, 0, 0], [1, 1, 0, 0]])[1][1:3] == pytest.approx(
        [1.069, -1.069], abs=1e-4
    )
    rows = rows_of([episode(1, 1, 1, 1), episode(0, 1)], advantage_std="population")
    assert [row.advantages[0] for row in rows] == pytest.approx([1, 1, 1, -1], abs=1e-4)


def test_advantages_come_before_expansion():
    rows = rows_of([episode(1, 1, 1, 1), episode(0, 1)], advantage="rloo")
    assert [row.advantages for row in rows] == [[1], [1], [1], [-1]]


def test_turns_merge_by_ids_and_only_sampled_tokens_of_trained_roles_count():
    chat = episode(1)
    chat.calls = [call([1, 2], [3]), call([1, 2, 3], [8], "judge"), call([1, 2, 3, 4], [5, 6]), call([1, 9], [7])]
    assert [(row.ids, row.positions, row.logprobs) for row in rows_of([chat], advantage="reinforce")] == [
        ([1, 2, 3, 4, 5, 6], [2, 4, 5], [-3, -5, -6]),
        ([1, 9, 7], [2], [-7]),
    ]


def test_each_role_has_a_baseline_of_its_own():
    pair = [episode(1), episode(0)]
    for one, critic in zip(pair, (0, 4), strict=True):
        one.calls = [call([1], [2]), call([3], [4], "critic")]
        one.score.roles["critic"] = critic
    rows = rows_of(pair, advantage="dr_grpo", roles=["policy", "critic"])
    assert [row.advantages for row in rows] == [[0.5], [-0.5], [-2], [2]]


@pytest.mark.parametrize(
    ("normaliser", "totals"),
    [("token_mean", [0.1, 0.2, 0.3, 0.4]), ("rollout_mean", [1 / 12, 1 / 6, 1 / 4, 1 / 2]),
     ("rollout_sum", [1, 2, 3, 4]), ("turn_mean", [1 / 6, 1 / 6, 1 / 6, 1 / 2]), ("row_mean", [0.25] * 4),
     ("row_sum", [0.5, 1, 1.5, 2]), ("constant", [1 / 16, 1 / 8, 3 / 16, 1 / 4])],
)  # fmt: skip
def test_normalisers(normaliser, totals):
    rows = rows_of([episode(1, 2, 4, 6), episode(0, 8)], normaliser=normaliser)
    assert [sum(row.weights) for row in rows] == pytest.approx(totals)
    losses = {"token_mean": -0.2, "row_mean": -0.5, "row_sum": -1, "rollout_sum": -2, "constant": -0.125}
    loss = -sum(sum(row.weights) * math.copysign(1, row.advantages[0]) for row in rows)
    assert loss == pytest.approx(losses.get(normaliser, 0))


def test_a_group_without_signal_is_skipped_but_stays_in_the_denominator():
    flat = [episode(1, 3), episode(1, 3)]
    assert [row.weights for row in rows_of([episode(1, 1), episode(0, 1)], flat)] == [[1 / 8], [1 / 8]]
    assert [one.fate for one in flat] == ["no_signal"] * 2
    assert len(rows_of(flat, kl=0.1)) == 2


def test_an_unscored_episode_is_out_of_the_baseline_and_counted():
    group = [episode(1, 1), episode(None, 5), episode(0, 1)]
    assert [(r.advantages, r.weights) for r in rows_of(group, advantage="dr_grpo")] == [([0.5], [0.5]), ([-0.5], [0.5])]
    metrics = train_metrics([Group(episodes=group)])
    assert (metrics["episodes/error"], metrics["episodes/trained"], metrics["reward/mean"]) == (1, 2, 0.5)


def test_masked_replies_leave_the_denominator_but_not_the_length_metrics():
    group = [episode(1, 2), episode(0, 16, status="truncated")]
    assert [row.weights for row in rows_of(group, mask_truncated=True)] == [[0.5, 0.5]]
    metrics = train_metrics([Group(episodes=group)])
    assert (metrics["tokens/mean"], metrics["truncated"], metrics["episodes/masked"]) == (9, 0.5, 1)
    assert rows_of([episode(i, 16, status="truncated") for i in (0, 1)], mask_truncated=True) == []


def test_an_episode_without_tokens_gives_no_row():
    assert [row.advantages for row in rows_of([episode(1), episode(0, 1)], advantage="dr_grpo")] == [[-0.5]]


def test_all_right_and_all_wrong_groups_are_told_apart():
    right, wrong = (Group(episodes=[episode(reward, 1), episode(reward, 1)]) for reward in (1, 0))
    metrics = train_metrics([right, wrong, wrong, wrong])
    assert [metrics[f"groups/{kind}"] for kind in ("usable", "all_right", "all_wrong")] == [0, 0.25, 0.75]
    penalised, partial = (Group(episodes=[episode(reward, 1), episode(reward, 1)]) for reward in (-0.5, 0.04))
    metrics = train_metrics([penalised, partial])
    assert (metrics["groups/all_right"], metrics["groups/all_wrong"]) == (0, 0.5)
    assert "replies are empty" in why_no_signal([right], TokenLimit(16))
    for one in (*right.episodes, *wrong.episodes):
        one.calls = [replace(one.calls[0], text="12")]
    assert "harder tasks" in why_no_signal([right], TokenLimit(16))
    assert "easier tasks" in why_no_signal([wrong], TokenLimit(16))


def walk(*steps):
    """One row, from an (observation, reward) for each turn."""
    one = episode(sum(reward for _, reward in steps))
    one.score.parts["steps"] = one.score.value
    for turn, (seen, reward) in enumerate(steps):
        messages = [{"role": "assistant", "content": str(turn)}, {"role": "user", "content": seen}]
        one.calls.append(replace(call([1, 7] * turn + [1], [7]), messages=messages, reward=reward))
    return one


def walks():
    return [walk(("s0", 0), ("s1", 1)), walk(("s0", 0), ("s2", 0), ("s1", 1)), walk(("s0", 0), ("s1", 0))]


def test_gigpo_centres_returns_among_the_steps_that_saw_the_same():
    rows = rows_of(walks(), advantage="dr_grpo", credit="gigpo", discount=0.5)
    expected = [[0.5833, 0.6667], [0.3333, 0.3333, 0.6667], [-0.9167, -1.3333]]
    assert [row.advantages for row in rows] == [pytest.approx(own, abs=1e-4) for own in expected]


def test_discounted_returns():
    rows = rows_of(walks(), advantage="reinforce", credit="discounted", discount=0.5)
    assert [row.advantages for row in rows] == [pytest.approx([0.5, 1]), pytest.approx([0.25, 0.5, 1])]


@pytest.mark.parametrize("advantage", BASELINES)
@pytest.mark.parametrize("options", [{"credit": "gigpo", "step_weight": 0}, {"credit": "discounted", "discount": 1}])
def test_step_credit_reduces_to_the_episodes(advantage, options):
    assert rows_of(walks(), advantage=advantage, **options) == rows_of(walks(), advantage=advantage)


def test_turn_weights_do_not_depend_on_merging():
    merged = episode(1)
    merged.calls = [call([1], [2, 2]), call([1, 2, 2], [4] * 4)]
    (row,) = rows_of([merged], advantage="reinforce", normaliser="turn_mean")
    assert row.weights == [1 / 4] * 2 + [1 / 8] * 4


def test_a_dropped_episode_is_in_no_baseline():
    group = [episode(1, 1), episode(0, 1), episode(0, 5, status="max_turns")]
    group[2].fail("used up its turns", "max_turns")
    assert [row.advantages for row in rows_of(group, advantage="dr_grpo")] == [[0.5], [-0.5]]
    assert group[2].fate == "dropped"


def test_returns_are_not_blown_up_by_rollouts_that_nearly_agree():
    close = [walk(("a", 0.1), ("b", 0.2)), walk(("a", 0), ("b", 0), ("c", 0.3))]
    assert 0.5 < max(abs(a) for row in rows_of(close, credit="discounted") for a in row.advantages) < 3


def test_a_forfeit_does_not_refund_the_costs_of_its_steps():
    looper = walk(*[("a", -0.1)] * 20)
    looper.score = Score(value=0)
    lost, won = rows_of([looper, walk(("a", -0.1), ("a", 0.9))], credit="discounted")
    assert max(lost.advantages) < 0 < min(won.advantages)
