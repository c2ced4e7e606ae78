import asyncio
import random
import time
from collections import Counter
from dataclasses import replace

import pytest
import torch
from builders import as_row, check_bf16, random_requests, request, sample
from families import make_family
from helpers import make_learner, make_model

from rlexp import Fault
from rlexp.models.local import LocalSampler
from rlexp.models.samplers import Local

# Each with whether it can take a tree.
ARCHITECTURES = {
    "llama": ({}, True),
    "qwen2": ({}, True),
    "qwen3": ({"head_dim": 8}, True),
    "gpt2": ({}, True),
    "granite": ({"logits_scaling": 4.0, "attention_multiplier": 0.2}, True),
    "qwen3_moe": ({"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}, True),
    "mistral": ({"sliding_window": 8}, True),
    "gemma2": ({"head_dim": 8, "sliding_window": 8, "final_logit_softcapping": 2.0}, True),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, True),
    "hrm_text": ({"head_dim": 8}, True),  # it runs each layer several times
    "mamba": ({}, False),
}


def plain_logprobs(learner, asked, completion):
    with torch.no_grad():
        logits = learner.network.model(torch.tensor([asked.prompt_ids + completion.ids]), use_cache=False).logits[0]
    scores = (logits[len(asked.prompt_ids) - 1 :] / asked.temperature).log_softmax(-1)
    return [scores[i, token].item() for i, token in enumerate(completion.ids)]


@pytest.fixture(scope="module")
def learner(tiny, request, tmp_path_factory):
    kind = getattr(request, "param", None)
    return make_learner(make_family(kind, tmp_path_factory.mktemp(kind)) if kind else tiny)


@pytest.fixture
def computed(learner, monkeypatch):
    """How many tokens each forward pass ran."""
    counts, tree = [], learner.network.tree

    def counting(branches, store):
        counts.append(sum(len(branch.tokens) for branch in branches))
        return tree(branches, store)

    monkeypatch.setattr(learner.network, "tree", counting)
    return counts


@pytest.mark.parametrize("temperature", [0.3, 1.0, 1.7])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_sampler_learner_and_plain_model_agree(tmp_path, kind, temperature):
    options, takes_tree = ARCHITECTURES[kind]
    learner = make_learner(make_model(tmp_path, kind, **options), temperature)
    assert (learner.network.tree_obstacle is None) == takes_tree
    requests = random_requests(random.Random(0), temperature=temperature)
    completions = sample(learner, requests)
    learned = asyncio.run(learner.logprobs(list(map(as_row, requests, completions))))
    for asked, completion, theirs in zip(requests, completions, learned, strict=True):
        assert completion.logprobs == pytest.approx(plain_logprobs(learner, asked, completion), abs=1e-4)
        assert completion.logprobs == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_a_completion_depends_on_its_seed_and_not_on_the_batch(learner, seed):
    rng = random.Random(seed)
    requests = random_requests(rng)
    tight = {"max_batch": rng.choice([1, 3, 16]), "cache_tokens": rng.choice([10, 150, 300])}
    alone = [sample(learner, [asked], share_prefixes=False)[0] for asked in requests]
    for found, expected in zip(sample(learner, requests, **tight), alone, strict=True):
        assert found.ids == expected.ids
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert len({tuple(completion.ids) for completion in alone}) > 8


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["gpt_oss", "gemma3_text", "lfm2", "nemotron_h", "qwen3_5_text"])
@pytest.mark.parametrize("kernels", "01")
def test_windows_sinks_and_states_outlast_forks_late_arrivals_and_evictions(tmp_path, monkeypatch, kernels, kind, seed):
    monkeypatch.setenv("RLEXP_KERNELS", kernels)
    rng = random.Random(seed)
    monkeypatch.setattr("rlexp.models.engines.SPARE_STATES", seed)
    monkeypatch.setattr("rlexp.models.engines.PREFILL_TOKENS", 40)
    learner = make_learner(make_family(kind, tmp_path), 0.05)
    requests = [replace(asked, max_tokens=rng.choice([1, 5, 20])) for asked in random_requests(rng, temperature=0.05)]
    tight = {"max_batch": (16, 3, 5, 16)[seed], "cache_tokens": (9000, 9000, 150, 700)[seed]}
    for asked, completion in zip(requests, sample(learner, requests, **tight), strict=True):
        assert completion.logprobs == pytest.approx(plain_logprobs(learner, asked, completion), abs=2e-3)


