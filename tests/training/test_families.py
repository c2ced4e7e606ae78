"""Each family trains, is saved whole, and resumes."""

import asyncio
import json
from pathlib import Path

import pytest
import torch
from builders import forked_rows
from families import MULTIMODAL, make_family
from helpers import make_learner, tensors_of
from safetensors.torch import save_file

from rlexp.core.models import Model
from rlexp.models.loading import load_frozen
from rlexp.training import export, weights

KINDS = [*MULTIMODAL, "qwen3_moe", "mixtral", "gpt_oss", "olmo3", "nemotron_h"]
ROWS = forked_rows(0)


def assert_is_the_learners_model(folder, learner):
    (expected,) = asyncio.run(learner.logprobs(ROWS[:1]))
    ids = torch.tensor(ROWS[0].ids)
    logprobs = load_frozen(Model(name=folder), False, False)(ids[None, :-1]).logits[0].log_softmax(-1)
    assert logprobs.gather(1, ids[1:, None])[-len(expected) :, 0].tolist() == pytest.approx(expected, abs=2e-4)


def trained_and_exported(model, **trainer):
    learner = make_learner(model, lr=0.01, **trainer)
    for _ in range(2):
        asyncio.run(learner.step(ROWS))
    asyncio.run(learner.export(Path("final")))
    return learner


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_a_family_is_saved_with_every_tensor_and_only_its_text_model_changes(kind, lora_rank):
    model = make_family(kind)
    learner = trained_and_exported(model, lora_rank=lora_rank, kl=0.1)
    before, after = tensors_of(model), tensors_of("final")
    assert {name: tensor.shape for name, tensor in after.items()} == {name: t.shape for name, t in before.items()}
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    tower = {name for name in before if any(word in name for word in ("visual", "vision", "multi_modal"))}
    assert (bool(tower), changed & tower) == (kind in MULTIMODAL, set())
    assert {name for name in before if ".experts." in name and "bias" not in name} <= changed
    assert not any(word in name for name in weights.trained(learner.trl.model) for word in ("vision", "multi_modal"))
    assert_is_the_learners_model("final", learner)


def test_a_draft_head_is_kept_and_a_second_copy_of_a_tied_head_is_trained():
    model = make_family("qwen3")
    stored = tensors_of(model)
    more = {"mtp.fc.weight": torch.ones(3), "lm_head.weight": stored["model.embed_tokens.weight"].clone()}
    save_file(stored | more, "model/model.safetensors", {"format": "pt"})
    trained_and_exported(model)
    saved = tensors_of("final")
    assert saved["mtp.fc.weight"].tolist() == [1, 1, 1]
    assert torch.equal(saved["lm_head.weight"], saved["model.embed_tokens.weight"])


def test_a_large_model_is_saved_in_several_files(tiny, monkeypatch):
    monkeypatch.setattr(export, "FILE_BYTES", 20_000)
    learner = trained_and_exported(tiny)
    assert len(list(Path("final").glob("*.safetensors"))) > 3
    assert_is_the_learners_model("final", learner)


def test_weights_in_mxfp4_are_trained_as_plain_ones(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    model = make_family("gpt_oss")
    stored = tensors_of(model)
    plain = set(stored)
    for name in [name for name in stored if ".experts." in name and "bias" not in name]:
        experts, inputs, outputs = stored.pop(name).shape
        stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 121, dtype=torch.uint8)
    save_file(stored, "model/model.safetensors", {"format": "pt"})
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    learner = trained_and_exported(model)
    assert set(tensors_of("final")) == plain
    assert_is_the_learners_model("final", learner)


def test_qlora_trains_fp32_adapters_on_4_bits_and_exports_the_model_that_it_trained():
    learner = trained_and_exported(make_family("llama"), lora_rank=4, qlora=True)
    kinds = {(parameter.dtype, parameter.requires_grad) for parameter in learner.trl.model.parameters()}
    assert kinds == {(torch.uint8, False), (torch.float32, False), (torch.float32, True)}
    assert set(tensors_of("final")) == set(tensors_of("model"))
    assert_is_the_learners_model("final", learner)
    Path("saved").mkdir()
    asyncio.run(learner.save(Path("saved")))
    export.export_checkpoint(learner._job, Path("saved"), Path("later"), as_adapter=False)
    torch.testing.assert_close(tensors_of("later"), tensors_of("final"))


def test_a_checkpoint_that_numbered_its_tower_resumes(monkeypatch):
    """As those of format 1 did."""
    model = make_family("gemma3")
    with monkeypatch.context() as before:
        before.setattr(weights, "towers", lambda _: {})
        old = make_learner(model, lr=0.01)
    old.trl.optimizer.state.clear()  # in format 1, a weight had no moments before its first gradient
    asyncio.run(old.step(ROWS))
    asyncio.run(old.save(Path.cwd()))
    new = make_learner(model, lr=0.01)
    assert len(new._trained) < len(old._trained)
    asyncio.run(new.load(Path.cwd()))
    for learner in (old, new):
        asyncio.run(learner.step(forked_rows(1)))
    torch.testing.assert_close(new.trl.model.state_dict(), old.trl.model.state_dict(), atol=1e-6, rtol=0)


def test_weights_in_fp8_are_trained_as_plain_ones(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    stored = tensors_of(make_family("mistral3"))
    plain = dict(stored)
    for name in [name for name in stored if name.startswith("language_model") and name.endswith("_proj.weight")]:
        stored[name] = (stored[name] * 64).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.tensor(1 / 64)
    save_file(stored, "model/model.safetensors", {"format": "pt"})
    left = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    quantization = {"quant_method": "fp8", "weight_block_size": None, "modules_to_not_convert": left}
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    asyncio.run(make_learner("model").export(Path("final")))
    torch.testing.assert_close(tensors_of("final"), plain, atol=1e-3, rtol=0.07)


def test_qlora_with_fsdp_is_refused_before_anything_loads(rlexp, toy):
    done = rlexp(*toy, "trainer.lora_rank=4", "trainer.qlora=true", "backend.parallel=fsdp", "dry_run=true")
    assert (done.status, "FSDP cannot shard" in done.err) == (2, True)
