"""Each family in the CPU build of vLLM, with tiny random weights."""

import asyncio
from itertools import product

import pytest
from builders import forked_rows
from families import make_family
from helpers import ROOT
from peft.tuners.lora import LoraLayer
from vllm_pair import assert_follows_a_large_update, pair

from rlexp import Fault
from rlexp.models.samplers import Vllm
from rlexp.models.vllm import process

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("offline")]
DENSE = ["qwen3_5", "gemma3", "gemma4", "olmo3", "mistral3", "nemotron_h"]
MIXTURES = ["qwen3_moe", "mixtral", "gpt_oss", "nemotron_h"]


def settings(python, kind):
    """On a CPU a prompt goes in one piece, and vLLM then cannot cache a recurrent state."""
    return Vllm(python=python, restarts=0, vllm={"enable_prefix_caching": kind not in ("qwen3_5", "nemotron_h")})


@pytest.mark.parametrize(("kind", "lora_rank"), [*product(DENSE, (0, 4)), *product(MIXTURES[:3], (0,))])
def test_vllm_follows_a_large_update(python, kind, lora_rank):
    """On a CPU, it runs Qwen3.5 only in bf16, and Nemotron-H only without experts."""
    model = make_family(kind, **{"layers_block_type": ["mamba", "attention", "mlp"]} if kind == "nemotron_h" else {})
    precision, tolerance = ("bf16", 0.1) if kind == "qwen3_5" else ("fp32", 1e-3)

    async def main():
        async with pair(model, settings(python, kind), {"precision": precision}, lora_rank=lora_rank) as both:
            await assert_follows_a_large_update(*both, 1, tolerance, spanning_tokens=8)

    asyncio.run(main())


@pytest.fixture
def probed(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support/in_vllm"))
    monkeypatch.setitem(process.ON_CPU, "worker_extension_cls", "adapter_probe.Worker")


def after_an_update(python, kind, question, lora_rank):
    """The learner's model, and what vLLM's worker answers once it has that model's weights."""

    async def main():
        async with pair(make_family(kind), settings(python, kind), lora_rank=lora_rank) as (learner, sampler):
            await sampler.pause()
            for _ in range(2):
                await learner.step(forked_rows(0))
            await sampler.resume(await learner.publish(1))
            (client,) = sampler._clients.values()
            return learner.trl.model, (await client._on_workers(question))["results"][0]

    return asyncio.run(main())


def test_vllm_loads_all_weights_of_experts_without_a_gate(python, probed, monkeypatch):
    monkeypatch.setitem(process.ON_CPU, "moe_backend", "triton")  # a kernel that takes them
    model, found = after_an_update(python, "nemotron_h", "squared_experts", lora_rank=0)
    stacked = [weight for name, weight in model.named_parameters() if ".experts." in name]
    assert found == pytest.approx([weight.double().square().sum().item() for weight in stacked], rel=1e-6)


@pytest.mark.parametrize("kind", MIXTURES)
def test_vllm_loads_the_whole_adapter_of_a_mixture(python, probed, kind):
    """Its CPU build loads such an adapter, but has no kernel to run it."""
    model, found = after_an_update(python, kind, "squared_deltas", lora_rank=4)
    expected = {"experts": 0.0, "others": 0.0}
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            part = "experts" if ".experts" in name else "others"
            expected[part] += layer.get_delta_weight("default").square().sum().item()
    assert expected["experts"] > 0
    assert found == pytest.approx(expected, rel=1e-4)


def test_experts_that_vllm_passes_over_stop_the_run(python, probed, monkeypatch):
    monkeypatch.setitem(process.ON_CPU, "enable_lora", True)
    with pytest.raises(Fault, match="did not take the experts"):
        after_an_update(python, "nemotron_h", "squared_experts", lora_rank=0)
