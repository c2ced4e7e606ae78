"""Our gradient against that of one full batch in stock TRL."""

import asyncio

import numpy as np
import pytest
import torch
from builders import random_groups
from helpers import make_learner, make_model
from stock import CENTRED, MAX_TOKENS, REWARDS, SIZE, as_groups, gradient_of, learner_like, run_stock

from rlexp.models import cpu, logprobs
from rlexp.plan.overrides import load_settings
from rlexp.training.rows import make_rows

# Stock's settings for each preset, and the advantages where it has no such estimator. `luspo` sums over tokens.
STOCK = {
    "grpo": ({}, None),
    "dr_grpo": ({"loss_type": "dr_grpo", "scale_rewards": "none"}, None),
    "dapo": ({"epsilon_high": 0.28, "mask_truncated_completions": True}, None),
    "gspo": (
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
        None,
    ),
    "cispo": ({"loss_type": "cispo", "epsilon_high": 5.0}, None),
    "rloo": ({"loss_type": "luspo"}, REWARDS - (REWARDS.sum(1, keepdims=True) - REWARDS) / (SIZE - 1)),
    "reinforce": ({"loss_type": "luspo"}, REWARDS),
    "reinforce_pp": ({}, CENTRED / (CENTRED.std() + 1e-6)),
}


def assert_same_gradient(model, preset, kl, lora_rank=0, packings=("tree", "flat")):
    options, advantages = STOCK[preset]
    seen = run_stock(model, options | {"beta": kl}, advantages, lora_rank)
    (expected,) = seen.gradients
    assert expected.norm() > 1e-2
    for packing in packings:
        options = {"kl": kl, "lora_rank": lora_rank, "packing": packing, "pack_tokens": 90 if packing == "flat" else 40}
        trainer = load_settings([f"trainer={preset}"]).trainer.model_copy(update=options)
        learner = learner_like(seen, model, **trainer.model_dump())
        rows = make_rows(as_groups(seen), trainer, MAX_TOKENS)
        assert len(learner.packs(rows)) > 1 or trainer.mask_truncated
        learner.backward(rows)
        found = gradient_of(learner.trl.model)
        assert (found - expected).abs().max() < 1e-5
        assert (found - expected).norm() / expected.norm() < 1e-5


@pytest.mark.parametrize("kl", [0, 0.5])
@pytest.mark.parametrize("preset", STOCK)
def test_each_preset_has_the_gradient_of_stock_trl(tiny, preset, kl, monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 260 * 7)  # several chunks a pack
    assert_same_gradient(tiny, preset, kl)


@pytest.mark.parametrize("kl", [0, 0.5])
def test_lora_has_the_gradient_of_stock_trl(tiny, kl):
    assert_same_gradient(tiny, "grpo", kl, lora_rank=4)


def test_a_sliding_window_has_the_gradient_of_stock_trl(tmp_path):
    assert_same_gradient(make_model(tmp_path / "m", "mistral", sliding_window=8), "grpo", 0.5, packings=["auto"])


def test_a_step_without_rows_or_with_a_non_finite_gradient_leaves_the_weights_alone(tiny):
    learner = make_learner(tiny, lr=0.1, steps=10)
    rows = make_rows(random_groups(0), learner._job.trainer, 4)
    asyncio.run(learner.step(rows))  # the optimizer now has momentum
    before = torch.nn.utils.parameters_to_vector(learner.trl.model.parameters())
    assert asyncio.run(learner.step([]))["lr"] == pytest.approx(0.09)
    rows[0].advantages[0] = float("inf")
    metrics = asyncio.run(learner.step(rows))
    assert metrics["non_finite_gradient"] == 1
    assert all(np.isfinite(value) for value in metrics.values())
    assert torch.equal(before, torch.nn.utils.parameters_to_vector(learner.trl.model.parameters()))


def test_an_update_is_adamw_on_the_clipped_gradient(tiny):
    ours, plain = (make_learner(tiny, lr=0.01, schedule="constant", normaliser="rollout_sum") for _ in range(2))
    optimizer = torch.optim.AdamW(plain.trl.model.parameters(), lr=0.01, weight_decay=0)
    for seed in range(3):
        rows = make_rows(random_groups(seed), ours._job.trainer, 4)
        metrics = asyncio.run(ours.step(rows))
        plain.backward(rows)
        norm = torch.nn.utils.clip_grad_norm_(plain.trl.model.parameters(), 1.0)
        assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        assert norm > 1
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(ours.trl.model.state_dict(), plain.trl.model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kernels", "01")
@pytest.mark.parametrize("intel", [False, True])
def test_fast_linears_have_the_plain_gradient_on_either_make_of_processor(monkeypatch, intel, kernels):
    monkeypatch.setenv("RLEXP_KERNELS", kernels)
    for name, value in {"INTEL": intel, "WIDE": True, "MANY_OUTPUTS": 1}.items():
        monkeypatch.setattr(cpu, name, value)
    layer, x = torch.nn.Linear(24, 40), torch.randn(2, 5, 24, requires_grad=True)
    expected = torch.autograd.grad(layer(x).square().sum(), [x, *layer.parameters()])
    cpu.FastLinears(layer, wanted=True)
    torch.testing.assert_close(
        torch.autograd.grad(layer(x).square().sum(), [x, *layer.parameters()]), expected, atol=1e-4, rtol=1e-4
    )
