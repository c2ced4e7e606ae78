import asyncio
import random

import numpy as np
import pytest
import torch
from families import FAMILIES, MULTIMODAL, make_family
from helpers import make_learner, make_model

from rlexp import UserError
from rlexp.core.records import Row
from rlexp.models.attention import AttentionPlan
from rlexp.models.loading import load_weights
from rlexp.models.logprobs import pack_logprobs
from rlexp.models.packing import FlatPack, TreePack, flat_packs, tree_packs
from rlexp.models.tree import Branch


def row(ids, positions):
    ones = [1.0] * len(positions)
    return Row(ids=ids, positions=positions, weights=ones, advantages=ones, logprobs=ones, versions=[0] * len(ones))


def random_rows(rng):
    """Forks at any depth, twins, and rows that are prefixes of others."""
    sequences = [[]]
    for _ in range(rng.randint(1, 14)):
        parent = rng.choice(sequences)
        start = parent[: rng.choice([len(parent), rng.randint(0, len(parent))])]
        new = rng.choice([0, 1, 5, 70]) + max(0, 2 - len(start))
        sequences.append(start + rng.choices(range(3, 6), k=new))
    return [row(ids, sorted(rng.sample(range(1, len(ids)), rng.randint(1, len(ids) - 1)))) for ids in sequences[1:]]


@pytest.fixture(scope="module")
def learner(tiny):
    return make_learner(tiny)


@pytest.mark.parametrize("packing", ["tree", "flat"])
@pytest.mark.parametrize("seed", range(20))
def test_packed_logprobs_are_those_of_each_row_alone(learner, seed, packing):
    rng = random.Random(seed)
    rows = random_rows(rng)
    learner._job.trainer.packing, learner._job.trainer.pack_tokens = packing, rng.choice([1, 40, 200, 5000])
    for one, found in zip(rows, asyncio.run(learner.logprobs(rows)), strict=True):
        with torch.no_grad():
            plain = learner.network.model(torch.tensor([one.ids])).logits[0].log_softmax(-1)
        assert found == pytest.approx([plain[p - 1, one.ids[p]].item() for p in one.positions], abs=2e-5)


@pytest.mark.parametrize("pack", [tree_packs, flat_packs])
@pytest.mark.parametrize("seed", range(50))
def test_each_row_is_in_one_pack_within_the_budget(seed, pack):
    rows = random_rows(random.Random(seed))
    packs = pack(rows, 100)
    assert sorted(id(one) for p in packs for one in p.rows) == sorted(map(id, rows))
    for p in packs:
        longest = max(one.positions[-1] for one in p.rows)
        assert p.tokens <= (100 if longest <= 100 else longest + 50)


def test_a_shared_prompt_is_packed_once():
    rows = [row([*range(100), 200 + i, 7, 8], [100, 101, 102]) for i in range(8)]
    assert [pack.tokens for pack in tree_packs(rows, 1000)] == [100 + 8 * 2]


def test_attention_memory_grows_in_line_with_the_batch():
    def mask_size(rows):
        branches = [Branch(np.r_[:100, 100 + 50 * i : 150 + 50 * i], [7] * 50) for i in range(rows)]
        plan = AttentionPlan([Branch(np.arange(100), [7] * 100), *branches], torch.device("cpu"), None)
        return sum(batch.distances.numel() for batch in plan.batches)

    assert mask_size(400) < 11 * mask_size(40)


def test_auto_takes_a_tree_only_where_rows_share_enough(tiny):
    learner = make_learner(tiny)
    shared = [row([*range(50), i, 7], [50, 51]) for i in range(4)]
    apart = [row([i, *range(50), 7], [50, 51]) for i in range(4)]
    assert [type(learner.packs(rows)[0]) for rows in (shared, apart)] == [TreePack, FlatPack]


@pytest.mark.parametrize("kind", [*FAMILIES, *MULTIMODAL])
def test_a_tree_has_the_gradient_of_plain_rows_and_the_tokens_of_a_dense_model(tmp_path, tiny, kind):
    rng = random.Random(1)
    prompt = rng.choices(range(3, 200), k=40)  # longer than any window here
    rows = [row([*prompt, *one.ids], [40 + place for place in one.positions]) for one in random_rows(rng)[:6]]
    rows += [row([*prompt, *rng.choices(range(3, 6), k=size)], [40, 39 + size]) for size in (2, 3, 9, 9, 30)]
    rows.append(row([9, *prompt], [30, 40]))
    own = make_learner(make_family(kind, tmp_path), pack_tokens=1024, gradient_checkpointing=kind == "lfm2")
    (pack,) = own.packs(rows)
    assert pack.tokens == make_learner(tiny).packs(rows)[0].tokens < sum(len(one.ids) for one in rows) / 2
    found = pack_logprobs(own.network, pack, 1).logprobs
    plain = load_weights(own._job.model, torch.float32)
    expected = torch.cat([logprobs_alone(plain, one) for one in pack.rows])
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    (found.sum() + expected.sum()).backward()
    for (name, ours), theirs in zip(own.network.model.named_parameters(), plain.parameters(), strict=True):
        if theirs.grad is not None:
            assert (ours.grad - theirs.grad).norm() <= 2e-3 * theirs.grad.norm() + 1e-5, name


def logprobs_alone(model, one):
    logprobs = model(torch.tensor([one.ids]), use_cache=False).logits[0].log_softmax(-1)
    return logprobs[[place - 1 for place in one.positions], [one.ids[place] for place in one.positions]]


def test_a_model_that_cannot_take_a_tree_says_so(tmp_path, caplog):
    model = make_model(tmp_path, "mamba")
    make_learner(model)
    assert "computes a prompt again for each rollout" in caplog.text
    with pytest.raises(UserError, match=r"does not suit.*trainer.packing=auto"):
        make_learner(model, packing="tree")
