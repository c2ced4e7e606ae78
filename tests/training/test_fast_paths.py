"""The GPU's fast paths on a CPU: a reference takes FlashAttention's place, and TRL's head runs without its kernel."""

from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
from builders import forked_rows, gradient_after
from families import FAMILIES
from helpers import make_learner, make_model
from stock import MAX_TOKENS, as_groups, gradient_of, learner_like, run_stock
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import masking_utils

from rlexp import Fault
from rlexp.models import logprobs, varlen
from rlexp.models.packing import TreePack, tree_packs
from rlexp.training import fast_paths
from rlexp.training.rows import make_rows
from rlexp.training.trainer import Trainer
from rlexp.training.trl_backend import Trl

FLASH = varlen.flash


def reference(plan, query, key, value, scale, window):
    """FlashAttention's rule: the causal mask and the window are aligned at each sequence's end."""
    outputs = []
    for queries, keys in zip(pairwise(plan.query_starts.tolist()), pairwise(plan.key_starts.tolist()), strict=True):
        q, k, v = (x[slice(*own)].transpose(0, 1) for x, own in ((query, queries), (key, keys), (value, keys)))
        assert q.size(1) <= plan.most_queries
        assert k.size(1) <= plan.most_keys
        back = torch.arange(k.size(1) - q.size(1), k.size(1))[:, None] - torch.arange(k.size(1))
        visible = (back >= 0) & (back < (window or k.size(1)))
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
        outputs.append(attended.transpose(0, 1))
    return torch.cat(outputs)


@pytest.fixture(autouse=True)
def _kernels(monkeypatch):
    monkeypatch.setattr(varlen, "flash", reference)
    monkeypatch.setattr(logprobs, "FUSED_VOCABULARY", 100)  # several tiles


def switch_on(learner):
    network = learner.network
    paths = fast_paths.suited(network, Trl(compile=False), Trainer(), sharded=False)
    return fast_paths.switch_on(paths, network, learner._spread, learner.trl.processing_class.encode, 400)


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_has_the_gradient_of_plain_rows(kind):
    options, takes_varlen = FAMILIES[kind]
    learner = make_learner(make_model("model", kind, **options), 0.8, packing="flat", pack_tokens=200)
    _, expected = gradient_after(learner, forked_rows(0))
    differences = switch_on(learner)
    assert list(differences) == (["varlen", "fused_head"] if takes_varlen else ["fused_head"])
    assert max(map(max, differences.values())) < 1e-4
    learner._job.trainer.packing = "auto" if takes_varlen else "flat"
    assert isinstance(learner.packs(forked_rows(0))[0], TreePack) == takes_varlen
    _, found = gradient_after(learner, forked_rows(0))
    assert (found - expected).norm() / expected.norm() < 1e-4


@pytest.mark.parametrize("seed", range(5))
def test_a_teacher_and_an_entropy_bonus_have_the_gradient_of_plain_rows(tiny, seed):
    learner = make_learner(tiny, 0.8, entropy_bonus=0.5, pack_tokens=100, lora_rank=seed)
    rows = forked_rows(seed, teacher=True)
    expected_metrics, expected = gradient_after(learner, rows)
    switch_on(learner)
    metrics, found = gradient_after(learner, rows)
    assert (found - expected).norm() / expected.norm() < 1e-4
    assert metrics["teacher/top_kl"] == pytest.approx(expected_metrics["teacher/top_kl"], rel=1e-4)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_fast_paths_have_the_gradient_of_stock_trl(tiny, lora_rank):
    seen = run_stock(tiny, {"beta": 0.5}, lora_rank=lora_rank)
    learner = learner_like(seen, tiny, kl=0.5, lora_rank=lora_rank, pack_tokens=40)
    switch_on(learner)
    learner.backward(make_rows(as_groups(seen), learner._job.trainer, MAX_TOKENS))
    (expected,) = seen.gradients
    assert (gradient_of(learner.trl.model) - expected).norm() / expected.norm() < 1e-5


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda plan, q, k, v, scale, _: reference(plan, q, k, v, scale, 1), "disagrees"),
        (lambda plan, q, k, v, *rest: reference(plan, q, k, v.detach(), *rest), "disagrees"),
        (lambda *arguments: reference(*arguments) * torch.nan, "disagrees"),
        (lambda *_: 1 / 0, "fails here: .*division"),
    ],
)
def test_a_wrong_kernel_stops_the_start_and_names_its_setting(tiny, monkeypatch, fault, message):
    learner = make_learner(tiny)
    monkeypatch.setattr(varlen, "flash", fault)
    with pytest.raises(Fault, match=rf"(?s)Variable-length attention {message}.*Set trainer.packing=flat"):
        switch_on(learner)


def test_a_head_too_large_for_the_kernel_gets_padded_rows_and_a_warning(caplog):
    assert list(switch_on(make_learner(make_model("model", head_dim=512)))) == ["fused_head"]
    assert "padded rows" in caplog.text


@pytest.mark.parametrize("seed", range(20))
def test_a_pack_holds_a_bounded_number_of_keys(seed):
    rows = forked_rows(seed) * 6
    packs = tree_packs(rows, 100, varlen.KEYS_PER_TOKEN)
    assert sum(len(pack.rows) for pack in packs) == len(rows)
    assert max(sum(len(branch.path) for branch in pack.branches) for pack in packs) <= varlen.KEYS_PER_TOKEN * 100


class OneDevice(TorchDispatchMode):
    """`meta` stands for a GPU. It takes tensors from the CPU more readily, and has no numbers to read."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        aten = torch.ops.aten
        tensors = [one for one in tree_leaves((arguments, options)) if isinstance(one, torch.Tensor) and one.dim()]
        if len({tensor.device for tensor in tensors}) > 1 and operation is not aten.copy_.default:
            raise RuntimeError(f"{operation} mixes devices")
        if operation is aten._local_scalar_dense.default and arguments[0].is_meta:
            return 1
        if operation is aten.index.Tensor and tensors[-1].dtype == torch.bool and tensors[-1].is_meta:
            return arguments[0].flatten()
        return operation(*arguments, **options or {})


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("planted", [False, True])
def test_an_update_keeps_to_one_device(tiny, monkeypatch, fast, planted):
    monkeypatch.setenv("RLEXP_KERNELS", "0")
    monkeypatch.setattr(varlen, "flash", FLASH)
    learner = make_learner(tiny, kl=0.1, lora_rank=4, entropy_bonus=0.1, packing="flat")
    network = learner.network
    learner.trl.model.to("meta")
    for module in learner.trl.model.modules():
        if type(module) is torch.nn.Linear:
            vars(module).pop("forward", None)  # oneDNN's
    network.device = torch.device("meta")
    network.varlen = network.fused_head = fast
    monkeypatch.setattr(network, "autocast", nullcontext)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    monkeypatch.setattr(masking_utils, "find_packed_sequence_indices", lambda _: None)
    if planted:
        monkeypatch.setattr(logprobs, "targets_of", lambda _, pack: torch.zeros(10_000, dtype=torch.long))
    with pytest.raises(RuntimeError, match="mixes devices") if planted else nullcontext(), OneDevice():
        assert learner.backward(forked_rows(0, teacher=True))["tokens/trained"] > 0