def test_tokens_are_drawn_by_their_probability_whatever_the_generation_config_says(learner, monkeypatch):
    monkeypatch.setattr(learner.network.model.generation_config, "top_k", 1)
    requests = [request(max_tokens=1, temperature=0.3, seed=seed) for seed in range(4000)]
    counts = Counter(completion.ids[0] for completion in sample(learner, requests))
    with torch.no_grad():
        expected = (learner.network.model(torch.tensor([[5, 6, 7]])).logits[0, -1] / 0.3).softmax(-1)
    assert len(counts) > 50
    assert max(abs(counts[token] / 4000 - p) for token, p in enumerate(expected.tolist())) < 0.025


def test_every_stop_id_ends_a_reply_even_at_the_limit(learner):
    (free,) = sample(learner, [request()])
    assert (free.finish, len(free.ids)) == ("length", 8)
    for stop in free.ids:
        (stopped,) = sample(learner, [request(stop_ids=frozenset({1, stop}))])
        assert (stopped.finish, stopped.ids) == ("stop", free.ids[: free.ids.index(stop) + 1])


@pytest.mark.parametrize("learner", [None, "gpt_oss", "olmo3", "lfm2", "nemotron_h", "qwen3_5_text"], indirect=True)
def test_a_prefix_is_computed_once_across_rollouts_and_turns(learner, computed):
    async def main():
        sampler = LocalSampler(Local(), await learner.publish(0))
        first = await asyncio.gather(*(sampler.sample(request(range(3, 103), seed=seed)) for seed in range(8)))
        assert computed[0] == 100
        assert sum(computed) <= 100 + 8 * 7
        computed.clear()
        await sampler.sample(request([*range(3, 103), *first[0].ids, 9, 9], max_tokens=1))
        assert computed == [3]  # the last sampled token, and the two new ones

    asyncio.run(main())


def test_a_late_request_joins_the_running_batch(learner, computed):
    async def main():
        sampler = LocalSampler(Local(), await learner.publish(0))
        long = asyncio.create_task(sampler.sample(request(max_tokens=500)))
        while len(computed) < 3:
            await asyncio.sleep(0.001)
        await sampler.sample(request([9, 9], max_tokens=3))
        assert not long.done()
        assert 2 in computed[4:]
        long.cancel()
        assert len((await sampler.sample(request())).ids) == 8
        await sampler.close()

    asyncio.run(main())


@pytest.mark.parametrize("options", [{}, {"lora_rank": 4}])
@pytest.mark.parametrize("share", [True, False])
def test_new_weights_reach_cached_prefixes_running_replies_and_the_tied_head(tiny, share, options):
    learner = make_learner(tiny, lr=0.05, **options)
    asked, long = request(), request(max_tokens=200, seed=1)

    async def main():
        sampler = LocalSampler(Local(share_prefixes=share), await learner.publish(0))
        before = await sampler.sample(asked)
        running = asyncio.create_task(sampler.sample(long))
        await asyncio.sleep(0.02)
        await sampler.pause()
        await learner.step([as_row(asked, before)])
        assert not running.done()
        await sampler.resume(await learner.publish(7))
        return before, await sampler.sample(asked), await running

    before, after, spanning = asyncio.run(main())
    assert before.logprobs != pytest.approx(plain_logprobs(learner, asked, before), abs=0.1)
    assert after.logprobs == pytest.approx(plain_logprobs(learner, asked, after), abs=1e-4)
    old = spanning.versions.count(0)
    assert spanning.versions == [0] * old + [7] * (200 - old)
    assert spanning.logprobs[old:] == pytest.approx(plain_logprobs(learner, long, spanning)[old:], abs=1e-4)


@pytest.mark.parametrize("rank", [0, 4])
def test_bf16_keeps_trained_weights_in_fp32(tiny, rank):
    check_bf16(make_learner(tiny, precision="bf16", lora_rank=rank, kl=0.1))


def test_the_real_model_agrees_with_itself(smol):
    learner = make_learner(smol, 0.7)
    requests = [replace(asked, max_tokens=4) for asked in random_requests(random.Random(1), temperature=0.7)[:4]]
    for asked, completion in zip(requests, sample(learner, requests), strict=True):
        assert completion.logprobs == pytest.approx(plain_logprobs(learner, asked, completion), abs=1e-3)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda hidden, samples: time.sleep(1), r"Sampling one token took more than 0.5 s.*sampler.timeout"),
        (lambda hidden, samples: torch.empty(1 << 50), r"Memory ran out during sampling. Lower sampler.max_batch"),
        (lambda hidden, samples: torch.full((1, 9), torch.nan), "not finite"),
    ],
)
def test_a_failing_sampler_raises_and_names_the_cause(learner, monkeypatch, fault, message):
    monkeypatch.setattr(learner.network, "logits", fault)
    with pytest.raises(Fault, match=message):
        sample(learner, [request()], timeout=0.5 if "timeout" in message else 60)
