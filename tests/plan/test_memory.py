"""The memory estimate, against the real learner on fake tensors."""

import asyncio
from dataclasses import replace

import pytest
from builders import request, sample
from fake_gpu import peak_bytes
from families import make_family
from helpers import make_learner
from shapes import shaped

from rlexp.models.chat import ChatFormat
from rlexp.models.scans import StateStore
from rlexp.models.vllm import probe, process
from rlexp.plan import plan as planning
from rlexp.plan.facts import gather_facts, shape_of
from rlexp.plan.memory import OVERHEAD
from rlexp.plan.overrides import load_settings
from rlexp.plan.placement import place_parts

SMALL = "cluster.memory_gb=3"
LORA = "env=math trainer.lora_rank=16"
# Each one's model, card in GB, longest prompt and overrides.
JOBS = {
    "1.5b": ("1.5b", 80, 256, "env=math"),
    "1.5b on two": ("1.5b", 48, 256, "env=math backend.gpus=2"),
    "1.5b with LoRA": ("1.5b", 80, 256, LORA),
    "8b with LoRA": ("llama-8b", 80, 256, LORA),
    "8b with QLoRA": ("llama-8b", 24, 256, f"{LORA} trainer.qlora=true"),
    "7b on four": ("7b", 80, 200, "env=math backend.gpus=4 sampler.max_tokens=8192"),
    "a mixture with LoRA": ("30b-a3b", 80, 256, "env=math trainer.lora_rank=4 sampler.gpus=1"),
    "deepscaler": ("r1-1.5b", 80, 1024, "experiment=deepscaler"),
    "deepcoder": ("r1-14b", 80, 2048, "experiment=deepcoder"),
    "deepswe": ("32b", 80, 4096, "experiment=deepswe env.path=."),
    "loop_agent": ("7b", 80, 4096, "experiment=loop_agent"),
    "memory_agent": ("7b", 80, 7168, "experiment=memory_agent"),
    "expert_router": ("qwen3-8b", 80, 4096, "experiment=expert_router env.path=."),
}

COUNTED = [name for name in JOBS if name != "1.5b on two"]  # DDP does not run on fake tensors


@pytest.fixture
def plan_of(monkeypatch):
    monkeypatch.setattr(probe, "obstacle", lambda python: None)

    def make(name):
        size, card, prompt_tokens, overrides = JOBS[name]
        settings = load_settings([*overrides.split(), shaped(size), f"cluster.gpu_gb={card}"])
        placement = place_parts(settings.backend, settings.sampler, 64)
        chat = ChatFormat(settings.model)
        facts = gather_facts(settings, None, placement, chat)
        facts = replace(facts, footprint=replace(facts.footprint, prompt_tokens=prompt_tokens))
        monkeypatch.setattr(planning, "gather_facts", lambda *_: facts)
        return asyncio.run(planning.make_plan(settings, placement, chat, None, {}))

    return make


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.long if name == "1.5b" else pytest.mark.slow) for name in COUNTED]
)
def test_a_job_fits_its_card_with_default_settings_and_the_estimate_is_close(plan_of, name):
    plan = plan_of(name)
    assert "vLLM" in plan.check_memory()
    counted = OVERHEAD + peak_bytes(plan.job, plan.placement.ranks, plan.now.backend)
    print(f"{name}: {counted / 1e9:.1f} GB counted, {plan.footprint.update / 1e9:.1f} estimated")
    assert counted < 0.9 * plan.footprint.room
    assert plan.footprint.update == pytest.approx(counted, rel=0.15)


@pytest.mark.parametrize(
    ("name", "share"),
    [("1.5b", 0.67), ("1.5b on two", 0.38), ("8b with LoRA", 0.7), ("8b with QLoRA", 0.61), ("deepcoder", 0.6)],
)
def test_vllm_gets_what_the_resting_learner_leaves_unless_it_is_told(plan_of, name, share):
    plan = plan_of(name)
    options = process.own_options(plan.placement.sampler, gpu=True, qlora=plan.job.trainer.qlora)
    assert (options["gpu_memory_utilization"], options["max_model_len"]) == (share, -1)
    assert options["quantization"] == ("bitsandbytes" if "QLoRA" in name else None)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h"])
def test_the_estimate_has_the_size_of_the_recurrent_state_that_the_sampler_keeps(monkeypatch, kind):
    model = make_family(kind)
    store = StateStore()
    monkeypatch.setattr("rlexp.models.network.StateStore", lambda: store)
    sample(make_learner(model), [request(max_tokens=1)])
    largest = max(table[0].nbytes for table in store.tables._tables.values())  # the other is the convolution's
    assert 4 * shape_of(load_settings([f"model.name={model}"])).recurrent == largest


def test_recurrent_states_that_do_not_fit_are_refused_with_a_batch_that_does(rlexp):
    model = make_family("qwen3_5_text", linear_num_value_heads=256)  # 17 MB a sequence
    job = [f"model.name={model}", "dry_run=true"]
    assert "sampler.max_batch=16" in rlexp(*job, SMALL).err
    assert rlexp(*job, SMALL, "sampler.max_batch=16").status == 0
    assert rlexp(*job, SMALL, "trainer.tasks_per_step=2", "eval.tasks=0").status == 0
    assert "gradient_checkpointing = false" in rlexp(*job, "cluster.memory_gb=4").out
