"""Several updates a step and the usual settings, against whole steps of stock TRL."""

import asyncio
import dataclasses
import random

import pytest
import torch
import trl.trainer.grpo_trainer
from builders import forked_rows, random_groups
from helpers import make_learner, write
from stock import MAX_TOKENS, SIZE, TASKS, as_groups, gradient_of, learner_like, run_stock, trained
from trl import GRPOConfig

from rlexp import UserError
from rlexp.core.records import Row
from rlexp.training.rows import make_rows
from rlexp.training.trl_options import OURS, Passed
from rlexp.training.updates import cut, update

PPO = """
import torch

def loss(logprobs, old_logprobs, advantages, clip_low, clip_high):
    ratio = (logprobs - old_logprobs).exp()
    return -torch.min(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)
"""
GSPO = {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.02, "epsilon_high": 0.03}
HALVES = {"steps_per_generation": 2, "per_device_train_batch_size": TASKS * SIZE // 2}
# Ours, and stock's.
CASES = {
    "ppo": ({"clip_high": 0.28}, {"epsilon_high": 0.28}),
    "gspo": ({"loss": "gspo", "normaliser": "rollout_mean", "clip_low": 0.02, "clip_high": 0.03}, GSPO),
    "cispo": ({"loss": "cispo", "clip_high": 0.1}, {"loss_type": "cispo", "epsilon_high": 1.1}),
    "own loss": ({"loss": "ppo.py:loss", "kl": 0.1}, {"beta": 0.1}),
    "parts": ({"updates_per_step": 2, "kl": 0.1}, HALVES | {"beta": 0.1}),
    "entropy": ({"entropy_bonus": 0.1}, {"entropy_coef": 0.1}),
    "batch scale": ({"advantage_scale": "batch"}, {"scale_rewards": "batch"}),
    "checkpointing": ({"gradient_checkpointing": True, "packing": "tree"}, {}),
    "decay": ({"weight_decay": 0.5, "schedule": "cosine"}, {"weight_decay": 0.5, "lr_scheduler_type": "cosine"}),
    "delta": ({"trl": {"delta": 1.25}}, {"delta": 1.25}),
    "off-policy mask": ({"trl": {"off_policy_mask_threshold": 0.05}}, {"off_policy_mask_threshold": 0.05}),
    "plain KL": ({"kl": 0.5, "trl": {"use_bias_correction_kl": False}}, {"beta": 0.5, "use_bias_correction_kl": False}),
}


@pytest.mark.parametrize("case", CASES)
def test_every_update_of_a_step_has_the_gradient_of_stock_trl(tiny, case, monkeypatch):
    ours, stock = CASES[case]
    write("ppo.py", PPO)
    monkeypatch.setattr(trl.trainer.grpo_trainer, "shuffle_sequence_dict", lambda batch: batch)
    updates = 3 * ours.get("updates_per_step", 1)
    seen = run_stock(tiny, {"num_iterations": 3, "max_steps": updates, "optim": "sgd", "learning_rate": 0.2} | stock)
    passed = {"trl": {"optim": "sgd"} | ours.get("trl", {})}
    learner = learner_like(seen, tiny, steps=1, passes=3, lr=0.2, max_grad_norm=0, pack_tokens=60, **ours | passed)
    gradients, step = [], learner._update
    learner._update = lambda: gradients.append(gradient_of(learner.trl.model)) or step()
    trainer = learner._job.trainer
    metrics = asyncio.run(update(learner, make_rows(as_groups(seen), trainer, MAX_TOKENS), trainer)).metrics

    assert metrics["clip_fraction"] > 0.02
    assert len(gradients) == len(seen.gradients) == updates
    for found, expected in zip(gradients, seen.gradients, strict=True):
        assert (found - expected).abs().max() < 1e-5
        assert expected.norm() > 1e-2
    torch.testing.assert_close(trained(learner.trl.model), seen.final, atol=1e-5, rtol=0)
    if case == "own loss":  # with a KL term no row is skipped, so both count the same tokens
        stocks = [log["clip_ratio/region_mean"] for log in seen.logs]
        assert metrics["clip_fraction"] == pytest.approx(sum(stocks) / updates, abs=1e-4)


def weights_after(model, steps=3, **trainer):
    learner = make_learner(model, steps=4, lr=0.01, **trainer)
    for seed in range(steps):
        asyncio.run(update(learner, make_rows(random_groups(seed), learner._job.trainer, 4), learner._job.trainer))
    return torch.nn.utils.parameters_to_vector(learner.trl.model.parameters())


@pytest.mark.parametrize(
    ("both", "option"),
    [
        ({}, {"trl": {"adam_beta1": 0.5}}),
        ({}, {"trl": {"adam_beta2": 0.5}}),
        ({}, {"trl": {"adam_epsilon": 0.01}}),
        ({}, {"trl": {"optim": "adafactor"}}),
        ({"trl": {"optim": "sgd"}}, {"trl": {"optim": "sgd", "optim_args": "momentum=0.9"}}),
        ({"schedule": "polynomial"}, {"trl": {"lr_scheduler_kwargs": {"power": 3}}}),
        ({"schedule": "constant"}, {"warmup_steps": 2}),
        ({}, {"weight_decay": 1}),
        ({"trl": {"optim": "sgd"}}, {"max_grad_norm": 0.01}),
        ({"lora_rank": 2}, {"lora_alpha": 64}),
    ],
    ids=str,
)
def test_an_accepted_option_has_an_effect(tiny, both, option):
    assert (weights_after(tiny, **both) - weights_after(tiny, **both | option)).abs().max() > 1e-4


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_moments_that_are_allocated_early_give_the_updates_of_adamws_own(tiny, optim):
    early, lazy = (make_learner(tiny, lr=0.01, trl={"optim": optim}) for _ in range(2))
    assert len(early.trl.optimizer.state) == len(list(early.trl.model.parameters()))
    lazy.trl.optimizer.state.clear()
    for learner in (early, lazy):
        for seed in range(2):
            asyncio.run(learner.step(forked_rows(seed)))
    assert all(map(torch.equal, early.trl.model.parameters(), lazy.trl.model.parameters()))
    assert not all(map(torch.equal, early.trl.model.parameters(), make_learner(tiny).trl.model.parameters()))


def test_the_names_that_are_passed_on_or_redirected_are_trls():
    names = {field.name for field in dataclasses.fields(GRPOConfig)}
    assert set(Passed.model_fields) | set(OURS) - {"warmup_ratio"} <= names


def test_model_init_kwargs_reach_the_policy_and_the_reference(tiny):
    learner = make_learner(tiny, kl=0.1, trl={"model_init_kwargs": {"attn_implementation": "eager"}})
    assert {model.config._attn_implementation for model in (learner.trl.model, learner._reference[1].model)} == {
        "eager"
    }


def test_no_kernels_come_from_the_hub_unless_they_are_asked_for(tiny):
    assert not make_learner(tiny).network.model.use_kernels
    assert make_learner(tiny, trl={"model_init_kwargs": {"use_kernels": True}}).network.model.use_kernels


@pytest.mark.parametrize("warmup", [2, 0.5])
def test_warm_up_counts_steps_not_updates(tiny, warmup):
    learner = make_learner(tiny, steps=4, lr=1, passes=3, warmup_steps=warmup)
    rates = [asyncio.run(update(learner, [], learner._job.trainer)).metrics["lr"] for _ in range(4)]
    assert rates == pytest.approx([0, 0.5, 1, 0.5])


def test_lora_goes_on_the_named_layers_and_a_misspelt_one_is_refused(tiny):
    names = trained(make_learner(tiny, lora_rank=2, lora_targets=["q_proj", "v_proj"]).trl.model)
    assert {name.split(".")[-4] for name in names} == {"q_proj", "v_proj"}
    with pytest.raises(UserError, match=r"no layer v_prj\. Did you mean v_proj"):
        make_learner(tiny, lora_rank=2, lora_targets=["q_proj", "v_prj"])
    with pytest.raises(UserError, match="TRL refused the settings"):
        make_learner(tiny, trl={"optim": "nonsense"})


def test_gradient_checkpointing_keeps_fewer_activations(tiny):
    def kept(**trainer):
        learner, sizes = make_learner(tiny, **trainer), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            learner.network.flat(torch.arange(200)[None])
        return sum(sizes)

    assert kept(gradient_checkpointing=True) < kept() / 5


@pytest.mark.parametrize("seed", range(20))
def test_parts_hold_each_row_once_and_split_no_episode(seed):
    rng = random.Random(seed)
    fields = {"positions": [1], "weights": [1.0], "advantages": [1.0], "logprobs": [0.0], "versions": [0]}
    rows = [Row(ids=[i], episode=rng.randrange(12), **fields) for i in range(rng.randrange(30))]
    parts = cut(rows, count := rng.randint(1, 8))
    episodes = [{row.episode for row in part} for part in parts]
    assert sorted(row.ids for part in parts for row in part) == [row.ids for row in rows]
    assert (len(parts), sum(map(len, episodes))) == (count, len({row.episode for row in rows}))
    assert max(map(len, episodes)) - min(map(len, episodes)) <= 1
    assert all(row.weights == [count] for part in parts for row in part)
