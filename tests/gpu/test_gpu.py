"""What one GPU can check with no network and no vLLM. benchmarks/gpu_check.py runs these."""

import asyncio
import subprocess
from pathlib import Path

import pytest
import torch
from builders import check_bf16, forked_rows, gradient_after, random_rows
from families import FAMILIES, MULTIMODAL, make_family
from helpers import RLEXP, lines, make_learner, make_model, summary
from safetensors.torch import load_file, save_file

from rlexp import Fault
from rlexp.models import varlen
from rlexp.models.auto import has_experts

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]
EAGER = {"compile": False}


def soften_attention(model):
    """Gemma 4 leaves the scale of its scores to its norms. With those at 1, even plain bf16 is 15% off."""
    file = f"{model}/model.safetensors"
    tensors = {name: own / 6 if "q_norm" in name else own for name, own in load_file(file).items()}
    save_file(tensors, file, {"format": "pt"})


def assert_close_to_fp32(kind, backend, teacher=False, **trainer):
    model = make_family(kind)
    if kind.startswith("gemma4"):
        soften_attention(model)
    rows = forked_rows(0, teacher)
    expected_metrics, expected = gradient_after(make_learner(model, 0.8, packing="flat", **trainer), rows)
    learner = make_learner(model, 0.8, "auto", backend, pack_tokens=200, **trainer)
    metrics, found = gradient_after(learner, rows)
    # In bf16 a few tokens go to other experts.
    assert (found - expected).norm() / expected.norm() < (0.2 if has_experts(learner.network.config) else 0.05)
    for name in {"entropy", "kl/reference", "teacher/top_kl"} & metrics.keys():
        assert metrics[name] == pytest.approx(expected_metrics[name], rel=0.05, abs=1e-3)
    return learner.network


@pytest.mark.parametrize(("kind", "lora_rank"), [("qwen3", 0), ("gemma3_text", 4)])
def test_compiled_layers_have_the_gradient_of_fp32(kind, lora_rank):
    network = assert_close_to_fp32(kind, {}, lora_rank=lora_rank, kl=0.5, gradient_checkpointing=bool(lora_rank))
    assert network.compiled


def test_a_run_learns_resumes_and_exports(toy):
    job = [*toy, "tracker=none", "sampler=local", "trainer.schedule=constant", "trainer.steps=6", "eval.tasks=64"]
    for arguments in ([*job, "backend.compile=false"], ["resume=run", "trainer.steps=12"]):
        done = subprocess.run([*RLEXP, *arguments], capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
    steps = [line for line in lines("run/metrics.jsonl") if "memory/gpu_peak_gb" in line]
    assert len(steps) == 12
    assert summary()["eval"]["after"] > summary()["eval"]["before"] + 0.15
    assert Path("run/model/model.safetensors").exists()


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("kind", [*FAMILIES, *MULTIMODAL])
def test_each_family_has_the_gradient_of_fp32(kind, lora_rank):
    network = assert_close_to_fp32(kind, EAGER, lora_rank=lora_rank)
    _, takes_varlen = FAMILIES[MULTIMODAL[kind][0] if kind in MULTIMODAL else kind]
    assert (network.varlen, network.fused_head) == (takes_varlen, True)


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_is_sampled_as_it_is_trained(kind):
    check_bf16(make_learner(make_family(kind), precision="auto", backend=EAGER))


def test_qlora_is_sampled_as_it_is_trained_and_exports_that_model():
    pytest.importorskip("bitsandbytes")
    learner = make_learner(make_family("llama"), precision="auto", lora_rank=4, qlora=True, lr=0.01)
    check_bf16(learner)
    asyncio.run(learner.export(Path("final")))
    rows = forked_rows(0)[:1]
    trained, exported = (asyncio.run(one.logprobs(rows))[0] for one in (learner, make_learner("final")))
    assert trained == pytest.approx(exported, abs=0.05)


def test_a_teacher_and_an_entropy_bonus_have_the_gradient_of_fp32():
    assert_close_to_fp32("llama", EAGER, teacher=True, entropy_bonus=0.5)


@pytest.mark.parametrize("packing", ["auto", "flat"])
def test_a_gpu_gets_bf16(tiny, packing):
    learner = make_learner(tiny, precision="auto", backend=EAGER, packing=packing, kl=0.1)
    assert learner.network.device.type == "cuda"
    check_bf16(learner)


def test_a_kernel_with_a_wrong_gradient_stops_the_start(tiny, monkeypatch):
    flash = varlen.flash
    monkeypatch.setattr(varlen, "flash", lambda plan, q, k, v, *rest: flash(plan, q, k, v.detach(), *rest))
    with pytest.raises(Fault, match=r"Variable-length attention disagrees.*trainer.packing=flat"):
        make_learner(tiny, precision="auto", backend=EAGER)


def test_an_update_that_runs_out_of_memory_is_made_in_smaller_packs():
    model = make_model("model", intermediate_size=16384)
    learner = make_learner(model, precision="auto", backend=EAGER, pack_tokens=1 << 16)
    rows = random_rows(0, 2000)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2e9) / total)
    try:
        found = learner.backward(rows)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    norm = asyncio.run(learner.step([]))["grad_norm"]
    assert learner._pack_tokens < 1 << 14
    whole = make_learner(model, precision="auto", backend=EAGER, pack_tokens=1 << 16)
    expected = asyncio.run(whole.step(rows))
    assert (found["loss"], norm) == pytest.approx((expected["loss"], expected["grad_norm"]), rel=0.02)
